"""Data sheets of devices and clusters of them: the built-in catalogue, and spec files.

A cluster has identical devices in nodes, and links between them. A device that is not known gets
no peaks, and never those of a similar device.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from steplens.core.errors import SteplensError, check_type
from steplens.core.patterns import lazy_regex
from steplens.core.settings import read_toml
from steplens.core.versions import Self

Positive = Annotated[float, msgspec.Meta(ge=1e-6, lt=1e9)]
Count = Annotated[int, msgspec.Meta(gt=0, le=2**20)]
_NonNegative = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
Link = Literal["switch", "mesh", "pcie"]
_CATALOGUE = Path(__file__).with_name("catalogue.toml")
_DEVICE_ADVICE = "give name, bandwidth_gb_s, and a peak such as bf16_tflops for each type"
_CLUSTER_ADVICE = (
    "give device (a name or a table), nodes and per_node, and any of link_gb_s, network_gb_s"
)
_DEFAULT_PER_NODE = 8
_VENDOR = lazy_regex(r"\b(nvidia|tesla|amd|instinct|google|gpu|tpu)\b")
_FORM = lazy_regex(r"(sxm|pcie)\d?(?!\d)")
_MEMORY = lazy_regex(r"(?<![a-z\d])(\d{2,3}) ?g(i?b)?\b( hbm\d?e?\b)?")
# Vendors round a device's memory, and count it in GB or GiB.
MEMORY_TOLERANCE = 0.08
_FALLBACK_PRECISIONS = {
    "tf32": ("fp32",),
    "bf16": ("fp16",),
    "fp16": ("bf16",),
    "fp8": ("bf16", "fp16"),
    "fp4": ("fp8", "bf16", "fp16"),
    "int8": ("fp16", "bf16"),
}
# The context of a process, with its loaded kernels, lies outside the framework's allocator.
CONTEXT_GIB = 0.5
# The share of a card's label that a job gets, where the driver's figure is not known.
_USUAL_USABLE_SHARE = 0.96
_MIG_PROFILE = lazy_regex(r"(?i)[\s:_-]+(?:mig[\s_-]*)?(\d)g\.(\d{1,3})gb(?:\+me)?\s*$")
# MIG cuts these chips into seven slices of multiprocessors and eight of memory.
_MIG_DEVICES = lazy_regex(r"G?(A100|A800|H100|H20|H800|B200|B300)")
_MIG_MEMORY_SLICES = {1: (1, 2), 2: (2,), 3: (4,), 4: (4,), 7: (8,)}
_CALIBRATION_HEADING = "# Written by `steplens calibrate`."
GIB = 2**30
CPU = "cpu"
"""The family of processors that run each op on the thread that calls it."""
FAMILIES = (
    *("pascal", "volta", "turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx"),
    *("cdna", "cdna3", "cdna4", CPU),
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
    fp4_tflops: Positive | None = None
    host_link_gb_s: Positive | None = None
    """The peak rate between the device and the host's memory."""
    compute_capability: str | None = None
    """Given only if this, the multiprocessors and the memory tell the device without its name."""
    clock_mhz: Positive | None = None
    """Given if the device also needs its peak clock to be told from another."""
    driver_memory_gib: Positive | None = None
    """The total that the driver reports, which ECC and its own use bring below the label."""

    def __post_init__(self) -> None:
        if self.family:
            msgspec.structs.force_setattr(self, "family", self.family.strip().lower())
        if self.family and self.family not in FAMILIES:
            from difflib import get_close_matches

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
    """Return the total as the driver reports it, or else as on the label."""
    total = device.driver_memory_gib or device.memory_gib
    return round(total * GIB) if total else None


def usable_bytes(device: Device) -> int | None:
    """Return the memory that a step's peak has to fit in, or None if it is not known."""
    if device.driver_memory_gib:
        return max(round((device.driver_memory_gib - CONTEXT_GIB) * GIB), 1)
    total = memory_bytes(device)
    return total and round(total * _USUAL_USABLE_SHARE)


def with_multiprocessors(device: Device, count: int) -> Device:
    """Return the same design with another number of multiprocessors, and peaks in proportion."""
    share = count / (device.multiprocessors or count)
    fields = msgspec.structs.asdict(device)
    peaks = {k: round(v * share, 2) for k, v in fields.items() if v and k.endswith("_tflops")}
    power_w = device.power_w and device.power_w * share
    return msgspec.structs.replace(device, multiprocessors=count, power_w=power_w, **peaks)


def _mig_slice(whole: Device, profile: re.Match[str]) -> Device | None:
    """Return the part of a GPU that a profile such as `3g.40gb` names, if it has such a part."""
    if not (_MIG_DEVICES.match(whole.name) and whole.memory_gib and whole.multiprocessors):
        return None
    compute = int(profile[1])
    gigabytes = int(profile[2])
    eighths = 8 * gigabytes / whole.memory_gib
    if round(eighths) not in _MIG_MEMORY_SLICES.get(compute, ()):
        return None
    share = round(eighths) / 8
    # Every slice is as large as the smallest cluster of the chip, in pairs of multiprocessors.
    per_slice = whole.multiprocessors // 8 + whole.multiprocessors // 8 % 2
    return msgspec.structs.replace(
        with_multiprocessors(whole, compute * per_slice),
        name=f"{whole.name} MIG {compute}g.{gigabytes}gb",
        bandwidth_gb_s=whole.bandwidth_gb_s * share,
        memory_gib=whole.memory_gib * share,
        driver_memory_gib=whole.driver_memory_gib and whole.driver_memory_gib * share,
        cache_mb=whole.cache_mb and whole.cache_mb * share,
        per_node=1,
        **dict.fromkeys(("match", "link", "link_gb_s", "network_gb_s", "compute_capability")),
    )


def nearest_precision(device: Device, precision: str) -> str | None:
    """Return that precision if the device has a peak for it, or else what a job would use there."""
    candidates = (precision, *_FALLBACK_PRECISIONS.get(precision, ()))
    return next(filter(device.matrix_tflops, candidates), None)


class _DeviceList(msgspec.Struct):
    device: list[Device]


@cache
def catalogue() -> list[Device]:
    with suppress(msgspec.MsgspecError):
        return _read_plain_entries(_CATALOGUE.read_text("utf-8"))
    return read_toml(_CATALOGUE, _DeviceList, _DEVICE_ADVICE).device


def _read_plain_entries(text: str) -> list[Device]:
    """Reads TOML whose values are also JSON. `tomllib` would take a twentieth of a summary."""
    entries = []
    text = text.replace(",\n]", "]").replace("\n    ", "")
    for entry in text.split("\n[[device]]\n")[1:]:
        lines = (line.partition("#")[0] for line in entry.splitlines())
        entries.append(",".join('"' + line.replace(" = ", '":', 1) for line in lines if line))
    return msgspec.json.decode("[{" + "},{".join(entries) + "}]", type=list[Device], strict=False)


def recognise_device(trace_name: str | None) -> Device | None:
    """Find the device that a trace names. A modelled run uses the catalogue's own names."""
    name = trace_name or ""
    if profile := _MIG_PROFILE.search(name):
        whole = recognise_device(name[: profile.start()])
        return whole and _mig_slice(whole, profile)
    for device in catalogue():
        if device.name == name or (device.match and re.search(device.match, name, re.IGNORECASE)):
            return device
    return None


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike pathlib, leave an unknown `~user` to be reported as a missing file."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _require_known_family(device: Device, file: str | os.PathLike[str]) -> Device:
    """Refuse an unknown family in a spec file, since it would silently count as none."""
    if device.family and device.family not in FAMILIES:
        raise SteplensError(
            f"{file}: `family` is {device.family!r}; leave it out, or use one of "
            f"{', '.join(FAMILIES)}"
        )
    return device


def _name_parts(name: str) -> tuple[str, str | None, int | None]:
    """Return the model, form factor and gigabytes in a name such as `NVIDIA A100-SXM4-40GB`."""
    words = _VENDOR.sub(" ", re.sub(r"[\s_-]+", " ", name.lower()).replace("tpu", "tpu "))
    form = _FORM.search(words)
    words = _FORM.sub(" ", words)
    memory = _MEMORY.search(words)
    model = _MEMORY.sub("", words).replace(" ", "")
    return model, form[1] if form else None, int(memory[1]) if memory else None


def _find_by_name(name: str) -> Device | None:
    """Find a device by any spelling. Where several match, take the SXM part with most memory."""
    if (profile := _MIG_PROFILE.search(name)) and (whole := _find_by_name(name[: profile.start()])):
        if part := _mig_slice(whole, profile):
            return part
        raise SteplensError(
            f"{whole.name} has no MIG slice {profile[1]}g.{profile[2]}gb; name the card and one of "
            "its profiles, as in a100-40gb:1g.5gb or h100:3g.40gb"
        )
    model, form, gigabytes = _name_parts(name)
    matches = []
    for device in catalogue():
        its_model, its_form, _ = _name_parts(device.name)
        its_form = its_form or ("pcie" if device.link == "pcie" else None)
        memory = device.memory_gib or 0
        is_same_size = not gigabytes or abs(gigabytes - memory) <= MEMORY_TOLERANCE * memory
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
        return _require_known_family(read_toml(expand_user(text), Device, _DEVICE_ADVICE), text)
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


class _ClusterOptions(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    per_node: Count | None = None
    link: Link | None = None
    link_gb_s: Positive | None = None
    network_gb_s: Positive | None = None
    price_per_hour: Positive | None = None


class _ClusterFile(_ClusterOptions, kw_only=True):
    device: str | Device
    nodes: Count | None = None
    version: Literal[1] = 1


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A cluster's devices and links. Make one with `Hardware.of`.

    Rates are one-way. They and the price are for one device.
    """

    device: Device
    count: int | None
    """The number of devices, or None for as many as the work needs."""
    per_node: int
    link: Link
    link_gb_s: float | None
    network_gb_s: float | None
    price_per_hour: float | None

    @classmethod
    def of(
        cls,
        source: "str | os.PathLike[str] | Device | Hardware",
        *,
        per_node: int | None = None,
        link: Link | None = None,
        link_gb_s: float | None = None,
        network_gb_s: float | None = None,
        price_per_hour: float | None = None,
    ) -> Self:
        """Read `"h100"`, `"64xh100"`, a TOML file or a device. The keywords override it."""
        device, count, spec = _resolve(source)
        options = {"per_node": per_node, "link": link, "link_gb_s": link_gb_s}
        options |= {"network_gb_s": network_gb_s, "price_per_hour": price_per_hour}
        try:
            overrides = msgspec.convert(options, _ClusterOptions)
        except msgspec.ValidationError as error:
            raise SteplensError(f"the cluster: {error}; correct that setting") from None
        defaults = {"per_node": _DEFAULT_PER_NODE, "link": "switch"}
        fields: dict[str, Any] = {}
        for name in options:
            values = (getattr(origin, name, None) for origin in (overrides, spec, device))
            fields[name] = next(filter(None, values), defaults.get(name))
        return cls(device=device, count=count, **fields)

    def __str__(self) -> str:
        return f"{self.count:,} × {self.device.name}" if self.count else self.device.name

    def rate(self, field: Literal["link_gb_s", "network_gb_s"]) -> float:
        rate: float | None = getattr(self, field)
        if rate is None:
            where = "within a node" if field == "link_gb_s" else "between nodes"
            raise SteplensError(
                f"the rate of {self.device.name} {where} is not known; give {field} in a spec "
                f"file, or pass --{field.replace('_', '-')}"
            )
        return rate

    def nodes_of(self, ranks: int, stride: int = 1) -> int:
        """Count the nodes that a group spans, whose members are `stride` devices apart."""
        return min(ranks, (ranks - 1) * stride // self.per_node + 1)


HardwareLike: TypeAlias = str | os.PathLike[str] | Device | Hardware


def _resolve(source: HardwareLike) -> tuple[Device, int | None, _ClusterFile | Hardware | None]:
    """Return the device, the number of devices, and whatever else describes the cluster."""
    if isinstance(source, Hardware):
        return source.device, source.count, source
    if isinstance(source, Device):
        return source, None, None
    advice = "give a name such as 8xh100, a spec file, a Device or a Hardware"
    check_type("the hardware", source, str | os.PathLike, advice)
    text = os.fspath(source)
    text, count = (text, None) if os.path.lexists(text) else _split_count(text)
    path = expand_user(text)
    if not path.is_file() or _is_data_sheet(read_toml(path, dict, _CLUSTER_ADVICE)):
        return load_device(text), count, None
    spec = read_toml(path, _ClusterFile, _CLUSTER_ADVICE)
    if isinstance(spec.device, Device):
        device = _require_known_family(spec.device, path)
    else:
        try:
            device = load_device(spec.device, allow_file=False)
        except SteplensError as error:
            raise SteplensError(f"{path}: `device`: {error}") from None
    per_node = spec.per_node or device.per_node or _DEFAULT_PER_NODE
    return device, count or (spec.nodes and spec.nodes * per_node), spec


def _is_data_sheet(table: dict[str, Any]) -> bool:
    """Tell a device's file from a cluster's, which has `device` and none of a device's fields."""
    device_fields = set(Device.__struct_fields__) - set(_ClusterFile.__struct_fields__)
    return "device" not in table and bool(table.keys() & device_fields)


def _split_count(text: str) -> tuple[str, int | None]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,6})\s*[xX×]\s*(.+)", text)):
        return text, None
    if not int(match[1]):
        raise SteplensError(f"{text!r} has no devices; write it as 64xh100")
    return match[2], int(match[1])


def catalogue_hardware(text: str) -> Hardware:
    """Read a name such as `64xh100` from the catalogue alone, so that no file is opened."""
    name, count = _split_count(text)
    return replace(Hardware.of(load_device(name, allow_file=False)), count=count)
