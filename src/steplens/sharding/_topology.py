"""How devices are wired, and meshes laid on that wiring."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.core.arrays import NONE, Ints, find, ordinals
from steplens.core.units import plural
from steplens.sharding import _torus
from steplens.sharding._devices import MAX_DEVICES, format_devices, named
from steplens.sharding._errors import ShardingError
from steplens.sharding._mesh import Axes, Mesh, read_axes
from steplens.sharding._senders import Places


@dataclass(frozen=True, repr=False)
class Topology:
    """Islands of fast links, such as NVLink domains, or a TPU torus. Use the class methods."""

    devices: tuple[int, ...]
    island_of: tuple[int, ...]
    """By device. On a torus, a device's island is its host."""
    shape: tuple[int, ...] = ()
    """Of a torus: x, y, z, and cores per chip."""
    coordinates: tuple[tuple[int, ...], ...] = ()
    wraps: bool = False
    """Whether links join the opposite faces of the torus."""

    def __post_init__(self) -> None:
        count = len(self.devices)
        if not count or len(set(self.devices)) != count or len(self.island_of) != count:
            raise ShardingError(
                f"a topology needs an island for each of some distinct devices, but has "
                f"{len(self.island_of)} for devices [{format_devices(self.devices)}]"
            )
        if self.shape or self.coordinates:
            _torus.validate(self.shape, self.coordinates, count)

    @classmethod
    def islands(cls, count: int, size: int) -> "Topology":
        """`Topology.islands(4, 8)` is four hosts with eight consecutive devices each."""
        if min(count, size) < 1 or count * size > MAX_DEVICES:
            raise ShardingError(f"{count} islands of {size} are not 1 to {MAX_DEVICES:,} devices")
        return cls.from_hosts(device // size for device in range(count * size))

    @classmethod
    def from_hosts(
        cls, hosts: Iterable[Hashable], devices: Iterable[int] | None = None
    ) -> "Topology":
        """From a label for each device's island, such as its host name."""
        numbers: dict[Hashable, int] = {}
        island_of = tuple(numbers.setdefault(host, len(numbers)) for host in hosts)
        return cls(tuple(range(len(island_of)) if devices is None else devices), island_of)

    @classmethod
    def torus(cls, shape: Sequence[int], cores: int = 1, wraps: bool = False) -> "Topology":
        """A grid of chips in up to three dimensions. Ids count cores first, then x, y and z."""
        if len(shape) > 3 or min(*shape, cores, 1) < 1 or math.prod(shape) * cores > MAX_DEVICES:
            raise ShardingError(f"{tuple(shape)} with {cores} cores is no torus; try (4, 4, 8)")
        x, y, z = (*shape, 1, 1, 1)[:3]
        places = tuple((i, j, k, core) for k, j, i, core in np.ndindex(z, y, x, cores))
        return cls(tuple(range(len(places))), (0,) * len(places), (x, y, z, cores), places, wraps)

    @classmethod
    def from_bytes(cls, serialized: bytes, wraps: bool = False) -> "Topology":
        """From a TPU `TopologyProto`, which does not say whether the torus wraps."""
        from steplens.sharding._topology_proto import parse

        shape, per_task, coordinates = parse(serialized)
        ids = tuple(range(len(coordinates)))
        return cls(ids, tuple(id_ // per_task for id_ in ids), shape, coordinates, wraps)

    def to_bytes(self) -> bytes:
        """A `TopologyProto`, with a task for each island."""
        from steplens.sharding._topology_proto import serialize

        sizes = np.unique(self.island_of, return_counts=True)[1]
        if not self.shape or len(set(sizes)) > 1:
            raise ShardingError(f"{self!r} is no torus of equal hosts, so it has no TopologyProto")
        order = np.argsort(self.island_of, stable=True)
        return serialize(self.shape, len(sizes), [self.coordinates[row] for row in order])

    def distance(self, first: int, second: int) -> int:
        """Hops between chips on a torus. Otherwise 0 within an island and 1 between two."""
        return int(self._distances(np.array([first]), np.array([second]))[0])

    def mesh(self, axes: Axes, busiest: str | Sequence[str] = (), name: str = "") -> Mesh:
        """A mesh whose busiest axes get the fastest links. Those not named rank last to first."""
        names, shape = read_axes(axes, len(self.devices))
        plain = Mesh(zip(names, shape, strict=True))
        if plain.size > len(self.devices):
            raise ShardingError(f"the mesh {plain} needs {plain.size} devices; {self!r} has fewer")
        first = [busiest] if isinstance(busiest, str) else busiest
        ranked = list(dict.fromkeys([*first, *reversed(names)]))
        sizes = [plain.axis_size(axis) for axis in ranked]
        is_whole = self.shape and math.prod(self.shape) == len(self.devices)
        if is_whole and len(self.devices) % plain.size == 0:
            row_at = np.empty(self.shape, np.int64)
            row_at[tuple(self._coordinates.T)] = np.arange(len(self.devices))
            rows = row_at[tuple(_torus.lay(self.shape, sizes, self.wraps).T)].T
        else:
            rows = self._packed(sizes)[: plain.size].reshape(sizes[::-1]).T
        rows = rows.transpose([ranked.index(axis) for axis in names])
        return Mesh(plain._axes_text, np.array(self.devices)[rows], name)

    def __repr__(self) -> str:
        devices = plural(len(self.devices), "device")
        if not self.shape:
            return f"<Topology of {devices} in {plural(len(set(self.island_of)), 'island')}>"
        grid = "x".join(map(str, self.shape[:3]))
        return f"<Topology of {devices} on a {grid} torus>"

    def _packed(self, sizes: Sequence[int]) -> Ints:
        """Rows in order, but what is left of an island after its last whole group comes last."""
        rows = np.argsort(self._position)
        if self.shape:
            return rows
        island = np.array(self.island_of)[rows]
        room, place = np.bincount(island)[island], ordinals(island)
        is_spare = [place >= room // group * group for group in np.cumprod(sizes)]
        return rows[np.lexsort(is_spare[::-1])]

    @cached_property
    def _coordinates(self) -> Ints:
        return np.array(self.coordinates)

    @cached_property
    def _position(self) -> Ints:
        key = _torus.along_snake(self._coordinates, self.shape) if self.shape else self.island_of
        return np.argsort(np.argsort(key, stable=True))

    def _rows(self, ids: Ints) -> Ints:
        rows = find(np.array(self.devices), ids)
        if (rows == NONE).any():
            absent = named("device", set(ids[rows == NONE].tolist()))
            raise ShardingError(f"{self!r} lacks {absent}; give one that has every device in use")
        return rows

    def _places(self, ids: Ints) -> Places:
        rows = self._rows(ids)

        def hops(first: Ints, second: Ints) -> Ints:
            at = self._coordinates[rows]
            return _torus.hops(at[first], at[second], self.shape, self.wraps)

        position = np.argsort(np.argsort(self._position[rows]))
        return Places(np.array(self.island_of)[rows], position, hops if self.shape else None)

    def _distances(self, first: Ints, second: Ints) -> Ints:
        first, second = self._rows(first), self._rows(second)
        if self.shape:
            ends = self._coordinates[first], self._coordinates[second]
            return _torus.hops(*ends, self.shape, self.wraps)
        island = np.array(self.island_of)
        differs: Ints = (island[first] != island[second]).astype(np.int64)
        return differs
