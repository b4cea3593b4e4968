"""Merges the metrics of all processes, and exposes them as Prometheus text or to its client."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from steplens.metrics._buckets import Histogram
from steplens.metrics._definition import Definition, Labels, Value
from steplens.metrics._registry import REGISTRY

_UNREAD = Definition("steplens_metrics_unread", "IntGauge", ("reason",))
_ABOUT_UNREAD = (
    "Shared files that are damaged, and older metrics whose name has another meaning now."
)


class MergedMetric(NamedTuple):
    definition: Definition
    description: str
    values: dict[Labels, Value]


def merge() -> list[MergedMetric]:
    """Adds up all processes' cells. On a conflict our own definition wins, or else the newest."""
    declared: dict[Definition, tuple[float, str]] = {}
    sums = defaultdict[Definition, dict[Labels, memoryview]](dict)
    damaged = 0

    def declare(definition: Definition, description: str, time_ns: float) -> None:
        if definition not in declared or declared[definition][0] < time_ns:
            declared[definition] = time_ns, description

    def add(definition: Definition, labels: Labels, words: memoryview) -> None:
        if labels in sums[definition]:
            definition.absorb(sums[definition][labels], words)
        else:
            sums[definition][labels] = memoryview(bytearray(words))

    if REGISTRY.folder:
        from steplens.metrics._slots import SUFFIX, DamagedSlotError, read_slot

        for path in sorted(Path(REGISTRY.folder).glob(f"*{SUFFIX}")):
            try:
                for stored, labels, words in read_slot(path):
                    declare(stored.definition, stored.description, stored.time_ns)
                    add(stored.definition, labels, words)
            except (OSError, DamagedSlotError):
                damaged += 1
    for series in REGISTRY.every_series():
        family = series.family
        words = memoryview(bytes(series.view))
        declare(family.definition, family.description, math.inf)
        if not series.is_in_slot:
            add(family.definition, series.labels, words)
    by_name = {each.name: each for each in sorted(declared, key=declared.__getitem__)}
    merged = []
    for _, definition in sorted(by_name.items()):
        values = {key: definition.value(words) for key, words in sorted(sums[definition].items())}
        merged.append(MergedMetric(definition, declared[definition][1], values))
    values = {("conflict",): len(declared) - len(by_name), ("damage",): damaged}
    return [*merged, MergedMetric(_UNREAD, _ABOUT_UNREAD, values)]


def snapshot() -> dict[str, dict[Labels, Value]]:
    """The values of all processes, by name and then by labels.

    As in every export, a sample on a limit is in the bucket below it.
    """
    return {each.definition.name: each.values for each in merge()}


_TYPES = {"Counter": "counter", "Sampler": "histogram"}
# Every name that a family takes up, in either format.
_SUFFIXES = {
    "counter": ("", "_total", "_created"),
    "histogram": ("", "_bucket", "_count", "_sum", "_created"),
    "gauge": ("",),
}
_TOTAL = {"counter": "_total"}
_OWN_LABEL = {"Sampler": ["le"], "StringGauge": ["value"]}
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\"", "\0": "\ufffd"})

Sample = tuple[str, dict[str, str], float]


class _ExposedFamily(NamedTuple):
    name: str
    type: str
    help: str
    samples: list[Sample]


def render(openmetrics: bool = False) -> str:
    """The metrics of all processes in Prometheus's text format, or in OpenMetrics's."""
    lines = []
    for name, type_, about, samples in _families(is_strict=openmetrics):
        about = about.translate(_ESCAPES)
        if not openmetrics:
            name = name + _TOTAL.get(type_, "")
            about = about.replace(r"\"", '"')
        lines += [f"# HELP {name} {about}", f"# TYPE {name} {type_}"]
        for sample, labels, value in samples:
            pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
            lines.append(f"{sample}{{{pairs}}}".removesuffix("{}") + f" {_format_number(value)}")
    return "".join(f"{line}\n" for line in lines) + ("# EOF\n" if openmetrics else "")


class Collector:
    """Adds the metrics of all processes to a `prometheus_client` registry."""

    def describe(self) -> list[Any]:
        """Empty, since metrics may be made after this is registered."""
        return []

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        for name, type_, about, samples in _families():
            metric = Metric(name, about, type_)
            for sample in samples:
                metric.add_sample(*sample)
            yield metric


def _families(is_strict: bool = True) -> list[_ExposedFamily]:
    families = []
    taken = set[str]()
    # A name that needs no change keeps it, whatever else comes along.
    merged = sorted(merge(), key=lambda m: _prometheus_name(m.definition.name) != m.definition.name)
    for each in merged:
        given, kind = each.definition[:2]
        type_ = _TYPES.get(kind, "gauge")
        name = _prometheus_name(given).removesuffix(_TOTAL.get(type_, ""))
        while not taken.isdisjoint(name + suffix for suffix in _SUFFIXES[type_]):
            name += f"_{zlib.crc32(given.encode()):08x}"
        taken.update(name + suffix for suffix in _SUFFIXES[type_])
        about = each.description.strip() or name
        families.append(_ExposedFamily(name, type_, about, list(_samples(name, each, is_strict))))
    return families


def _samples(name: str, metric: MergedMetric, is_strict: bool) -> Iterator[Sample]:
    definition = metric.definition
    keys = list[str]()
    for key in map(_prometheus_name, definition.labels):
        while key in (*keys, *_OWN_LABEL.get(definition.kind, ())):
            key += "_"
        keys.append(key)
    bounds = [*map(_format_number, definition.limits), "+Inf"]
    for values, value in metric.values.items():
        labels = dict(zip(keys, values, strict=True))
        if isinstance(value, Histogram):
            for bound, count in zip(bounds, accumulate(value.bucket), strict=True):
                yield f"{name}_bucket", labels | {"le": bound}, int(count)
            # OpenMetrics takes the sum for a counter, and a count only together with it.
            if not is_strict or (value.sum >= 0 and min(definition.limits, default=0) >= 0):
                yield f"{name}_count", labels, int(value.num)
                yield f"{name}_sum", labels, value.sum
        elif isinstance(value, str):
            yield name, labels | {"value": value}, 1
        else:
            yield f"{name}_total" if definition.kind == "Counter" else name, labels, value + 0


def _prometheus_name(name: str) -> str:
    """`/train/step-time` becomes `train_step_time`."""
    plain = re.sub(r"[^a-zA-Z0-9_]+", "_", name).lstrip("_") or "unnamed"
    return f"_{plain}" if plain[0].isdigit() else plain


def _format_number(value: float) -> str:
    if isinstance(value, int) or math.isfinite(value):
        return repr(value)
    return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
