"""`Mesh`: a grid of devices with named axes, and the texts that describe one."""

import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np

from steplens.core.arrays import Ints
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding.frameworks import backend

Axes = str | Mapping[str, int] | Iterable[tuple[str, int]]

MAX_DEVICES = 1 << 20
_TENSORFLOW_DEVICE = re.compile(r"(.*(?:CPU|GPU|TPU)):([0-9]{1,9})")
_MAX_AXES = 32
_RESERVED_NAMES = ("match", "unsharded")


def format_devices(devices: Iterable[int]) -> str:
    """Ids in their given order, with consecutive ones as ranges: `4-7,0`."""
    runs: list[list[int]] = []
    for device in devices:
        if runs and device == runs[-1][1] + 1:
            runs[-1][1] = device
        else:
            runs.append([device, device])
    return ",".join(f"{a}" if a == b else f"{a}{',' if b == a + 1 else '-'}{b}" for a, b in runs)


def parse_devices(text: str) -> list[int]:
    """The inverse of `format_devices`. A range may also count down."""
    devices: list[int] = []
    for run in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", run, re.ASCII)
        if not match:
            raise ShardingError(f"{text!r} is no list of devices; write it as 0-3,8")
        first = int(match[1])
        last = int(match[2] or match[1])
        if len(devices) + abs(last - first) >= MAX_DEVICES:
            raise ShardingError(f"{text!r} names more than {MAX_DEVICES:,} devices")
        step = 1 if last >= first else -1
        devices += range(first, last + step, step)
    return devices


def name_ids(noun: str, ids: Iterable[int]) -> str:
    """Names some ids for a message, as in `rank 3` or `ranks 0-2`."""
    ordered = sorted(ids)
    return f"{noun}{'' if len(ordered) == 1 else 's'} {format_devices(ordered)}"


def _parse_tensorflow_devices(global_text: str, local_text: str, names_text: str) -> list[int]:
    """The devices of a TensorFlow mesh, from the last three fields of its text.

    TensorFlow's ids always count up, so within one process the order is in the device names.
    """
    ids = _parse_tensorflow_ids(global_text)
    local = _parse_tensorflow_ids(local_text)
    names = names_text.split(",") if names_text else []
    if len(names) != len(local) or not set(local) <= set(ids):
        raise ShardingError(
            f"local ids [{local_text}] do not go with global ids [{global_text}] and "
            f"{len(names)} device names; each needs a name and a place among the global ids"
        )
    found = [match for name in names if (match := _TENSORFLOW_DEVICE.fullmatch(name))]
    if sorted(local) != sorted(ids) or len(found) != len(ids) or len({m[1] for m in found}) > 1:
        return ids
    numbers = {id_: int(match[2]) for id_, match in zip(local, found, strict=True)}
    return [numbers[id_] for id_ in ids]


def _parse_tensorflow_ids(text: str) -> list[int]:
    if not re.fullmatch(r"([0-9]{1,9}(,[0-9]{1,9})*)?", text):
        raise ShardingError(f"{text!r} is no list of device ids; write it as 0,1,2,3")
    return [int(word) for word in text.split(",") if word]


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
    """The object or text that this was converted from, so that converting back returns it."""

    def __init__(self, axes: Axes, devices: Iterable[int] | None = None, name: str = "") -> None:
        if isinstance(axes, str) and "@" in axes:
            if devices is not None:
                raise ShardingError(f"{axes!r} already names its devices; leave out `devices`")
            axes, _, listed = axes.partition("@")
            devices = parse_devices(listed)
        ids = None if devices is None else _check_device_ids(devices)
        names, shape = parse_axes(axes, None if ids is None else len(ids))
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
        indexes = np.unravel_index(self._positions[device], self.shape)
        return dict(zip(self.axis_names, map(int, indexes), strict=True))

    def groups(self, *axes: str) -> list[list[int]]:
        """The sets of devices that differ only along these axes, as a collective would use them."""
        others = [axis for axis in self.axis_names if axis not in axes]
        groups: list[list[int]] = self._device_grid(others, axes).tolist()
        return groups

    @classmethod
    def from_string(cls, text: str) -> "Mesh":
        """Reads TensorFlow's form, `name|x=2,y=4|global ids|local ids|local device names`."""
        if single := "|" not in text and _TENSORFLOW_DEVICE.fullmatch(text):
            return Mesh("device=1", [int(single[2])])._with_origin(text)
        parts = text.split("|")
        if len(parts) not in (3, 5, 6, 7) or (len(parts) == 3 and parts[2] != "use_xla_spmd"):
            raise ShardingError(
                f"{text!r} is no TensorFlow mesh; it should read "
                "name|x=2,y=4|global ids|local ids|local device names"
            )
        devices = None if len(parts) == 3 else _parse_tensorflow_devices(*parts[2:5])
        return Mesh(parts[1], devices, parts[0])._with_origin(text)

    def to_string(self, device_type: str = "CPU") -> str:
        """Writes TensorFlow's form. A mesh that was read from such a text gives that text back."""
        if isinstance(self._origin, str):
            return self._origin
        if re.search(r"[|\s]", self.name):
            raise ShardingError(f"TensorFlow cannot read the mesh name {self.name!r}; use one word")
        ids = ",".join(map(str, range(self.size)))
        prefix = f"/job:localhost/replica:0/task:0/device:{device_type.upper()}"
        names = ",".join(f"{prefix}:{device}" for device in self.devices)
        return "|".join([self.name, self._axes_text, ids, ids, names])

    @classmethod
    def from_device_mesh(cls, device_mesh: Any) -> "Mesh":
        """Converts a PyTorch `DeviceMesh`. Unnamed dimensions become `dim0`, `dim1` and so on."""
        return cast(Mesh, backend("torch", "convert").from_device_mesh(device_mesh))

    def to_device_mesh(self, device_type: str | None = None) -> Any:
        """Converts to a PyTorch `DeviceMesh`.

        The first call for a mesh creates process groups, so every rank must make it.
        """
        return backend("torch", "convert").to_device_mesh(self, device_type)

    @classmethod
    def from_jax(cls, jax_mesh: Any) -> "Mesh":
        return cast(Mesh, backend("jax", "convert").from_jax_mesh(jax_mesh))

    def to_jax(self) -> Any:
        return backend("jax", "convert").to_jax_mesh(self)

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

    def _with_origin(self, origin: object) -> "Mesh":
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

    def _size_of(self, axes: Iterable[str]) -> int:
        """The number of devices that these axes span together."""
        return math.prod(map(self.axis_size, axes))

    def _device_grid(self, *axis_lists: Iterable[str]) -> Ints:
        """The ids, with an array dimension for each list of axes. Every axis is in one list."""
        lists = [list(axes) for axes in axis_lists]
        order = [self._axis_index(axis) for axes in lists for axis in axes]
        if len(set(order)) != len(order):
            raise ShardingError(f"an axis of the mesh {self} is named twice; name each once")
        grid = np.array(self.devices, np.int64).reshape(self.shape)
        return grid.transpose(order).reshape([self._size_of(axes) for axes in lists])


def parse_axes(axes: Axes, device_count: int | None) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The names and sizes of the axes. One size may be -1, which takes the remaining devices."""
    pairs = _axis_pairs(axes)
    names = tuple(name for name, _ in pairs)
    sizes = [size for _, size in pairs]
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


def _axis_pairs(axes: Axes) -> list[tuple[str, int]]:
    if isinstance(axes, str):
        matches = [re.fullmatch(r"\s*(\w+)\s*=\s*(-?[0-9]{1,9})\s*", a) for a in axes.split(",")]
        if not all(matches):
            raise ShardingError(f"{axes!r} is no mesh; write it as dp=2,tp=4 or tp=4@8-11")
        return [(match[1], int(match[2])) for match in matches if match]
    try:
        pairs = axes.items() if isinstance(axes, Mapping) else axes
        return [(name, operator.index(size)) for name, size in pairs]
    except (TypeError, ValueError):
        raise ShardingTypeError(
            f"{axes!r} are no mesh axes; pass 'dp=2,tp=4' or {{'dp': 2, 'tp': 4}}"
        ) from None


def _check_device_ids(devices: Iterable[int]) -> tuple[int, ...]:
    try:
        flat = devices.flat if isinstance(devices, np.ndarray) else devices
        ids = tuple(map(operator.index, flat))
    except TypeError:
        raise ShardingTypeError(f"devices are a list of integer ids, not {devices!r}") from None
    if invalid := [device for device in ids if not 0 <= device < 2**31]:
        raise ShardingError(f"{invalid[0]} is no device id; ids count from 0")
    if len(set(ids)) != len(ids):
        repeated = [device for device, count in Counter(ids).items() if count > 1]
        raise ShardingError(f"the mesh repeats {name_ids('device', repeated)}; list each once")
    return ids
