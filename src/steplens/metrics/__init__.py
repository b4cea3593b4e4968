"""Counters, gauges, histograms and timers that are cheap enough to leave on.

The names and arguments are those of TensorFlow's monitoring module.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from steplens.metrics._buckets import Buckets, ExponentialBuckets, Histogram
from steplens.metrics._cells import (
    BoolGaugeCell,
    CounterCell,
    FloatGaugeCell,
    IntGaugeCell,
    SamplerCell,
    StringGaugeCell,
)
from steplens.metrics._metrics import BoolGauge, Counter, FloatGauge, IntGauge, Sampler, StringGauge
from steplens.metrics._timers import MonitoredTimer, MonitoredTimerSections, monitored_timer

if _TYPE_CHECKING:
    from steplens.metrics._exposition import Collector, render, snapshot
    from steplens.metrics._server import Server, serve
    from steplens.metrics._sharing import share

__all__ = [
    "BoolGauge",
    "BoolGaugeCell",
    "Buckets",
    "Collector",
    "Counter",
    "CounterCell",
    "ExponentialBuckets",
    "FloatGauge",
    "FloatGaugeCell",
    "Histogram",
    "IntGauge",
    "IntGaugeCell",
    "MonitoredTimer",
    "MonitoredTimerSections",
    "Sampler",
    "SamplerCell",
    "Server",
    "StringGauge",
    "StringGaugeCell",
    "monitored_timer",
    "render",
    "serve",
    "share",
    "snapshot",
]

# Most processes only record, and need not import what exporting does.
_HOMES = {
    "Collector": "_exposition",
    "Server": "_server",
    "render": "_exposition",
    "serve": "_server",
    "share": "_sharing",
    "snapshot": "_exposition",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
