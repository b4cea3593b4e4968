"""The fitted constants of the time and memory models.

`scripts/fit.py` writes those of kernels, collectives and older stacks, and `scripts/fit_jobs.py`
those of current stacks, on top of them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from math import prod
from pathlib import Path
from typing import Literal

import msgspec

from steplens.core.settings import read_toml
from steplens.costs.software import SOFTWARE_PROFILES
from steplens.devices.hardware import Device

CONSTANTS_FILE = Path(__file__).with_name("constants.toml")
JOB_CONSTANTS_FILE = CONSTANTS_FILE.with_name("job_constants.toml")
# Families whose kernels are written alike share the factors under `kin/` in that file.
_KERNEL_STYLES: dict[str | None, str] = {
    **dict.fromkeys(("volta", "ampere"), "synchronous"),
    **dict.fromkeys(("hopper", "blackwell"), "asynchronous"),
    **dict.fromkeys(("ada", "blackwell-rtx"), "graphics"),
    **dict.fromkeys(("cdna", "cdna3", "cdna4"), "rocm"),
}
_BY_SOFTWARE = {
    *("step.matmul", "step.attention", "step.streaming", "step.launch_us", "step.handover_us"),
    *("step.reduction", "step.replica_us", "step.ring_growth", "step.far", "step.contention"),
    *("bytes.saved", "bytes.logit", "bytes.bucket", "step.routing"),
    *("serve.step_us", "serve.request_us", "serve.prefill", "serve.exchange"),
}


@dataclass(eq=False, repr=False)
class Constants:
    """Shared values, and factors on them for a family of devices or a software profile.

    A factor that is absent is 1. `scripts/fit_priors.toml` has each one's meaning and bounds.
    """

    values: Mapping[str, float]
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """By name, measured over predicted for 90% of the rows of a device unlike those fitted."""
    measured: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each range, the tags of the devices and families that have many measured rows."""

    def __getitem__(self, name: str) -> float:
        return self.values[name]

    def factor(self, key: str) -> float:
        return self.values.get(key, 1.0)

    def for_device(self, device: Device, name: str) -> float:
        # One library runs the collectives of every generation.
        kin = None if name.startswith("link.") else _KERNEL_STYLES.get(device.family)
        tiers = ("kin", kin), ("family", device.family)
        factors = (self.factor(f"{tier}/{key}/{name}") for tier, key in tiers if key)
        return self[name] * prod(factors)

    def for_software(self, software: str, name: str) -> float:
        factor = self.factor(f"software/{software}/{name}") if name in _BY_SOFTWARE else 1
        profile = SOFTWARE_PROFILES.get(software)
        current = f"current.{name.partition('.')[2]}"
        is_current = profile and profile.is_current and current in self.values
        return self[current if is_current else name] * factor

    def error_range(self, device: Device, name: str, software: str = "") -> tuple[float, float]:
        """Return the factors between which 90% of measurements lie around a prediction.

        The range is narrower on a measured device, and halfway to that on another of its family.
        """
        wide = self.ranges[name]
        measured = self.measured.get(name, ())
        device_tag, family_tag = measurement_tags(device, software)
        trust = 1 if device_tag in measured else 0.5 if family_tag in measured else 0
        narrow = self.ranges.get(f"measured/{name}", wide)
        low, high = (n**trust * w ** (1 - trust) for n, w in zip(narrow, wide, strict=True))
        return low, high


def measurement_tags(device: Device, software: str = "") -> tuple[str, str]:
    """Return the names of a device and of its family in `Constants.measured`."""
    suffix = f"/{software}" if software else ""
    return f"device/{device.name}{suffix}", f"family/{device.family or device.name}{suffix}"


class _ConstantsFile(msgspec.Struct):
    version: Literal[1]
    values: dict[str, float]
    ranges: dict[str, tuple[float, float]]
    measured: dict[str, list[str]] = {}


@cache
def fitted_constants() -> Constants:
    base, jobs = (
        read_toml(path, _ConstantsFile, "install steplens again")
        for path in (CONSTANTS_FILE, JOB_CONSTANTS_FILE)
    )
    return Constants(base.values | jobs.values, base.ranges | jobs.ranges, base.measured)
