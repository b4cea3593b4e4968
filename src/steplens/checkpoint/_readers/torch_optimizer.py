"""Names for the state of a sharded PyTorch optimizer, which saves only its parameters' numbers.

`parameters()` has the order of the model's state dict, but gives a tied weight only once. That
order is taken only if every shape or size then fits.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from steplens.checkpoint._model import KeyPath, NonTensor, StoredEntry, Tensor, dotted_name
from steplens.checkpoint._pieces import flat_boxes
from steplens.checkpoint._readers.rank_files import content_key
from steplens.checkpoint._storage import BaseFolder

Versions = dict[KeyPath, dict[int, StoredEntry]]
"""For each path, each rank's entry. A sharded tensor has one for all."""
_Unit = Sequence[Tensor]
"""The parameters that the optimizer sees as one. FSDP1 lays those of a layer end to end."""

_LAYER = re.compile(r"(?:.*?\.)??\d+\.")


def with_names(
    folder: BaseFolder, versions: Versions, sharded: Sequence[Tensor], ranks: int
) -> Versions | None:
    """The entries under `optimizer` with their parameters' names, or None if none are certain."""
    numbers = {str(path[2]) for path in versions if _is_state(path)}
    if not numbers or not all(map(str.isdecimal, numbers)):
        return versions
    groups: dict[object, dict[object, Any]] = defaultdict(dict)
    for path, by_rank in versions.items():
        entry = by_rank[min(by_rank)]
        if path[1::2] in (("param_groups", "params"), ("param_groups", "param_names")):
            groups[path[2]][path[3]] = entry.load() if isinstance(entry, NonTensor) else ()
    order = [str(number) for group in groups.values() for number in group["params"]]
    for units in _candidates(list(groups.values()), sharded):
        if len(units) == len(order) and numbers.issubset(order):
            named = _renamed(folder, versions, dict(zip(order, units, strict=True)), ranks)
            if named is not None:
                return named
    return None


def _is_state(path: KeyPath) -> bool:
    return len(path) == 4 and path[1] == "state"


def _candidates(
    groups: Sequence[Mapping[object, Any]], sharded: Sequence[Tensor]
) -> Iterator[list[_Unit]]:
    by_name = {tensor.name: tensor for tensor in sharded}
    if names := [name for group in groups for name in group.get("param_names", ())]:
        if all(name in by_name for name in names):
            yield [[by_name[name]] for name in names]
    elif len(groups) == 1:
        # FSDP1 saves a copy of a tied weight, which only its checksums show to be one.
        for key in (_place, _content):
            firsts: dict[object, Tensor] = {}
            for tensor in sharded:
                firsts.setdefault(key(tensor), tensor)
            yield [[tensor] for tensor in firsts.values()]
            yield _layers(list(firsts.values()))


def _place(tensor: Tensor) -> object:
    return tensor.pieces or tensor.name


def _content(tensor: Tensor) -> object:
    if len(tensor.shape) < 2 or not all(piece.checksum for piece in tensor.pieces):
        return _place(tensor)
    return tuple((p.box, p.offset, p.checksum and p.checksum.value) for p in tensor.pieces)


def _layers(parameters: Sequence[Tensor]) -> list[_Unit]:
    """The units of FSDP1 with a model's layers wrapped: all that is in none, and then each."""
    units: dict[str, list[Tensor]] = {"": []}
    for tensor in parameters:
        layer = _LAYER.match(tensor.name)
        units.setdefault(layer[0] if layer else "", []).append(tensor)
    return list(filter(None, units.values()))


def _renamed(
    folder: BaseFolder, versions: Versions, units: Mapping[str, _Unit], ranks: int
) -> Versions | None:
    result: Versions = {}
    for path, by_rank in versions.items():
        first = by_rank[min(by_rank)]
        if path[1::2] == ("param_groups", "params") and isinstance(first, NonTensor):
            names = [tensor.name for number in first.load() for tensor in units[str(number)]]
            result[path] = {0: NonTensor.constant(path, names)}
            continue
        if not _is_state(path):
            result[path] = by_rank
            continue
        unit = units[str(path[2])]
        if not isinstance(first, Tensor) or not first.shape:
            parts = [by_rank] * len(unit)
        elif len(by_rank) == 1 and [first.shape] == [tensor.shape for tensor in unit]:
            parts = [by_rank]
        elif whole := _unflattened(folder, by_rank, unit, ranks):
            parts = [{0: tensor} for tensor in whole]
        else:
            return None
        for tensor, own in zip(unit, parts, strict=True):
            new = (*path[:2], tensor.name, path[3])
            result[new] = {r: replace(e, name=dotted_name(new), path=new) for r, e in own.items()}
    return result


def _unflattened(
    folder: BaseFolder, by_rank: Mapping[int, StoredEntry], unit: _Unit, ranks: int
) -> list[Tensor] | None:
    """Each parameter's state from FSDP1's flat shards, or None if their sizes do not fit."""
    shards = {r: e for r, e in by_rank.items() if isinstance(e, Tensor) and len(e.shape) == 1}
    if len(shards) < len(by_rank) or len({shard.dtype for shard in shards.values()}) > 1:
        return None
    size = sum(tensor.box.size for tensor in unit)
    # With hybrid sharding, the first ranks hold it all, and the others are replicas.
    for ways in (count for count in range(ranks, 0, -1) if ranks % count == 0):
        own = [shard for rank, shard in sorted(shards.items()) if rank < ways]
        lengths = [shard.shape[0] for shard in own]
        is_padded = lengths == [-(-size // ways)] * ways
        is_exact = len(unit) == 1 and sum(lengths) == size
        if (is_padded or is_exact) and _are_replicas(folder, shards, ways):
            return list(_cut(own, unit))
    return None


def _are_replicas(folder: BaseFolder, shards: Mapping[int, Tensor], ways: int) -> bool:
    return all(
        rank % ways in shards
        and content_key(folder, shard) == content_key(folder, shards[rank % ways])
        for rank, shard in shards.items()
        if rank >= ways
    )


def _cut(shards: Sequence[Tensor], unit: _Unit) -> Iterator[Tensor]:
    """The parameters' parts of flat shards that follow each other."""
    first = 0
    for tensor in unit:
        pieces = []
        at = -first
        for shard in shards:
            for stored in shard.pieces:
                step = stored.byte_strides(shard.itemsize)[0]
                if step != shard.itemsize:
                    raise ValueError("a flat shard is not contiguous")
                stop = min(at + shard.shape[0], tensor.box.size)
                for index, box in flat_boxes(tensor.shape, max(at, 0), stop):
                    offset = stored.offset + (index - at) * step
                    pieces.append(stored._replace(box=box, offset=offset))
            at += shard.shape[0]
        yield replace(tensor, dtype=shards[0].dtype, pieces=tuple(pieces))
        first += tensor.box.size
