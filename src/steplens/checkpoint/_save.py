"""`save`: a sharded state as DCP. Each piece is written once, by one of the ranks that hold it."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from steplens.checkpoint._boxes import Box, Shape
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import TORCH_DTYPES, itemsize_of, raw_bytes
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._extras import encoded
from steplens.checkpoint._group import Group, group_of
from steplens.checkpoint._leaves import Leaf, leaf_of
from steplens.checkpoint._model import KeyPath, dotted
from steplens.checkpoint._place import write_checkpoint
from steplens.checkpoint._rank_state import of_rank
from steplens.checkpoint._readers.dcp import file_of
from steplens.checkpoint._readers.torch_objects import plain, unpickled
from steplens.checkpoint._storage.locations import Location, Options, folder_at
from steplens.checkpoint._trees import flattened, node_of
from steplens.checkpoint._writers import archive
from steplens.checkpoint._writers.blueprint import Balancer, Output
from steplens.checkpoint._writers.dcp import Dcp
from steplens.core.errors import SteplensError
from steplens.core.notes import listed

_Result = TypeVar("_Result")


class _Held(NamedTuple):
    """What one rank tells the others about one of its arrays."""

    shape: Shape
    dtype: str
    boxes: list[Box]
    is_sharded: bool
    digest: int | None

    @property
    def content(self) -> object:
        return self.shape, self.dtype, self.is_sharded, self.digest


class _Pickled(NamedTuple):
    """The same of one of its other values."""

    archive: bytes
    content: object
    """Equal for equal values, which their pickles need not be."""


Offer = dict[KeyPath, _Held | _Pickled]


def save(
    path: Location,
    state: Any,
    *,
    overwrite: bool = False,
    group: Any = None,
    storage_options: Options = None,
) -> int:
    """Every rank of the job, or of the PyTorch process `group`, calls this with the same path.

    The checkpoint appears whole or not at all, and a failure on one rank is raised on all.
    Returns the bytes that this rank wrote.
    """
    party = group_of(group)
    leaves: dict[KeyPath, Leaf] = {}

    def offer() -> tuple[str, Offer]:
        at = folder_at(path, storage_options)
        return at.label, _offer(state, leaves, party.size > 1)

    labels, offers = zip(*_together(party, offer), strict=True)
    if len(set(labels)) > 1:
        raise CheckpointError(
            f"the ranks save to {listed(dict.fromkeys(labels))}; give all one path"
        )
    outputs, origins, archives = _agreed(offers)
    blueprint = Dcp(outputs, archives, party.size)
    own = file_of(party.rank)

    def fill(file: IO[bytes]) -> None:
        for item in blueprint.items_in(own):
            if isinstance(item, bytes):
                file.write(item)
            else:
                _write_piece(file, outputs[item[0]], leaves.get(origins[item[0]]), item[1])

    at = folder_at(path, storage_options)
    write_checkpoint(at, blueprint, overwrite, party.rank, fill, partial(_together, party))
    return blueprint.shard_sizes[own] + len(blueprint.metadata if party.rank == 0 else b"")


def _together(group: Group, step: Callable[[], _Result]) -> list[_Result]:
    """Every rank's result. No rank is left waiting for one that has failed."""
    result, failure = None, None
    try:
        result = step()
    except Exception as error:
        failure = error
    outcomes = group.gather((result, failure and (str(failure) or repr(failure))))
    if failure:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message:
            raise CheckpointError(f"rank {rank} failed to save: {message}")
    return [result for result, _ in outcomes]


def _offer(state: Any, leaves: dict[KeyPath, Leaf], is_compared: bool) -> Offer:
    if node_of(state) is None:
        raise CheckpointError(f"a {type(state).__name__} is no state; pass a dict of tensors")
    offer: Offer = {}
    for path, thing in flattened(state):
        try:
            if (leaf := leaf_of(thing)) is None:
                offer[path] = _pickled(thing)
            else:
                leaves[path], offer[path] = leaf, _held(leaf, is_compared)
        except SteplensError as error:
            raise CheckpointError(f"cannot save {dotted(path)!r}: {error}") from None
    return offer


def _held(leaf: Leaf, is_compared: bool) -> _Held:
    if leaf.dtype not in TORCH_DTYPES:
        raise CheckpointError(f"DCP has no {leaf.dtype}; cast it")
    # Nothing says that a plain array is the same on all ranks: it may be a slice of a layer, an
    # expert, a batch norm's statistics or an RNG's state.
    digest = None
    if is_compared and not leaf.is_sharded:
        digest = crc("crc32", raw_bytes(np.ascontiguousarray(leaf.data(0))))
    return _Held(leaf.shape, leaf.dtype, leaf.boxes, leaf.is_sharded, digest)


def _pickled(value: object) -> _Pickled:
    """What could not be loaded safely is refused now, while the job can still do better."""
    try:
        reloaded = plain(*unpickled(pickle.dumps(value, 2), "it"), repr)
    except (UnreadableError, pickle.PicklingError, AttributeError, TypeError):
        raise CheckpointError(
            f"a {type(value).__name__} could only be loaded by running code; make it plain data"
        ) from None
    pickled = archive.of_value(value)
    try:
        return _Pickled(pickled, crc("crc32", ascii(encoded(reloaded)).encode()))
    except UnreadableError:
        return _Pickled(pickled, pickled)


def _agreed(offers: Sequence[Offer]) -> tuple[list[Output], list[KeyPath], dict[KeyPath, bytes]]:
    """The tensors, where each is in the state, and the values. Every rank works out the same."""
    versions: dict[KeyPath, dict[int, _Held | _Pickled]] = defaultdict(dict)
    for rank, offer in enumerate(offers):
        for path, held in offer.items():
            versions[path][rank] = held
    outputs, origins, archives, balancer = [], [], {}, Balancer()
    for path, by_rank in versions.items():
        contents = {own.content for own in by_rank.values()}
        if len(contents) > 1 and any(getattr(own, "is_sharded", 0) for own in by_rank.values()):
            raise CheckpointError(
                f"the ranks disagree about the shape or dtype of {dotted(path)!r}; make them agree"
            )
        # Where DCP would keep one rank's version and lose the others, each is kept.
        kept = {of_rank(path, rank): {rank: own} for rank, own in by_rank.items()}
        for stored, holders in ({path: by_rank} if len(contents) == 1 else kept).items():
            if isinstance(first := holders[min(holders)], _Pickled):
                archives[stored] = first.archive
            else:
                outputs.append(_output(stored, first, holders, balancer))
                origins.append(path)
    names = Counter(map(dotted, [*(output.path for output in outputs), *archives]))
    if twice := [name for name, count in names.items() if count > 1]:
        raise CheckpointError(f"two entries of the state are called {twice[0]!r}; rename one")
    return outputs, origins, archives


def _output(path: KeyPath, first: _Held, by_rank: dict[int, Any], balancer: Balancer) -> Output:
    holders, itemsize = defaultdict(list), itemsize_of(first.dtype)
    for rank in by_rank:
        for box in by_rank[rank].boxes:
            holders[box].append(rank)
    owners = balancer.owners(holders, itemsize)
    if sum(box.size for box in owners) != Box.whole(first.shape).size:
        raise CheckpointError(
            f"the ranks' parts of {dotted(path)!r} do not add up to it; every rank of its mesh "
            "must save it, and pipeline stages need names of their own"
        )
    return Output(path, first.shape, first.dtype, owners)


def _write_piece(file: IO[bytes], output: Output, leaf: Leaf | None, box: Box) -> None:
    data = np.empty(0, np.uint8)
    if leaf and box.size:
        data = raw_bytes(np.ascontiguousarray(leaf.data(leaf.boxes.index(box))))
    head, tail = archive.around_tensor(box.shape, output.dtype, crc("crc32", data))
    for part in (head, data.data, tail):
        file.write(part)
