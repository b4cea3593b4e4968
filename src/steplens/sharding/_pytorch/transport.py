"""Runs this rank's part of each tensor's job on its local shards, as sends or as a collective."""

import ctypes
import itertools
import mmap
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from steplens.core.arrays import Ints
from steplens.core.torch_compat import DTensor, flat_collective
from steplens.sharding._calls import RelayoutOptions
from steplens.sharding._errors import PeerTimeoutError, ShardingError
from steplens.sharding._layout import Layout, Shape, Slices
from steplens.sharding._plan import Plan, choose_cap, largest_shard, plan_relayout
from steplens.sharding._pytorch.convert import SIBLING_AXIS, ShardingSpec, from_local
from steplens.sharding._pytorch.runtime import (
    cached_in_world,
    close_links,
    find_device,
    lost_peer_error,
)
from steplens.sharding._transfers import FORWARD

# In a batch, smaller tensors gain more from sharing messages than from a collective each.
_MIN_COLLECTIVE_BYTES = 4 << 20
_MIN_HUGE_PAGE_BYTES = 4 << 20
# Smaller pieces for one peer share a message. Larger ones go alone, uncopied where they can.
_MIN_UNBUNDLED_BYTES = 256 << 10
_ALIGNMENT_BYTES = 16
# Away from the tags that a job's own sends are likely to use.
_FIRST_TAG = 0x5EB1_0000
_REDUCTIONS = {"sum": torch.add, "avg": torch.add, "max": torch.maximum, "min": torch.minimum}
# NCCL has no other types to reduce.
_REDUCIBLE_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
)
_REDUCE_OP_NAMES = {"sum": "SUM", "avg": "SUM", "max": "MAX", "min": "MIN"}


def allocate(shape: Sequence[int], dtype: Any, device: Any) -> Any:
    """Like `torch.empty`, but on huge pages: faulting in small ones outlasts the copy."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= _MIN_HUGE_PAGE_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


@dataclass(frozen=True)
class LocalPlan:
    """A plan, with this rank's source and target shards."""

    plan: Plan
    source: Any
    target: Any


@dataclass(frozen=True)
class ShardPiece:
    """A box of a local shard that this rank sends to a peer or receives from it."""

    peer: int
    is_sent: bool
    is_in_target: bool
    slices: Slices
    bytes: int
    reduces: bool


@dataclass(frozen=True)
class _LocalRound:
    forwards: bool
    devices: Ints
    load: Ints
    """The bytes in flight on each of `devices`. Every rank needs all, to merge rounds alike."""
    pieces: list[ShardPiece]


def _merge_rounds(
    moves: Sequence[LocalPlan], rank: int
) -> Iterator[list[tuple[LocalPlan, ShardPiece]]]:
    """Merges the plans' rounds as far as the cap allows. Reductions end before any forwarding."""
    rounds = [(move, round_) for move in moves for round_ in _rank_schedule(move.plan, rank)[1]]
    if not rounds:
        return
    devices = 1 + max(int(round_.devices[-1]) for _, round_ in rounds)
    for forwards in (False, True):
        load = np.zeros(devices, np.int64)
        pieces: list[tuple[LocalPlan, ShardPiece]] = []
        for move, round_ in rounds:
            if round_.forwards != forwards:
                continue
            if (load[round_.devices] + round_.load).max() > move.plan.max_temp_bytes:
                yield pieces
                load[:] = 0
                pieces = []
            load[round_.devices] += round_.load
            pieces += [(move, piece) for piece in round_.pieces]
        yield pieces


@cached_in_world
def _rank_schedule(key: Plan, rank: int) -> tuple[list[tuple[Slices, Slices]], list[_LocalRound]]:
    """This rank's part of a plan: its local copies, as source and target slices, and its rounds."""
    # On a copy, or the cache would keep every other rank's transfers alive.
    plan = replace(key)
    source, target = (_shard_origin(side, plan.shape, rank) for side in (plan.source, plan.target))
    kept = plan.kept.where(plan.kept.receiver == rank)
    copies = [(_local_slices(t.slices, source), _local_slices(t.slices, target)) for t in kept]
    transfers = plan.transfers
    devices = np.array(plan.devices)
    first_forward = transfers.round[transfers.action == FORWARD].min(initial=plan.rounds)
    loads = enumerate(plan._bytes_in_flight)
    rounds = [_LocalRound(n >= first_forward, devices, load, []) for n, load in loads]
    for t in transfers.where((transfers.sender == rank) | (transfers.receiver == rank)):
        is_sent = t.sender == rank
        is_in_target = not is_sent or t.action == "forward"
        slices = _local_slices(t.slices, target if is_in_target else source)
        peer = t.receiver if is_sent else t.sender
        piece = ShardPiece(peer, is_sent, is_in_target, slices, t.bytes, t.action == "reduce")
        rounds[t.round].pieces.append(piece)
    return copies, rounds


def _shard_origin(layout: Layout, shape: Shape, rank: int) -> list[int]:
    return [start for start, _ in layout._box(shape, rank)] if rank in layout.mesh else []


def _local_slices(slices: Slices, origin: list[int]) -> Slices:
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(slices, origin, strict=True))


@dataclass
class _MessagePart:
    """A piece, with the view of the local shard that it is read from or written to."""

    move: LocalPlan
    piece: ShardPiece
    view: Any
    staged: Any = None
    """Its place in a message's buffer. None if the view itself is sent or received."""

    def unpack(self) -> None:
        if self.piece.reduces:
            reduce = _REDUCTIONS[self.move.plan.source.reduce]
            reduce(self.view, self.staged.to(self.view), out=self.view)
        else:
            self.view.copy_(self.staged)


@dataclass
class _PeerMessage:
    peer: int
    is_sent: bool
    parts: list[_MessagePart]
    data: Any = None

    @cached_property
    def bytes(self) -> int:
        return sum(part.piece.bytes for part in self.parts)

    @property
    def blocks_round(self) -> bool:
        """Whether the round must wait for it: it is buffered, or later rounds read its result."""
        first = self.parts[0]
        return self.data.data_ptr() != first.view.data_ptr() or bool(first.move.plan.source.partial)


class Transport:
    """Sends and receives tensors over the default process group.

    NCCL ignores tags, runs one batch of sends and receives at a time, and buffers nothing. So all
    ranks go through the same rounds in the same order, each round is one batch, and both ends of a
    link order their messages alike.
    """

    def __init__(self, device_types: Iterable[str], in_use: Sequence[Any], timeout: float) -> None:
        """`device_types` must be the same on all ranks. `in_use` has this rank's own devices."""
        backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
        # Gloo sends from host memory only, and NCCL from device memory only.
        direct = [kind for kind in device_types if backends.get(kind, "gloo") != "gloo"]
        fallback = "cpu" if "cpu" in backends else next(iter(backends))
        self.device = find_device(max(direct, default=fallback), in_use)
        self.is_gloo = backends[self.device.type] == "gloo"
        self._timeout = timeout
        self._tags: Counter[tuple[bool, int]] = Counter()
        self._unawaited: list[tuple[Any, int]] = []

    def connect(self, members: Sequence[int]) -> None:
        """Lets any two of the `members`, which all call this, exchange data without the rest.

        Unless it is bound to a device, an NCCL group connects at its first use, and there waits for
        every rank.
        """
        group = dist.group.WORLD
        if self.is_gloo or group.bound_device_id is not None:
            return
        try:
            collectives = group._get_backend(self.device)._get_sequence_number_for_group()
        except RuntimeError:
            # A backend that does not count them, such as MPI, is connected from the start.
            return
        if collectives:
            return
        if len(members) < group.size():
            raise ShardingError(
                "the default process group is not connected yet, and that takes every rank; pass "
                "device_id= to init_process_group, or first all_reduce a GPU tensor on all ranks"
            )
        dist.all_reduce(torch.zeros(1, device=self.device), async_op=True).wait()

    def run(self, moves: Sequence[LocalPlan]) -> None:
        try:
            self._run(moves)
        except PeerTimeoutError:
            close_links(device for move in moves for device in move.plan.devices)
            raise

    def _run(self, moves: Sequence[LocalPlan]) -> None:
        rank = dist.get_rank()
        for move in moves:
            for source_slices, target_slices in _rank_schedule(move.plan, rank)[0]:
                if move.target is not move.source:
                    move.target[target_slices].copy_(move.source[source_slices])
        parts = [_message_parts(pieces) for pieces in _merge_rounds(moves, rank) if pieces]
        rounds = list(map(_bundle_messages, parts))
        buffered = [self._share_buffers(messages) for messages in rounds]
        sizes = [[_padded(same[0].bytes) for same in buffers] for buffers in buffered]
        # One for all rounds: the host runs ahead of NCCL, which holds on to each until it is done.
        arena = allocate([max(map(sum, sizes), default=0)], torch.uint8, self.device)
        for in_order, messages, buffers, padded in zip(parts, rounds, buffered, sizes, strict=True):
            for same, space in zip(buffers, arena[: sum(padded)].split(padded), strict=True):
                _pack_message(same[0], data := space[: same[0].bytes])
                for message in same:
                    message.data = data
            self._exchange(messages)
            # In the plan's order, in which a sum's first term is copied and the others are added.
            for part in in_order:
                if not part.piece.is_sent and part.staged is not None:
                    part.unpack()
        while self._unawaited:
            self._wait_on_host(*self._unawaited.pop(0))

    def _wait_on_host(self, work: Any, peer: int) -> None:
        try:
            work.wait(timedelta(seconds=self._timeout))
        except RuntimeError as error:
            raise lost_peer_error([peer], self._timeout) from error

    def _share_buffers(self, messages: list[_PeerMessage]) -> list[list[_PeerMessage]]:
        """Groups the messages that need a buffer by content, and points the rest at their shards.

        A box that goes to several peers is so packed once.
        """
        by_content: dict[object, list[_PeerMessage]] = {}
        for message in messages:
            first = message.parts[0]
            if len(message.parts) == 1 and self._needs_no_buffer(first):
                message.data = first.view.as_strided([first.view.numel()], [1]).view(torch.uint8)
            else:
                key = tuple(map(_content_key, message.parts)) if message.is_sent else id(message)
                by_content.setdefault(key, []).append(message)
        return list(by_content.values())

    def _needs_no_buffer(self, part: _MessagePart) -> bool:
        view = part.view
        is_added = part.piece.reduces and not part.piece.is_sent
        is_as_sent = view.device == self.device and view.dtype == part.move.target.dtype
        return is_as_sent and view.is_contiguous() and not is_added

    def _exchange(self, messages: list[_PeerMessage]) -> None:
        if not self.is_gloo:
            post = {True: dist.isend, False: dist.irecv}
            calls = [dist.P2POp(post[m.is_sent], m.data, m.peer) for m in messages]
            for work in dist.batch_isend_irecv(calls):
                # This only makes the current stream wait. With a timeout, the host would too.
                work.wait()
            return
        # One by one, since that tells which peer failed.
        for work, message in [(self._post(message), message) for message in messages]:
            if message.blocks_round:
                self._wait_on_host(work, message.peer)
            else:
                self._unawaited.append((work, message.peer))

    def _post(self, message: _PeerMessage) -> Any:
        link = (message.is_sent, message.peer)
        self._tags[link] += 1
        post = dist.group.WORLD.send if message.is_sent else dist.group.WORLD.recv
        try:
            return post([message.data], message.peer, _FIRST_TAG + self._tags[link])
        except RuntimeError as error:
            raise lost_peer_error([message.peer], self._timeout) from error


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _message_parts(pieces: list[tuple[LocalPlan, ShardPiece]]) -> list[_MessagePart]:
    return [
        _MessagePart(
            move, piece, (move.target if piece.is_in_target else move.source)[piece.slices]
        )
        for move, piece in pieces
    ]


def _bundle_messages(parts: list[_MessagePart]) -> list[_PeerMessage]:
    """Bundles parts into messages, receives first. Both ends of a link bundle and order alike."""
    links: dict[tuple[bool, int], list[list[_MessagePart]]] = {}
    for part in parts:
        bundles = links.setdefault((part.piece.is_sent, part.piece.peer), [[]])
        if part.piece.bytes < _MIN_UNBUNDLED_BYTES:
            bundles[0].append(part)
        else:
            bundles.append([part])
    messages = [
        _PeerMessage(peer, is_sent, bundle)
        for (is_sent, peer), bundles in links.items()
        for bundle in filter(None, bundles)
    ]
    return sorted(messages, key=lambda message: message.is_sent)


def _content_key(part: _MessagePart) -> tuple[Any, ...]:
    return id(part.move), part.piece.is_in_target, *((s.start, s.stop) for s in part.piece.slices)


def _pack_message(message: _PeerMessage, space: Any) -> None:
    # Wide elements first, which aligns every part without padding.
    parts = sorted(message.parts, key=lambda part: -part.move.plan.element_bytes)
    for part, buffer in zip(parts, space.split([part.piece.bytes for part in parts]), strict=True):
        part.staged = buffer.view(part.move.target.dtype).view(part.view.shape)
        if message.is_sent:
            part.staged.copy_(part.view)


def _run_collective(move: LocalPlan, device_mesh: Any, transport: Transport) -> None:
    """Runs a plan as one collective of the backend, whose rings and trees beat sends on a GPU."""
    plan = move.plan
    collective = plan.collective
    assert collective is not None
    group = device_mesh.get_group(plan.source.mesh._axis_index(collective.axes[0]))
    sent = _by_peer(move.source, collective.scattered_dim, group.size())
    sent = sent.to(transport.device, move.target.dtype).contiguous()
    wanted = _by_peer(move.target, collective.gathered_dim, group.size())
    is_direct = wanted.is_contiguous() and wanted.device == transport.device
    received = wanted if is_direct else sent.new_empty(wanted.shape)
    into, out_of = (flat.as_strided([flat.numel()], [1]) for flat in (received, sent))
    keywords = {"group": group, "async_op": True}
    if plan.source.partial:
        keywords["op"] = getattr(dist.ReduceOp, _REDUCE_OP_NAMES[plan.source.reduce])
    else:
        into = into.view(torch.uint8)
        out_of = out_of.view(torch.uint8)
    if collective.kind == "all_reduce":
        work = dist.all_reduce(into.copy_(out_of), **keywords)
    else:
        work = flat_collective(collective.kind)(into, out_of, **keywords)
    work.wait()
    if not is_direct:
        wanted.copy_(received)


def _by_peer(shard: Any, dim: int | None, peers: int) -> Any:
    """A view of the shard whose first dimension is the peer, if `dim` is split among the peers."""
    return shard if dim is None else shard.unflatten(dim, (peers, -1)).movedim(dim, 0)


@dataclass(frozen=True)
class TorchJob:
    """The relayout of one PyTorch tensor."""

    name: str
    shape: Shape
    dtype: Any
    """The dtype in which the tensor travels and arrives."""
    device_type: str
    """The device type of the result."""
    source: ShardingSpec
    target: ShardingSpec
    out: Any = None

    @cached_property
    def local_shape(self) -> Shape | None:
        """The shape of this rank's result, or None if the rank is outside the target mesh."""
        return self.target.local_shape(self.shape, dist.get_rank())

    def describe(self) -> dict[str, str]:
        facts = {"shape": str(self.shape), "type": f"{self.dtype} on {self.device_type}"}
        return facts | {"source": str(self.source), "target": str(self.target)}


def local_shard(tensor: Any) -> Any:
    """This rank's shard as a plain tensor with no autograd history."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    local = local.wait() if isinstance(local, AsyncCollectiveTensor) else local
    return local.detach().resolve_conj().resolve_neg()


def plan_jobs(jobs: Sequence[TorchJob], options: RelayoutOptions) -> list[list[Plan]]:
    """For each job, a plan from each part of its source to each part of its target."""
    held_bytes = sum(
        max(largest_shard(side.layout, job.shape) for side in (job.source, job.target))
        * job.dtype.itemsize
        for job in jobs
    )
    cap = choose_cap(options.max_temp_bytes, held_bytes, 1)
    plan = partial(cached_in_world(plan_relayout), max_temp_bytes=cap, topology=options.topology)
    return [
        [
            plan(job.shape, job.dtype, *pair)
            for pair in itertools.product(job.source.parts(), job.target.parts())
        ]
        for job in jobs
    ]


def run_jobs(
    jobs: Sequence[TorchJob],
    plans: list[list[Plan]],
    tensors: Sequence[Any],
    members: Sequence[int],
    timeout: float,
) -> list[Any]:
    """Runs the jobs' plans on `tensors`, and returns the result of each job. `members` all call."""
    rank = dist.get_rank()
    shards = [local_shard(tensor) for tensor in tensors]
    outs = [local_shard(job.out) for job in jobs if job.out is not None]
    held = [
        shard for job, shard in zip(jobs, shards, strict=True) if rank in job.source.layout.mesh
    ]
    in_use = list(dict.fromkeys(shard.device for shard in (*held, *outs)))
    devices = {kind: find_device(kind, in_use) for kind in {job.device_type for job in jobs}}
    links = Transport(devices, in_use, timeout)
    # Gloo's collectives copy through buffers of their own, and are slower than its sends.
    as_collective = [
        not links.is_gloo and _prefers_collective(job, job_plans[0], len(jobs))
        for job, job_plans in zip(jobs, plans, strict=True)
    ]
    sent = (job_plans for job_plans, is_one in zip(plans, as_collective, strict=True) if not is_one)
    if not links.is_gloo and any(_rank_schedule(p, rank)[1] for each in sent for p in each):
        links.connect(members)
    results = []
    point_to_point = []
    written = set(map(_storage_address, outs))
    for job, job_plans, source, is_collective in zip(
        jobs, plans, shards, as_collective, strict=True
    ):
        source = source.clone() if _storage_address(source) in written else source
        target = _target_shard(job, job_plans[0], source, devices[job.device_type])
        results.append(target)
        sources = job.source.views(source, job.shape, rank)
        targets = job.target.views(target, job.shape, rank)
        for plan, pair in zip(job_plans, itertools.product(sources, targets), strict=True):
            if not is_collective:
                point_to_point.append(LocalPlan(plan, *pair))
            elif rank in plan.source.mesh:
                _run_collective(LocalPlan(plan, *pair), job.source.device_mesh, links)
    links.run(point_to_point)
    for (plan, *_), target in zip(plans, results, strict=True):
        if plan.source.reduce == "avg" and (terms := plan._term_count(plan.source)) > 1:
            target.div_(terms)
    return [_wrap_result(job, target) for job, target in zip(jobs, results, strict=True)]


def _prefers_collective(job: TorchJob, plan: Plan, jobs: int) -> bool:
    """Whether to run the plan as a collective on a DeviceMesh group: one axis, ranks ascending."""
    if plan.source.partial and job.dtype not in _REDUCIBLE_DTYPES:
        return False
    size = largest_shard(plan.source, plan.shape) * plan.element_bytes
    is_large = jobs == 1 or size >= _MIN_COLLECTIVE_BYTES
    has_groups = SIBLING_AXIS not in plan.source.mesh.axis_names
    if not (has_groups and is_large and plan.collective) or len(plan.collective.axes) > 1:
        return False
    groups = plan.source.mesh.groups(*plan.collective.axes)
    return plan._collective_fits and all(group == sorted(group) for group in groups)


def _storage_address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _target_shard(job: TorchJob, plan: Plan, source: Any, device: Any) -> Any:
    """The tensor that receives this rank's result. It is `source` if nothing has to change.

    A new one lies beside `source`, or on `device` if that is of another type or holds no shard.
    """
    rank = dist.get_rank()
    if rank in plan.source.mesh and source.device.type == device.type:
        device = source.device
    if (shape := job.local_shape) is None:
        return torch.empty(0, dtype=job.dtype, device=device)
    if job.out is not None:
        target = local_shard(job.out)
    elif source.shape == shape and _is_in_place(job, plan, source, rank):
        return source
    else:
        target = allocate(shape, job.dtype, device)
    return target.zero_() if plan._term_count(plan.target) > 1 else target


def _is_in_place(job: TorchJob, plan: Plan, source: Any, rank: int) -> bool:
    return (
        rank in plan.source.mesh
        and (source.dtype, source.device.type) == (job.dtype, job.device_type)
        and source.is_contiguous()
        and job.source.stripes == job.target.stripes == 1
        and plan._term_count(plan.source) == plan._term_count(plan.target) == 1
        and plan.source._box(job.shape, rank) == plan.target._box(job.shape, rank)
    )


def _wrap_result(job: TorchJob, local: Any) -> Any:
    if job.out is not None:
        torch.autograd.graph.increment_version(job.out)
        return job.out
    if job.target.device_mesh is None:
        return local
    return from_local(local, job.target.device_mesh, job.target.placements, job.shape)
