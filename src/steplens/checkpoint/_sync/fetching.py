"""A sender's offer as an open checkpoint, whose tensors are fetched as they are read.

A link of a tensor map is cut by both jobs' shards, and the sender packs just its elements. So
nothing travels twice, however the map interleaves them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Lock

import numpy as np

from steplens.checkpoint._computed import ReadBox, recipe_of
from steplens.checkpoint._dtypes import Array, as_bits, itemsize_of
from steplens.checkpoint._errors import CheckpointError, parsing
from steplens.checkpoint._extras import decode_value
from steplens.checkpoint._model import EntryCatalog, NonTensor, StoredEntry, Tensor, dotted_name
from steplens.checkpoint._pieces import MAX_BOXES_TO_SCAN, Box, BoxIndex
from steplens.checkpoint._storage import BaseFolder
from steplens.checkpoint._sync import wire
from steplens.checkpoint._sync.address import Address
from steplens.checkpoint.mapping.links import Link, View
from steplens.checkpoint.mapping.mapped import Linked, copy_elements
from steplens.checkpoint.source import CheckpointSource
from steplens.core.errors import os_reason
from steplens.core.parallel import map_in_threads

_THREADS = 4
_CONNECTING_THREADS = 16


class LostSenderError(Exception):
    """The sender is not there, or has nothing yet. That may pass, so the receiver tries again."""


class _NoFiles(BaseFolder):
    """Stands where a checkpoint has its folder."""

    gap = 0
    threads = small_read_threads = _THREADS

    def _relative(self, name: str) -> BaseFolder:
        return self

    def _stat(self, name: str) -> None:
        return None

    def _names(self, under: str) -> list[tuple[str, bool]]:
        return []

    def _read_into(self, name: str, starts: Sequence[int], length: int, into: memoryview) -> None:
        raise CheckpointError(f"{self.label} has no files")


class _Shards:
    """Where the parts of one offered tensor are."""

    def __init__(self, position: int, tensor: wire.OfferedTensor, senders: int) -> None:
        self.position = position
        self.senders = [shard.sender for shard in tensor.shards]
        self.boxes = [Box(shard.start, shard.stop) for shard in tensor.shards]
        whole = Box.whole(tensor.shape)
        is_inside = all(map(whole.contains, self.boxes)) and max(self.senders, default=0) < senders
        if not is_inside or sum(box.size for box in self.boxes) != whole.size:
            raise ValueError(f"the shards of {dotted_name(tensor.path)!r} do not add up to it")
        self._index = BoxIndex(self.boxes) if len(self.boxes) > MAX_BOXES_TO_SCAN else None

    def near(self, box: Box) -> Sequence[int]:
        return self._index.near(box) if self._index else range(len(self.boxes))


class HeldOffer:
    """A connection to each rank of a sender, which keeps the offer's version until it is closed."""

    def __init__(self, address: Address, offer: wire.Offer) -> None:
        self.offer = offer
        self._label = f"version {offer.version} at {address}"
        # Rank 0 is reached by the name that has worked.
        others = (Address(host, port, address.secret) for host, port in offer.senders[1:])
        self._addresses = [address, *others]
        self._locks = [Lock() for _ in self._addresses]
        self._bytes = [0] * len(self._addresses)
        self._shards: dict[str, _Shards] = {}
        self._connections: dict[int, wire.Connection] = {}

    def connect(self, stack: ExitStack) -> None:
        stack.callback(self._close)
        map_in_threads(self._hold, range(len(self._addresses)), _CONNECTING_THREADS)

    @property
    def bytes(self) -> int:
        return sum(self._bytes)

    def _hold(self, sender: int) -> None:
        with self._talking_to(sender):
            connection = self._connections[sender] = wire.Connection.to(self._addresses[sender])
            if not isinstance(connection.ask(wire.Hold(self.offer.token)), wire.Done):
                raise LostSenderError("it publishes faster than it can be reached")

    def _close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    @contextmanager
    def _talking_to(self, sender: int) -> Iterator[None]:
        with self._locks[sender]:
            try:
                yield
            except (OSError, wire.StrangerError) as error:
                # It may be in the middle of a message, so no other thread can use it.
                if sender in self._connections:
                    self._connections[sender].close()
                cause = os_reason(error) if isinstance(error, OSError) else "another is there"
                where = self._addresses[sender]
                raise LostSenderError(f"its rank {sender} at {where} is lost ({cause})") from None

    def ask_first(self, request: wire.Request) -> None:
        with self._talking_to(0):
            self._connections[0].ask(request)

    def source(self) -> CheckpointSource:
        catalog = EntryCatalog("weights", ranks=len(self._addresses))
        with parsing(self._label, "offer of weights"):
            for position, tensor in enumerate(self.offer.tensors):
                name = dotted_name(tensor.path)
                self._shards[name] = _Shards(position, tensor, catalog.ranks)
                axes = len(tensor.shape)
                whole = View(name, (0,) * axes, tuple(range(axes)), (1,) * axes)
                links = () if 0 in tensor.shape else (Link(tensor.shape, whole, whole),)
                recipe = _Fetched(
                    name=name,
                    shape=tensor.shape,
                    dtype=tensor.dtype,
                    inputs=(),
                    links=links,
                    held=self,
                )
                catalog.add(recipe.tensor(tensor.path))
            for path, data in self.offer.values:
                catalog.add(NonTensor.constant(path, decode_value(data)))
        folder = _NoFiles("", self._label)
        return CheckpointSource(folder, catalog, self._label, is_folder=False, checksums=False)

    def fetch(self, links: Sequence[Link], out: Array, box: Box) -> None:
        """Fills the elements that links reach in `out`, which holds a box of their target."""
        by_sender: dict[int, list[tuple[wire.Selection, Array]]] = defaultdict(list)
        for link in links:
            shards = self._shards[link.source.name]
            for shard in shards.near(link.source_box):
                for part in link.within_source(shards.boxes[shard]):
                    selection = wire.Selection(
                        shards.position, shard, part.extent, *part.source[1:]
                    )
                    target = part.target.select(part.extent, out, box)
                    by_sender[shards.senders[shard]].append((selection, target))
        for sender, wanted in by_sender.items():
            targets = [target for _, target in wanted]
            arrays = [t if t.flags.c_contiguous else np.empty(t.shape, t.dtype) for t in targets]
            with self._talking_to(sender):
                self._connections[sender].send(wire.Read([selection for selection, _ in wanted]))
                self._connections[sender].receive_arrays(arrays)
                self._bytes[sender] += sum(array.nbytes for array in arrays)
            for target, array in zip(targets, arrays, strict=True):
                if array is not target:
                    copy_elements(target, array)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Fetched(Linked):
    """A tensor whose links come from a sender's tensors. It has no inputs."""

    held: HeldOffer

    def reads(self, box: Box, max_bytes: int) -> Iterator[tuple[Tensor, Box]]:
        return iter(())

    def _fill(self, out: Array, box: Box, max_bytes: int, read: ReadBox) -> None:
        bits = as_bits(out)
        for slab in box.slabs(wire.MAX_READ_BYTES // itemsize_of(self.dtype)):
            links = [part for link in self.links_near(slab) for part in link.within_target(slab)]
            if sum(link.size for link in links) < slab.size:
                bits[slab.within(box)] = np.zeros((), bits.dtype)
            self.held.fetch(links, bits, box)


def fetched_directly(entry: StoredEntry) -> StoredEntry:
    """A mapped tensor that only moves elements, as one whose elements the sender picks."""
    recipe = recipe_of(entry) if isinstance(entry, Tensor) else None
    if type(recipe) is not Linked or any(link.changes_values for link in recipe.links):
        return entry
    origins = [recipe_of(tensor) for tensor in recipe.inputs]
    offered = [
        each for each in origins if isinstance(each, _Fetched) and each.dtype == recipe.dtype
    ]
    is_as_offered = all(o.name == t.name for o, t in zip(offered, recipe.inputs, strict=False))
    if not offered or len(offered) < len(origins) or not is_as_offered:
        return entry
    held = offered[0].held
    direct = _Fetched(
        name=recipe.name,
        shape=recipe.shape,
        dtype=recipe.dtype,
        inputs=(),
        links=recipe.links,
        held=held,
    )
    return direct.tensor(entry.path)
