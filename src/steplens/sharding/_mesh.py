"""A grid of devices with named axes."""

import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from steplens.core.arrays import Ints
from steplens.sharding._devices import MAX_DEVICES, format_devices, named, parse_devices
from steplens.sharding._errors import ShardingError, ShardingTypeError

Axes = str | Mapping[str, int] | Iterable[tuple[str, int]]

_MAX_AXES = 32
_RESERVED_NAMES = ("match", "unsharded")


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """`Mesh("dp=2,tp=4")`, or on chosen devices `Mesh("tp=4", [8, 9, 10, 11])` or `"tp=4@8-11"`.

    A device is a PyTorch global rank or a JAX device id. Devices fill the grid in row-major order.
    Meshes with the same axes and devices are equal, whatever their names.
    """

    axis_names: tuple[str, ...]
    shape: tuple[int, ...]
    devices: tuple[int, ...]
    name: str = field(compare=False)
    _origin: Any = field(compare=False)
    """What this was converted from, so that converting back gives the very same thing."""

    def __init__(self, axes: Axes, devices: Iterable[int] | None = None, name: str = "") -> None:
        if isinstance(axes, str) and "@" in axes:
            if devices is not None:
                raise ShardingError(f"{axes!r} already names its devices; leave out `devices`")
            axes, _, listed = axes.partition("@")
            devices = parse_devices(listed)
        ids = None if devices is None else _device_ids(devices)
        names, shape = read_axes(axes, None if ids is None else len(ids))
        size = math.prod(shape)
        if ids is not None and len(ids) != size:
            raise ShardingError(
                f"a mesh of shape {shape} needs {size} devices, but {len(ids)} were given"
            )
        ids = ids or tuple(range(size))
        vars(self).update(axis_names=names, shape=shape, devices=ids, name=name, _origin=None)

    @property
    def size(self) -> int:
        return len(self.devices)

    def axis_size(self, axis: str) -> int:
        return self.shape[self._axis_index(axis)]

    def coordinates(self, device: int) -> dict[str, int]:
        """Where the device sits on each axis."""
        if device not in self:
            raise ShardingError(f"device {device} is not in the mesh {self}")
        place = np.unravel_index(self._positions[device], self.shape)
        return dict(zip(self.axis_names, map(int, place), strict=True))

    def groups(self, *axes: str) -> list[list[int]]:
        """The sets of devices that differ only along these axes, as a collective would use them."""
        others = [axis for axis in self.axis_names if axis not in axes]
        groups: list[list[int]] = self._arranged(others, axes).tolist()
        return groups

    @classmethod
    def from_string(cls, text: str) -> "Mesh":
        """Reads TensorFlow's form, `name|x=2,y=4|global ids|local ids|local device names`."""
        from steplens.sharding._tensorflow import read_mesh

        return read_mesh(text)

    def to_string(self, device_type: str = "CPU") -> str:
        """TensorFlow's form. A mesh that was read from one gives that text back."""
        from steplens.sharding._tensorflow import write_mesh

        return write_mesh(self, device_type)

    @classmethod
    def from_device_mesh(cls, device_mesh: Any) -> "Mesh":
        """From PyTorch. Unnamed dimensions are called `dim0`, `dim1` and so on."""
        from steplens.sharding._pytorch.convert import read_mesh

        return read_mesh(device_mesh)

    def to_device_mesh(self, device_type: str | None = None) -> Any:
        """To PyTorch. The first call for a mesh makes process groups, so every rank must call."""
        from steplens.sharding._pytorch.convert import device_mesh_of

        return device_mesh_of(self, device_type)

    @classmethod
    def from_jax(cls, jax_mesh: Any) -> "Mesh":
        from steplens.sharding._xla.convert import read_mesh

        return read_mesh(jax_mesh)

    def to_jax(self) -> Any:
        from steplens.sharding._xla.convert import jax_mesh_of

        return jax_mesh_of(self)

    def __contains__(self, device: object) -> bool:
        return device in self._positions

    def __str__(self) -> str:
        is_plain = self.devices == tuple(range(self.size))
        return self._axes_text + ("" if is_plain else f"@{format_devices(self.devices)}")

    def __repr__(self) -> str:
        return f"Mesh({str(self)!r}{f', name={self.name!r}' if self.name else ''})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A framework's own mesh holds handles that mean nothing in another process.
        origin = self._origin if isinstance(self._origin, str) else None
        return Mesh, (self._axes_text, self.devices, self.name), {"_origin": origin}

    def _made_from(self, origin: object) -> "Mesh":
        vars(self)["_origin"] = origin
        return self

    @property
    def _axes_text(self) -> str:
        return ",".join(f"{a}={n}" for a, n in zip(self.axis_names, self.shape, strict=True))

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {device: position for position, device in enumerate(self.devices)}

    def _axis_index(self, axis: str) -> int:
        if axis not in self.axis_names:
            raise ShardingError(
                f"the mesh {self} has no axis {axis!r}; use {' or '.join(self.axis_names)}"
            )
        return self.axis_names.index(axis)

    def _extent(self, axes: Iterable[str]) -> int:
        return math.prod(map(self.axis_size, axes))

    def _arranged(self, *bundles: Iterable[str]) -> Ints:
        """The devices, with one dimension for each bundle of axes. Every axis is in one bundle."""
        lists = [list(bundle) for bundle in bundles]
        order = [self._axis_index(axis) for bundle in lists for axis in bundle]
        if len(set(order)) != len(order):
            raise ShardingError(f"an axis of the mesh {self} is named twice; name each once")
        grid = np.array(self.devices, np.int64).reshape(self.shape)
        return grid.transpose(order).reshape([self._extent(bundle) for bundle in lists])


def read_axes(axes: Axes, device_count: int | None) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Names and sizes. One size may be -1, for whatever the devices leave."""
    pairs = _pairs(axes)
    names, sizes = tuple(name for name, _ in pairs), [size for _, size in pairs]
    if not pairs:
        raise ShardingError("a mesh needs an axis; write it as dp=2,tp=4")
    if len(pairs) > _MAX_AXES:
        raise ShardingError(f"a mesh of {len(pairs):,} axes is over the limit of {_MAX_AXES}")
    for name, size in pairs:
        if not isinstance(name, str) or not name.isidentifier() or name in _RESERVED_NAMES:
            raise ShardingError(f"{name!r} cannot name a mesh axis; use a word such as dp")
        if names.count(name) > 1:
            raise ShardingError(f"the mesh has two axes called {name!r}; rename one")
        if size < 1 and (size != -1 or sizes.count(-1) > 1 or device_count is None):
            raise ShardingError(
                f"mesh axis {name!r} has size {size}; give a positive size, "
                "or -1 for one axis along with the devices"
            )
    known = abs(math.prod(sizes))
    if known > MAX_DEVICES:
        raise ShardingError(f"a mesh of {known:,} devices is over the limit of {MAX_DEVICES:,}")
    if -1 in sizes and device_count is not None:
        if device_count % known or not device_count:
            raise ShardingError(f"{device_count} devices do not fill a mesh of shape {sizes}")
        sizes[sizes.index(-1)] = device_count // known
    return names, tuple(sizes)


def _pairs(axes: Axes) -> list[tuple[str, int]]:
    if isinstance(axes, str):
        found = [re.fullmatch(r"\s*(\w+)\s*=\s*(-?[0-9]{1,9})\s*", a) for a in axes.split(",")]
        if not all(found):
            raise ShardingError(f"{axes!r} is no mesh; write it as dp=2,tp=4 or tp=4@8-11")
        return [(match[1], int(match[2])) for match in found if match]
    try:
        pairs = axes.items() if isinstance(axes, Mapping) else axes
        return [(name, operator.index(size)) for name, size in pairs]
    except (TypeError, ValueError):
        raise ShardingTypeError(
            f"{axes!r} are no mesh axes; pass 'dp=2,tp=4' or {{'dp': 2, 'tp': 4}}"
        ) from None


def _device_ids(devices: Iterable[int]) -> tuple[int, ...]:
    try:
        ids = tuple(
            map(operator.index, devices.flat if isinstance(devices, np.ndarray) else devices)
        )
    except TypeError:
        raise ShardingTypeError(f"devices are a list of integer ids, not {devices!r}") from None
    if strange := [device for device in ids if not 0 <= device < 2**31]:
        raise ShardingError(f"{strange[0]} is no device id; ids count from 0")
    if len(set(ids)) != len(ids):
        repeated = [device for device, count in Counter(ids).items() if count > 1]
        raise ShardingError(f"the mesh repeats {named('device', repeated)}; list each once")
    return ids
