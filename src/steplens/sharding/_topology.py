"""`Topology`: how devices are wired, and how a mesh is laid on that wiring."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.core.arrays import NONE, Ints, group_ordinals, index_of
from steplens.core.units import plural
from steplens.core.wire import BYTES, WireError, fields, varint
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._mesh import MAX_DEVICES, Axes, Mesh, format_devices, name_ids, parse_axes
from steplens.sharding._routing import Locality

_SHAPE_FIELD = 1
_TASKS_FIELD = 2
_PER_TASK_FIELD = 3
_POINTS_FIELD = 4


def _check_torus(shape: Sequence[int], coordinates: Sequence[Sequence[int]], devices: int) -> None:
    if len(shape) != 4 or min(shape) < 1 or math.prod(shape) > MAX_DEVICES:
        raise ShardingError(f"a torus has four positive sizes (x, y, z, cores), not {list(shape)}")
    if len(coordinates) != devices or len(set(coordinates)) != devices:
        raise ShardingError(
            f"{devices} devices need as many coordinates, not {len(set(coordinates))}"
        )
    for point in coordinates:
        if len(point) != 4 or not all(0 <= at < n for at, n in zip(point, shape, strict=True)):
            raise ShardingError(f"the coordinates {list(point)} lie outside {list(shape)}")


def _torus_hops(first: Ints, second: Ints, shape: Sequence[int], wraps: bool) -> Ints:
    """The chip-to-chip hops between coordinates, which are (x, y, z, core) on the last axis."""
    apart = np.abs(first - second)[..., :3]
    total: Ints = (np.minimum(apart, np.array(shape[:3]) - apart) if wraps else apart).sum(axis=-1)
    return total


def _snake_positions(points: Ints, shape: Sequence[int]) -> Ints:
    """Each point's position on a path that visits all coordinates, a hop at a time."""
    position = np.zeros(len(points), np.int64)
    # The longest side outermost keeps stretches of the path compact. Cores stay innermost.
    for dim, size in sorted(enumerate(shape), key=lambda side: (side[0] == 3, -side[1])):
        along = points[:, dim]
        position = position * size + np.where(position % 2, size - 1 - along, along)
    return position


def _lay_mesh_on_torus(shape: Sequence[int], sizes: Sequence[int], wraps: bool) -> Ints:
    """The torus coordinates of each point of a mesh with these sizes, the busiest axis first.

    Each axis in turn takes the block of what is left that has the shortest ring, and of those the
    most compact. The next axis then steps from block to block.
    """
    left = np.array(shape)
    stride = np.ones(4, np.int64)
    coordinates = np.zeros(4, np.int64)
    for size in sizes:
        divisors = ([n for n in range(1, min(side, size) + 1) if side % n == 0] for side in left)
        rings = {
            block: _ring_order(block) * stride
            for block in itertools.product(*divisors)
            if math.prod(block) == size
        }
        block = min(rings, key=lambda block: _ring_cost(rings[block], shape, wraps))
        coordinates = coordinates[..., None, :] + rings[block]
        left = left // block
        stride = stride * block
    return coordinates


def _ring_cost(ring: Ints, shape: Sequence[int], wraps: bool) -> tuple[int, int, int]:
    """Ranks a ring by its longest step, then its whole length, then its reach from its start."""
    steps = _torus_hops(ring, np.roll(ring, 1, axis=0), shape, wraps)
    return int(steps.max()), int(steps.sum()), int(_torus_hops(ring, ring[0], shape, wraps).max())


def _ring_order(block: Sequence[int]) -> Ints:
    """The coordinates of a block, in an order that ends next to its start wherever one exists."""
    chips = np.indices(block[:3]).reshape(3, -1).T
    even = next((dim for dim in range(3) if block[dim] % 2 == 0), 0)
    others = [dim for dim in range(3) if dim != even]
    row = chips[:, even]
    column = _snake_positions(chips[:, others], [block[dim] for dim in others])
    # To and fro over all columns but the first, which is the way back.
    has_way_back = block[even] % 2 == 0 and column.any()
    is_way_back = (column == 0) & has_way_back
    along_row = np.where(row % 2, -column, column)
    order = np.lexsort((along_row, np.where(is_way_back, -row, row), is_way_back))
    cores = np.tile(np.arange(block[3]), len(chips))
    return np.column_stack([np.repeat(chips[order], block[3], axis=0), cores])


def _parse_proto(serialized: bytes) -> tuple[tuple[int, ...], int, tuple[tuple[int, ...], ...]]:
    """Reads a `TopologyProto`: the shape, the devices per task, and each device's coordinates."""
    if not isinstance(serialized, bytes | bytearray | memoryview):
        raise ShardingTypeError(f"a serialized topology is bytes, not {type(serialized).__name__}")
    try:
        numbers = _numbers_by_field(bytes(serialized))
    except WireError:
        raise ShardingError(
            "the topology is cut or damaged; pass a serialized TopologyProto"
        ) from None
    tasks, per_task = ([0, *numbers[field]][-1] for field in (_TASKS_FIELD, _PER_TASK_FIELD))
    flat = numbers[_POINTS_FIELD]
    if min(tasks, per_task) < 1 or len(flat) != tasks * per_task * 4:
        raise ShardingError(
            f"the topology has {tasks} tasks of {per_task} devices and {len(flat)} coordinates; "
            "it needs some devices, and four coordinates for each"
        )
    coordinates = tuple(tuple(flat[first : first + 4]) for first in range(0, len(flat), 4))
    return tuple(numbers[_SHAPE_FIELD]), per_task, coordinates


def _packed_field(field: int, numbers: Iterable[int]) -> bytes:
    body = _varints(numbers)
    return _varints([field << 3 | BYTES, len(body)]) + body


def _numbers_by_field(data: bytes) -> dict[int, list[int]]:
    """Each field's integers. A repeated field may be packed, or have each number on its own."""
    numbers: dict[int, list[int]] = defaultdict(list)
    for field, value in fields(data):
        if isinstance(value, int):
            numbers[field].append(value)
        elif isinstance(value, memoryview) and field in (_SHAPE_FIELD, _POINTS_FIELD):
            at = 0
            while at < len(value):
                number, at = varint(value, at)
                numbers[field].append(number)
    return numbers


def _varints(numbers: Iterable[int]) -> bytes:
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


@dataclass(frozen=True, repr=False)
class Topology:
    """Islands of fast links, such as NVLink domains, or a TPU torus. Use the class methods."""

    devices: tuple[int, ...]
    island_of: tuple[int, ...]
    """Each device's island. On a torus, that is its host."""
    shape: tuple[int, ...] = ()
    """The sizes of a torus: x, y, z, and cores per chip. Empty for islands."""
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
            _check_torus(self.shape, self.coordinates, count)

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
        """Builds a topology from a label for each device's island, such as its host name."""
        numbers: dict[Hashable, int] = {}
        island_of = tuple(numbers.setdefault(host, len(numbers)) for host in hosts)
        return cls(tuple(range(len(island_of)) if devices is None else devices), island_of)

    @classmethod
    def torus(cls, shape: Sequence[int], cores: int = 1, wraps: bool = False) -> "Topology":
        """A grid of chips in up to three dimensions. Ids count cores first, then x, y and z."""
        if len(shape) > 3 or min(*shape, cores, 1) < 1 or math.prod(shape) * cores > MAX_DEVICES:
            raise ShardingError(f"{tuple(shape)} with {cores} cores is no torus; try (4, 4, 8)")
        x, y, z = (*shape, 1, 1, 1)[:3]
        points = tuple((i, j, k, core) for k, j, i, core in np.ndindex(z, y, x, cores))
        return cls(tuple(range(len(points))), (0,) * len(points), (x, y, z, cores), points, wraps)

    @classmethod
    def from_bytes(cls, serialized: bytes, wraps: bool = False) -> "Topology":
        """Reads a serialized TPU `TopologyProto`, which does not say whether the torus wraps."""
        shape, per_task, coordinates = _parse_proto(serialized)
        ids = tuple(range(len(coordinates)))
        return cls(ids, tuple(id_ // per_task for id_ in ids), shape, coordinates, wraps)

    def to_bytes(self) -> bytes:
        """Serializes a torus as a `TopologyProto`, with a task for each island."""
        sizes = np.unique(self.island_of, return_counts=True)[1]
        if not self.shape or len(set(sizes)) > 1:
            raise ShardingError(f"{self!r} is no torus of equal hosts, so it has no TopologyProto")
        order = np.argsort(self.island_of, kind="stable")
        counts = _varints([_TASKS_FIELD << 3, len(sizes), _PER_TASK_FIELD << 3, int(sizes[0])])
        points = _packed_field(_POINTS_FIELD, (n for row in order for n in self.coordinates[row]))
        return _packed_field(_SHAPE_FIELD, self.shape) + counts + points

    def distance(self, first: int, second: int) -> int:
        """Hops between chips on a torus. Otherwise 0 within an island and 1 between two."""
        return int(self._distances(np.array([first]), np.array([second]))[0])

    def mesh(self, axes: Axes, busiest: str | Sequence[str] = (), name: str = "") -> Mesh:
        """Lays out a mesh so that its busiest axes get the fastest links.

        Axes that `busiest` does not name come after those that it does, from the last to the first.
        """
        names, shape = parse_axes(axes, len(self.devices))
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
            rows = row_at[tuple(_lay_mesh_on_torus(self.shape, sizes, self.wraps).T)].T
        else:
            rows = self._packing_order(sizes)[: plain.size].reshape(sizes[::-1]).T
        rows = rows.transpose([ranked.index(axis) for axis in names])
        return Mesh(plain._axes_text, np.array(self.devices)[rows], name)

    def __repr__(self) -> str:
        devices = plural(len(self.devices), "device")
        if not self.shape:
            return f"<Topology of {devices} in {plural(len(set(self.island_of)), 'island')}>"
        grid = "x".join(map(str, self.shape[:3]))
        return f"<Topology of {devices} on a {grid} torus>"

    def _packing_order(self, sizes: Sequence[int]) -> Ints:
        """Rows of `devices` by position. An island's devices after its last whole group go last."""
        rows = np.argsort(self._position)
        if self.shape:
            return rows
        island = np.array(self.island_of)[rows]
        size = np.bincount(island)[island]
        ordinal = group_ordinals(island)
        is_spare = [ordinal >= size // group * group for group in np.cumprod(sizes)]
        return rows[np.lexsort(is_spare[::-1])]

    @cached_property
    def _coordinates(self) -> Ints:
        return np.array(self.coordinates)

    @cached_property
    def _position(self) -> Ints:
        key = _snake_positions(self._coordinates, self.shape) if self.shape else self.island_of
        return np.argsort(np.argsort(key, kind="stable"))

    def _rows_of(self, ids: Ints) -> Ints:
        """The index in `devices` of each id. An id that is not there is an error."""
        rows = index_of(np.array(self.devices), ids)
        if (rows == NONE).any():
            absent = name_ids("device", set(ids[rows == NONE].tolist()))
            raise ShardingError(f"{self!r} lacks {absent}; give one that has every device in use")
        return rows

    def _places(self, ids: Ints) -> Locality:
        rows = self._rows_of(ids)

        def hops(first: Ints, second: Ints) -> Ints:
            at = self._coordinates[rows]
            return _torus_hops(at[first], at[second], self.shape, self.wraps)

        position = np.argsort(np.argsort(self._position[rows]))
        return Locality(np.array(self.island_of)[rows], position, hops if self.shape else None)

    def _distances(self, first: Ints, second: Ints) -> Ints:
        first = self._rows_of(first)
        second = self._rows_of(second)
        if self.shape:
            ends = self._coordinates[first], self._coordinates[second]
            return _torus_hops(*ends, self.shape, self.wraps)
        island = np.array(self.island_of)
        return np.where(island[first] == island[second], 0, 1)
