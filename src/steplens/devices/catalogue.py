"""Finds a device's peaks. One that is not known gets none: never a similar device's."""

import math
import os
import re
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.settings import read_toml

Positive = Annotated[float, msgspec.Meta(ge=1e-6, lt=1e9)]
Count = Annotated[int, msgspec.Meta(gt=0, le=2**20)]
_Figure = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
Link = Literal["switch", "mesh", "pcie"]
_ADVICE = "give name, bandwidth_gb_s, and a peak such as bf16_tflops for each type"
_VENDOR = re.compile(r"\b(nvidia|tesla|amd|instinct|google|gpu|tpu)\b")
_FORM = re.compile(r"(sxm|pcie)\d?(?!\d)")
_MEMORY = re.compile(r"(?<!\d)(\d{2,3}) ?g(i?b)?\b( hbm\d?e?\b)?")
# Vendors round a device's memory, and count it in GB or GiB.
_MEMORY_TOLERANCE = 0.08
_STAND_INS = {
    "tf32": ("fp32",),
    "bf16": ("fp16",),
    "fp16": ("bf16",),
    "fp8": ("bf16", "fp16"),
    "int8": ("fp16", "bf16"),
}
# The driver's context and the communicators' buffers lie outside the framework's allocator.
_OUTSIDE_ALLOCATOR = 0.04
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
        tuple[Annotated[tuple[_Figure, ...], msgspec.Meta(min_length=4, max_length=16)], ...],
        msgspec.Meta(min_length=1, max_length=2000),
    ]
    """Each is its nanoseconds, FLOPs and bytes, and then its sizes."""

    def __post_init__(self) -> None:
        if len(set(map(len, self.samples))) > 1 or not all(each[0] for each in self.samples):
            raise ValueError(f"the samples of {self.kernel} need one length, and times above 0")


class Measured(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `steplens calibrate` found."""

    software: str
    threads: Count
    op_ns: _Figure
    """What Python and autograd add to each op."""
    page_ns_per_mb: _Figure = 0
    """To touch memory that is fresh from the operating system."""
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
    measured: Measured | None = None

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
        """The dense peak for matrix multiplication in `bf16`, `tf32` and so on."""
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
    """A step fits if its peak is within this."""
    whole = memory_bytes(device)
    return whole and round(whole * (1 - _OUTSIDE_ALLOCATOR))


def nearest_precision(device: Device, precision: str) -> str | None:
    """That precision if the device has a peak for it, or else one that a job would use there."""
    return next(filter(device.matrix_tflops, (precision, *_STAND_INS.get(precision, ()))), None)


class _Catalogue(msgspec.Struct):
    device: list[Device]


@cache
def catalogue() -> list[Device]:
    return read_toml(Path(__file__).with_name("catalogue.toml"), _Catalogue, _ADVICE).device


def recognise(trace_name: str | None) -> Device | None:
    """The device that a trace's name for it stands for. A modelled run has the catalogue's."""
    name = trace_name or ""
    known = (
        d for d in catalogue() if d.name == name or (d.match and re.search(d.match, name, re.I))
    )
    return next(known, None)


def expanded(path: str | os.PathLike[str]) -> Path:
    """Unlike pathlib, this leaves an unknown `~user` to be reported as a missing file."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def require_known_family(device: Device, file: str | os.PathLike[str]) -> Device:
    """A family that steplens does not know would silently be the same as none."""
    if device.family and device.family not in FAMILIES:
        raise SteplensError(
            f"{file}: `family` is {device.family!r}; leave it out, or use one of "
            f"{', '.join(FAMILIES)}"
        )
    return device


def _name_parts(name: str) -> tuple[str, str | None, int | None]:
    """The model, form factor and GB in a name such as `NVIDIA A100-SXM4-40GB`."""
    words = _VENDOR.sub(" ", re.sub(r"[\s_-]+", " ", name.lower()).replace("tpuv", "v"))
    form = _FORM.search(words)
    words = _FORM.sub(" ", words)
    memory = _MEMORY.search(words)
    model = _MEMORY.sub("", words).replace(" ", "")
    return model, form[1] if form else None, int(memory[1]) if memory else None


def _by_spelling(name: str) -> Device | None:
    """Where the name leaves a choice, the SXM part with the most memory."""
    model, form, gigabytes = _name_parts(name)
    fitting = []
    for device in catalogue():
        own_model, own_form, _ = _name_parts(device.name)
        own_form = own_form or ("pcie" if device.link == "pcie" else None)
        memory = device.memory_gib or 0
        is_same_size = not gigabytes or abs(gigabytes - memory) <= _MEMORY_TOLERANCE * memory
        if own_model == model and form in (None, own_form) and is_same_size:
            fitting.append((own_form == "sxm", memory, device))
    if fitting:
        return max(fitting, key=lambda each: each[:2])[2]
    # A trace's own name for it, such as `TPU v5 Lite`.
    bare = re.sub(r"(?i)^(nvidia|amd instinct) ", "", name.strip())
    known = (d for d in catalogue() if d.match and re.fullmatch(d.match, bare, re.IGNORECASE))
    return next(known, None)


def choose(name_or_file: str | os.PathLike[str], or_file: bool = True) -> Device:
    text = os.fspath(name_or_file)
    if found := _by_spelling(text):
        return found
    if or_file and (text.lower().endswith(".toml") or os.path.lexists(text)):
        return require_known_family(read_toml(expanded(text), Device, _ADVICE), text)
    names = ", ".join(device.name for device in catalogue())
    choices = "a TOML spec file, or " * or_file + f"one of {names}"
    raise SteplensError(f"no device is called {text!r}; pass {choices}")
