"""The monitor's settings, and the words of the log that it writes."""

import json
import math
import os
from dataclasses import asdict, field, fields, replace
from typing import Any

from steplens.core.errors import SteplensError
from steplens.core.records import dataclass
from steplens.core.versions import Self

VERSION = 2
VARIABLE = "_STEPLENS_MONITOR"
DEFAULT_FOLDER = "monitoring"
LOG_SUFFIX = ".monitor.jsonl"
LOG_KEY = "steplens_monitor"

INPUT = "input"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
OTHER = "other"
# From the last gradient until the backward call returns: waiting for the other ranks.
WAIT = "backward_wait"
PROFILER = "profiler"
# How long the step's work went on beyond the host's part of it.
DEVICE = "device"
# The name of a pause in the log.
EVALUATION = "evaluation"
# The device that readings of the machine itself are filed under.
HOST = "host"


def _setting(default: float | None, about: str, least: float = 0) -> Any:
    return field(default=default, metadata={"about": about, "least": least})


@dataclass(frozen=True)
class MonitorSettings:
    """Each field with an `about` is a flag of `steplens monitor` and a keyword of `Monitor`."""

    output: str
    python: str
    """The interpreter that analyses captures, which need not be the job's."""
    slowdown: float = _setting(0.1, "Steps this much slower than usual are slow", 0.001)
    patience_seconds: float = _setting(30, "How long they must stay slow")
    hang_seconds: float = _setting(120, "No step for this long is a hang", 0.1)
    interval_seconds: float = _setting(5, "How often each rank writes", 0.01)
    captures: int = _setting(4, "The most captures besides the healthy one; 0 for none at all")
    capture_steps: int = _setting(5, "Steps in a capture", 2)
    capture_mb: float = _setting(500, "The most disk for each rank's captures")
    log_mb: float = _setting(16, "The most disk for each rank's log", 0.01)
    flops_per_step: float | None = _setting(None, "The FLOPs of one step on one rank", 1)
    peak_tflops: float | None = _setting(None, "The dense peak of one rank's devices", 1e-6)
    port: int | None = _setting(None, "Serve each machine's metrics to Prometheus here", 1)
    host: str = field(default="127.0.0.1", metadata={"about": "The address to serve them on"})

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            least = each.metadata.get("least")
            if least is None or (value is None and each.default is None):
                continue
            is_whole = each.type in (int, int | None)
            is_number = isinstance(value, int if is_whole else int | float)
            if not (is_number and least <= value < math.inf):
                kind = "a whole number" if is_whole else "a number"
                raise SteplensError(f"{each.name} must be {kind} from {least:g} up, not {value!r}")
        if not self.host.strip():
            raise SteplensError("host is empty; give an address, such as 127.0.0.1")
        if (self.port or 0) >= 2**16:
            raise SteplensError(f"there is no port {self.port}; choose one below 65536")

    def under(self, launcher: Self) -> Self:
        """Returns these settings, overridden by the launcher's folder and the flags it got."""
        given = {f.name: v for f in fields(self) if (v := getattr(launcher, f.name)) != f.default}
        return replace(self, **given)

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[VARIABLE]))
