"""Geometry of a TPU slice. A place is (x, y, z, core)."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from steplens.core.arrays import Ints
from steplens.sharding._devices import MAX_DEVICES
from steplens.sharding._errors import ShardingError


def validate(shape: Sequence[int], places: Sequence[Sequence[int]], devices: int) -> None:
    if len(shape) != 4 or min(shape) < 1 or math.prod(shape) > MAX_DEVICES:
        raise ShardingError(f"a torus has four positive sizes (x, y, z, cores), not {list(shape)}")
    if len(places) != devices or len(set(places)) != devices:
        raise ShardingError(f"{devices} devices need as many coordinates, not {len(set(places))}")
    for place in places:
        if len(place) != 4 or not all(0 <= at < n for at, n in zip(place, shape, strict=True)):
            raise ShardingError(f"the coordinates {list(place)} lie outside {list(shape)}")


def hops(first: Ints, second: Ints, shape: Sequence[int], wraps: bool) -> Ints:
    apart = np.abs(first - second)[..., :3]
    total: Ints = (np.minimum(apart, np.array(shape[:3]) - apart) if wraps else apart).sum(axis=-1)
    return total


def along_snake(places: Ints, shape: Sequence[int]) -> Ints:
    """Positions on a path that visits every place, a hop at a time."""
    position = np.zeros(len(places), np.int64)
    # The longest side outermost keeps stretches of the path compact. Cores stay innermost.
    for dim, size in sorted(enumerate(shape), key=lambda side: (side[0] == 3, -side[1])):
        position = position * size + np.where(
            position % 2, size - 1 - places[:, dim], places[:, dim]
        )
    return position


def lay(shape: Sequence[int], sizes: Sequence[int], wraps: bool) -> Ints:
    """The place of each point of a mesh with these sizes, the busiest axis first.

    Each axis in turn takes the block of what is left that has the shortest ring, and of those the
    most compact. The next axis then steps from block to block.
    """
    left, stride = np.array(shape), np.ones(4, np.int64)
    places = np.zeros(4, np.int64)
    for size in sizes:
        divisors = ([n for n in range(1, min(room, size) + 1) if room % n == 0] for room in left)
        rings = {
            block: _ring(block) * stride
            for block in itertools.product(*divisors)
            if math.prod(block) == size
        }
        block = min(rings, key=lambda block: _length(rings[block], shape, wraps))
        places = places[..., None, :] + rings[block]
        left, stride = left // block, stride * block
    return places


def _length(ring: Ints, shape: Sequence[int], wraps: bool) -> tuple[int, int, int]:
    steps = hops(ring, np.roll(ring, 1, axis=0), shape, wraps)
    return int(steps.max()), int(steps.sum()), int(hops(ring, ring[0], shape, wraps).max())


def _ring(block: Sequence[int]) -> Ints:
    """The places of a block in an order that ends next to its start, wherever one exists."""
    chips = np.indices(block[:3]).reshape(3, -1).T
    even = next((dim for dim in range(3) if block[dim] % 2 == 0), 0)
    others = [dim for dim in range(3) if dim != even]
    row, column = chips[:, even], along_snake(chips[:, others], [block[dim] for dim in others])
    # To and fro over all columns but the first, which is the way back.
    has_way_back = block[even] % 2 == 0 and column.any()
    is_way_back = (column == 0) & has_way_back
    order = np.lexsort(
        (np.where(row % 2, -column, column), np.where(is_way_back, -row, row), is_way_back)
    )
    cores = np.tile(np.arange(block[3]), len(chips))
    return np.column_stack([np.repeat(chips[order], block[3], axis=0), cores])
