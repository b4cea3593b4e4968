"""Recognises the relayouts that are exactly one native collective."""

from dataclasses import dataclass
from typing import Literal

from steplens.sharding._layout import Layout, Shape


@dataclass(frozen=True)
class Collective:
    """Runs once in each of `mesh.groups(*axes)`, and moves the same bytes as the transfers."""

    kind: Literal["all_gather", "all_to_all", "reduce_scatter", "all_reduce"]
    axes: tuple[str, ...]
    gathered_dim: int | None = None
    scattered_dim: int | None = None


def find_collective(shape: Shape, source: Layout, target: Layout) -> Collective | None:
    """The one collective that turns `source` into `target`, or None if there is none."""
    if source.mesh != target.mesh or 0 in shape or target.partial:
        return None
    if not (source._tiles_evenly(shape) and target._tiles_evenly(shape)):
        return None
    # A collective only adds or removes the innermost axes of a dimension.
    lost: dict[int, tuple[str, ...]] = {}
    gained: dict[int, tuple[str, ...]] = {}
    for dim, (old, new) in enumerate(zip(source.spec, target.spec, strict=True)):
        if new[: len(old)] != old and old[: len(new)] != new:
            return None
        if old != new:
            (lost if len(old) > len(new) else gained)[dim] = old[len(new) :] or new[len(old) :]
    collective = _match_collective(lost, gained, source.partial)
    return collective if collective and source.mesh._size_of(collective.axes) > 1 else None


def _match_collective(
    lost: dict[int, tuple[str, ...]], gained: dict[int, tuple[str, ...]], partial: tuple[str, ...]
) -> Collective | None:
    """`lost` and `gained` are the mesh axes that stop or start splitting each dimension."""
    match list(lost.items()), list(gained.items()):
        case [], [] if partial:
            return Collective("all_reduce", partial)
        case [], [(dim, axes)] if set(axes) == set(partial):
            return Collective("reduce_scatter", axes, scattered_dim=dim)
        case [(dim, axes)], [] if not partial:
            return Collective("all_gather", axes, gathered_dim=dim)
        case [(dim, axes)], [(other, same)] if axes == same and not partial:
            return Collective("all_to_all", axes, dim, other)
    return None
