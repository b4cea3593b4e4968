"""The description of a cluster: identical devices in nodes, and the links between them."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.settings import read_toml
from steplens.devices.catalogue import (
    Count,
    Device,
    Link,
    Positive,
    expand_user,
    load_device,
    require_known_family,
)

_ADVICE = "give device (a name or a table), nodes and per_node, and any of link_gb_s, network_gb_s"
_DEFAULT_PER_NODE = 8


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
    if not isinstance(source, str | os.PathLike):
        raise SteplensError(
            f"the hardware is a {type(source).__name__}; give a name such as 8xh100, a spec file, "
            "a Device or a Hardware"
        )
    text = os.fspath(source)
    text, count = (text, None) if os.path.lexists(text) else _split_count(text)
    path = expand_user(text)
    if not path.is_file() or _is_data_sheet(read_toml(path, dict, _ADVICE)):
        return load_device(text), count, None
    spec = read_toml(path, _ClusterFile, _ADVICE)
    if isinstance(spec.device, Device):
        device = require_known_family(spec.device, path)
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
