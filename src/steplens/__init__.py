"""Where does my training step go? `steplens.open(path)` reads profiler traces into a `Run`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steplens.api.comparison import Comparison, baseline, compare
    from steplens.api.results import Diagnosis, Summary
    from steplens.api.run import Run, open
    from steplens.compat.visualdl.api import create_profiler_api_call
    from steplens.core.errors import SteplensError, SteplensWarning
    from steplens.core.notes import Note

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Diagnosis",
    "Note",
    "Run",
    "SteplensError",
    "SteplensWarning",
    "Summary",
    "baseline",
    "compare",
    "create_profiler_api_call",
    "open",
]

# Resolved on first use, so that importing the package loads no heavy library.
_MODULE_OF = {
    "Comparison": "api.comparison",
    "Diagnosis": "api.results",
    "Note": "core.notes",
    "Run": "api.run",
    "SteplensError": "core.errors",
    "SteplensWarning": "core.errors",
    "Summary": "api.results",
    "baseline": "api.comparison",
    "compare": "api.comparison",
    "create_profiler_api_call": "compat.visualdl.api",
    "open": "api.run",
}


def __getattr__(name: str) -> object:
    if name in ("checkpoint", "cluster", "metrics", "monitor", "record", "sharding"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
