"""Data sheets of devices: the built-in catalogue, and reading and writing spec files.

A device that is not known gets no peaks, and never those of a similar device.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.settings import read_toml

Positive = Annotated[float, msgspec.Meta(ge=1e-6, lt=1e9)]
Count = Annotated[int, msgspec.Meta(gt=0, le=2**20)]
_NonNegative = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
Link = Literal["switch", "mesh", "pcie"]
_ADVICE = "give name, bandwidth_gb_s, and a peak such as bf16_tflops for each type"
_VENDOR = re.compile(r"\b(nvidia|tesla|amd|instinct|google|gpu|tpu)\b")
_FORM = re.compile(r"(sxm|pcie)\d?(?!\d)")
_MEMORY = re.compile(r"(?<!\d)(\d{2,3}) ?g(i?b)?\b( hbm\d?e?\b)?")
# Vendors round a device's memory, and count it in GB or GiB.
_MEMORY_TOLERANCE = 0.08
_FALLBACK_PRECISIONS = {
    "tf32": ("fp32",),
    "bf16": ("fp16",),
    "fp16": ("bf16",),
    "fp8": ("bf16", "fp16"),
    "int8": ("fp16", "bf16"),
}
# The driver's context and the communicators' buffers lie outside the framework's allocator.
_OUTSIDE_ALLOCATOR = 0.04
_CALIBRATION_HEADING = "# Written by `steplens calibrate`."
GIB = 2**30
CPU = "cpu"
"""The family of processors that run each op on the thread that calls it."""
FAMILIES = (
    *("pascal", "volta", "turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx"),
    *("cdna", "cdna3", CPU),
)


class Curve(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One kernel, timed at several sizes."""

    kernel: str
    precision: str
    samples: Annotated[
        tuple[Annotated[tuple[_NonNegative, ...], msgspec.Meta(min_length=4, max_length=16)], ...],
        msgspec.Meta(min_length=1, max_length=2000),
    ]
    """Each sample is nanoseconds, FLOPs and bytes, and then the kernel's sizes."""

    def __post_init__(self) -> None:
        if len(set(map(len, self.samples))) > 1 or not all(row[0] for row in self.samples):
            raise ValueError(f"the samples of {self.kernel} need one length, and times above 0")


class Calibration(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The timings that `steplens calibrate` took of a device."""

    software: str
    threads: Count
    op_ns: _NonNegative
    """The time that Python and autograd add to each op."""
    page_ns_per_mb: _NonNegative = 0
    """The time to touch memory that is fresh from the operating system."""
    curves: tuple[Curve, ...] = ()


class Device(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A data sheet. Peaks are dense, and rates of links are one-way."""

    name: str
    bandwidth_gb_s: Positive
    fp64_tflops: Positive | None = None
    fp32_tflops: Positive | None = None
    fp32_matrix_tflops: Positive | None = None
    tf32_tflops: Positive | None = None
    fp16_tflops: Positive | None = None
    bf16_tflops: Positive | None = None
    fp8_tflops: Positive | None = None
    int8_tflops: Positive | None = None
    match: str | None = None
    sources: tuple[str, ...] = ()
    version: Literal[1] = 1
    family: str | None = None
    """Devices of a family run the same kernels, and share fitted efficiencies."""
    memory_gib: Positive | None = None
    multiprocessors: Count | None = None
    cache_mb: Positive | None = None
    power_w: Positive | None = None
    link: Link | None = None
    """This and the rest describe the usual node, which a cluster's spec may override."""
    link_gb_s: Positive | None = None
    per_node: Count | None = None
    network_gb_s: Positive | None = None
    measured: Calibration | None = None

    def __post_init__(self) -> None:
        if self.family:
            msgspec.structs.force_setattr(self, "family", self.family.strip().lower())
        if self.family and self.family not in FAMILIES:
            for close in get_close_matches(self.family, FAMILIES, 1):
                raise SteplensError(
                    f"{self.name}: `family` is {self.family!r}; did you mean {close!r}?"
                )
        for field, value in msgspec.structs.asdict(self).items():
            if isinstance(value, int | float) and not 0 < value < math.inf:
                raise SteplensError(f"{self.name}: {field} is {value}; give a positive number")

    def matrix_tflops(self, precision: str | None) -> float | None:
        """Return the dense peak for matrix multiplication in `bf16`, `tf32` and so on."""
        if precision == "fp32" and self.fp32_matrix_tflops:
            return self.fp32_matrix_tflops
        peak: float | None = getattr(self, f"{precision}_tflops", None)
        return peak

    def required_tflops(self, precision: str) -> float:
        if peak := self.matrix_tflops(precision):
            return peak
        raise SteplensError(
            f"{self.name} has no {precision} peak; choose another precision, or give "
            f"{precision}_tflops in a spec file"
        )


def memory_bytes(device: Device) -> int | None:
    return round(device.memory_gib * GIB) if device.memory_gib else None


def usable_bytes(device: Device) -> int | None:
    """Return the memory that a step's peak has to fit in, or None if it is not known."""
    total = memory_bytes(device)
    return total and round(total * (1 - _OUTSIDE_ALLOCATOR))


def nearest_precision(device: Device, precision: str) -> str | None:
    """Return that precision if the device has a peak for it, or else what a job would use there."""
    candidates = (precision, *_FALLBACK_PRECISIONS.get(precision, ()))
    return next(filter(device.matrix_tflops, candidates), None)


class _DeviceList(msgspec.Struct):
    device: list[Device]


@cache
def catalogue() -> list[Device]:
    return read_toml(Path(__file__).with_name("catalogue.toml"), _DeviceList, _ADVICE).device


def recognise_device(trace_name: str | None) -> Device | None:
    """Find the device that a trace names. A modelled run uses the catalogue's own names."""
    name = trace_name or ""
    for device in catalogue():
        if device.name == name or (device.match and re.search(device.match, name, re.IGNORECASE)):
            return device
    return None


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike pathlib, leave an unknown `~user` to be reported as a missing file."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def require_known_family(device: Device, file: str | os.PathLike[str]) -> Device:
    """Refuse an unknown family in a spec file, since it would silently count as none."""
    if device.family and device.family not in FAMILIES:
        raise SteplensError(
            f"{file}: `family` is {device.family!r}; leave it out, or use one of "
            f"{', '.join(FAMILIES)}"
        )
    return device


def _name_parts(name: str) -> tuple[str, str | None, int | None]:
    """Return the model, form factor and gigabytes in a name such as `NVIDIA A100-SXM4-40GB`."""
    words = _VENDOR.sub(" ", re.sub(r"[\s_-]+", " ", name.lower()).replace("tpuv", "v"))
    form = _FORM.search(words)
    words = _FORM.sub(" ", words)
    memory = _MEMORY.search(words)
    model = _MEMORY.sub("", words).replace(" ", "")
    return model, form[1] if form else None, int(memory[1]) if memory else None


def _find_by_name(name: str) -> Device | None:
    """Find a device by any spelling. Where several match, take the SXM part with most memory."""
    model, form, gigabytes = _name_parts(name)
    matches = []
    for device in catalogue():
        its_model, its_form, _ = _name_parts(device.name)
        its_form = its_form or ("pcie" if device.link == "pcie" else None)
        memory = device.memory_gib or 0
        is_same_size = not gigabytes or abs(gigabytes - memory) <= _MEMORY_TOLERANCE * memory
        if its_model == model and form in (None, its_form) and is_same_size:
            matches.append((its_form == "sxm", memory, device))
    if matches:
        return max(matches, key=lambda match: match[:2])[2]
    # The name may be a trace's own, such as `TPU v5 Lite`.
    bare = re.sub(r"(?i)^(nvidia|amd instinct) ", "", name.strip())
    known = (d for d in catalogue() if d.match and re.fullmatch(d.match, bare, re.IGNORECASE))
    return next(known, None)


def load_device(name_or_file: str | os.PathLike[str], allow_file: bool = True) -> Device:
    """Return the catalogue's device of that name, or else the one in that TOML spec file."""
    text = os.fspath(name_or_file)
    if device := _find_by_name(text):
        return device
    if allow_file and (text.lower().endswith(".toml") or os.path.lexists(text)):
        return require_known_family(read_toml(expand_user(text), Device, _ADVICE), text)
    names = ", ".join(device.name for device in catalogue())
    choices = f"a TOML spec file, or one of {names}" if allow_file else f"one of {names}"
    raise SteplensError(f"no device is called {text!r}; pass {choices}")


def device_to_toml(device: Device) -> str:
    """Write a data sheet as the spec file that `load_device` reads."""
    lines = [_CALIBRATION_HEADING, *_toml_pairs(device)]
    if device.measured:
        lines += ["", "[measured]", *_toml_pairs(device.measured)]
        lines += ["", "# A sample is nanoseconds, FLOPs and bytes, and then the kernel's sizes."]
        for curve in device.measured.curves:
            samples = (f"  {json.dumps(sample)}," for sample in curve.samples)
            lines += ["[[measured.curves]]", *_toml_pairs(curve), "samples = [", *samples, "]", ""]
    return "\n".join(lines).rstrip() + "\n"


def is_calibration_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_CALIBRATION_HEADING)) == _CALIBRATION_HEADING.encode()


def _toml_pairs(table: msgspec.Struct) -> Iterator[str]:
    for key, value in msgspec.structs.asdict(table).items():
        if isinstance(value, str | int | float) or (key == "sources" and value):
            yield f"{key} = {json.dumps(value, ensure_ascii=False)}"
