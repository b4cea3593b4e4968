"""A simulated step as a `Run`: the records that a profiler would have written of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from steplens.api.run import Run
from steplens.cluster._simulation.simulator import Times
from steplens.cluster._workloads.graph import COLLECTIVE, SYNC, VIEW, Graph, Group, Kernel
from steplens.core.dtypes import element_bytes
from steplens.core.notes import Note, Notes
from steplens.devices.machine import DeviceInfo
from steplens.readers.builder.arguments import Arg, memory_device_args
from steplens.readers.builder.capture import (
    STREAM_WAIT_NAME,
    CaptureBuilder,
    EventType,
    RawCapture,
    TimedEvent,
    Track,
)
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties, ProcessGroupInfo
from steplens.readers.resolve.capture import resolve_capture
from steplens.readers.rules import Rules
from steplens.store.capture import MODELLED, Capture
from steplens.store.dataset import Dataset, Part, Stored
from steplens.store.schema import Kind

_HOST, _GPU, _THREAD = 1, 0, 1
_FIRST_STREAM = 7
_ALIGNMENT = 512
_PHASES = ("forward", "backward", "optimizer")
# The words by which `steplens kernels` tells a kernel's kind.
_FAMILIES = {"normalization": "layer_norm", "reduction": "reduce_kernel", "lookup": "embedding"}
_FAMILIES |= {"optimizer": "adam", "recurrent": "gemm"}


def run_of(captures: Sequence[Capture], path: str, notes: Iterable[Note]) -> Run:
    """Of captures that are held in memory, one for each rank."""
    origin = min(each.info.origin_ns for each in captures)
    parts = tuple(
        Part(
            each.info.rank or 0,
            0,
            f"rank{each.info.rank or 0}",
            Stored(each.info, lambda each=each: each.tables),  # type: ignore[misc]
            each.info.origin_ns - origin,
        )
        for each in captures
    )
    return Run(Dataset(path, origin, parts, tuple(notes)))


def emit(graph: Graph, times: Sequence[Times], device: DeviceInfo, notes: Sequence[Note]) -> Run:
    rules, captures = Rules.load(), []
    # A capture's own notes go with it into any export.
    mark = tuple(note for note in notes if note.kind == MODELLED)
    for rank in graph.ranks:
        capture = resolve_capture(_Rank(graph, times, device, rank).build(), rules, Notes())
        # Its remarks would be about a profiler's settings, and there was no profiler.
        captures.append(replace(capture, info=replace(capture.info, notes=mark)))
    return run_of(
        captures, f"a step modelled on {device.product}", (n for n in notes if n not in mark)
    )


class _Rank:
    def __init__(self, graph: Graph, times: Sequence[Times], device: DeviceInfo, rank: int) -> None:
        self._graph, self._times, self._device, self._rank = graph, times, device, rank
        self._own = [at for at, node in enumerate(graph.nodes) if node.rank == rank]
        self._on_cpu = device.type == "cpu"
        self._host: list[TimedEvent] = []
        self._streams: dict[int, list[TimedEvent]] = defaultdict(list)
        self._ids = count(1)
        self._events: dict[int, int] = {}
        self._sequences: dict[Group | None, int] = defaultdict(int)

    def build(self) -> RawCapture:
        nodes, times = self._graph.nodes, self._times
        end = max(max(times[at].returned, times[at].end) for at in self._own)
        self._host.append((0, end, EventType(Kind.ANNOTATION, "ProfilerStep#0")))
        for phase, stretch in groupby(self._own, lambda at: nodes[at].phase):
            ops = list(stretch)
            if phase in _PHASES:
                start, stop = times[ops[0]].called, times[ops[-1]].returned
                self._host.append((start, stop - start, EventType(Kind.ANNOTATION, phase)))
        for at in self._own:
            self._op(at)
        if not self._on_cpu and (idle := times[self._own[-1]].returned) < end:
            self._call("cudaDeviceSynchronize", idle, end - idle)
        self._memory()
        builder = CaptureBuilder("modelled" if self._graph.is_compiled else "pytorch")
        builder.add_events(Track(_HOST, _THREAD), self._host)
        builder.name_track(Track(_HOST, _THREAD), "main", "modelled host")
        for stream, own in self._streams.items():
            track = Track(_HOST if self._on_cpu else _GPU, _FIRST_STREAM + stream)
            builder.add_events(track, own)
            builder.name_track(
                track, f"stream {track.id}", None if self._on_cpu else "modelled device"
            )
        return builder.finish(self._metadata())

    def _metadata(self) -> CaptureMetadata:
        groups = sorted(filter(None, {self._graph.nodes[at].kernel.group for at in self._own}))
        device = self._device
        gpu = DeviceProperties(
            _GPU, device.product, device.memory_bytes, multiprocessors=device.cores
        )
        return CaptureMetadata(
            rank=self._rank,
            world_size=self._graph.devices,
            settings={"record_shapes": 1, "profile_memory": 1},
            process_groups=[
                ProcessGroupInfo(g.name, g.name, len(g.ranks), g.ranks) for g in groups
            ],
            accelerators=[] if self._on_cpu else [gpu],
        )

    def _call(self, name: str, start: int, length: int) -> int:
        correlation = next(self._ids)
        self._host.append(
            (start, length, EventType(Kind.RUNTIME, name, {Arg.CORRELATION: correlation}))
        )
        return correlation

    def _op(self, at: int) -> None:
        node, (called, returned, start, end) = self._graph.nodes[at], self._times[at]
        kernel = node.kernel
        self._host.append(
            (called, returned - called, EventType(Kind.OP, kernel.name, _inputs(kernel)))
        )
        if kernel.kind == VIEW or (self._on_cpu and kernel.kind != COLLECTIVE):
            return
        if kernel.kind == SYNC:
            self._call("cudaStreamSynchronize", called + 1, end - called - 1)
            return
        case = self._collective(kernel) if kernel.kind == COLLECTIVE else _kernel(kernel)
        args = dict(case.args or {})
        if not self._on_cpu:
            self._wait_for_other_streams(at, called + 2)
            launch = self._call("cudaLaunchKernel", called + 3, returned - called - 5)
            args |= {
                Arg.CORRELATION: launch,
                Arg.DEVICE: _GPU,
                Arg.STREAM: _FIRST_STREAM + node.stream,
            }
        self._streams[node.stream].append((start, end - start, case._replace(args=args)))

    def _wait_for_other_streams(self, at: int, when: int) -> None:
        nodes = self._graph.nodes
        own = nodes[at].stream
        others = {
            nodes[other].stream: other
            for other in nodes[at].after
            if nodes[other].rank == self._rank and nodes[other].kernel.kind not in (VIEW, SYNC)
        }
        for stream, other in others.items():
            if stream == own:
                continue
            if other not in self._events:
                recorded = self._times[other].returned - 2
                self._events[other] = self._call("cudaEventRecord", recorded, 0)
            args: dict[str, Any] = {
                Arg.CORRELATION: self._call("cudaStreamWaitEvent", when, 0),
                Arg.DEVICE: _GPU,
                Arg.AWAITED_STREAM: _FIRST_STREAM + stream,
                Arg.EVENT_RECORD: self._events[other],
            }
            self._streams[own].append((when, 0, EventType(Kind.SYNC, STREAM_WAIT_NAME, args)))

    def _collective(self, kernel: Kernel) -> EventType:
        operation, group = kernel.operation, kernel.group
        args: dict[str, Any] = {Arg.COLLECTIVE: operation}
        if group and kernel.bytes is not None:
            dtype = next((each for each in kernel.dtypes if element_bytes(each)), "byte")
            whole = kernel.bytes // (element_bytes(dtype) or 1)
            shard = whole // len(group.ranks)
            args |= {
                Arg.COLLECTIVE_DTYPE: dtype,
                Arg.INPUT_ELEMENTS: shard if operation == "all_gather" else whole,
                Arg.OUTPUT_ELEMENTS: shard if operation == "reduce_scatter" else whole,
                Arg.GROUP_SIZE: len(group.ranks),
                Arg.GROUP_NAME: group.name,
            }
            if operation in ("send", "recv"):
                peer = next((rank for rank in group.ranks if rank != self._rank), self._rank)
                args[Arg.DESTINATION_RANK if operation == "send" else Arg.SOURCE_RANK] = peer
            else:
                self._sequences[group] += 1
                args[Arg.COLLECTIVE_NUMBER] = self._sequences[group]
        kind = Kind.HOST_COLLECTIVE if self._on_cpu else Kind.COLLECTIVE
        return EventType(kind, f"modelled {operation}", args)

    def _memory(self) -> None:
        times, changes, address = self._times, [], _ALIGNMENT
        lives = [(b.bytes, b.made, b.freed) for b in self._graph.blocks if b.rank == self._rank]
        lives += [(self._graph.nodes[at].kernel.scratch_bytes, at, at) for at in self._own]
        for size, made, freed in lives:
            if size:
                changes.append((-1 if made is None else times[made].called + 1, address, size))
                if freed is not None:
                    changes.append((times[freed].returned - 1, address, -size))
                address += -(-size // _ALIGNMENT) * _ALIGNMENT
        total, where = 0, memory_device_args(_GPU, is_host=self._on_cpu)
        for time, address, size in sorted(changes):
            total += size
            if time >= 0:
                args = {Arg.ADDRESS: address, Arg.BYTES: size, Arg.ALLOCATED: total, **where}
                self._host.append((time, 0, EventType.allocation(args)))


def _inputs(kernel: Kernel) -> dict[str, Any]:
    if not kernel.shapes:
        return {}
    return {Arg.SHAPES: kernel.shapes, Arg.DTYPES: kernel.dtypes, Arg.SCALARS: kernel.scalars}


def _kernel(kernel: Kernel) -> EventType:
    family = _FAMILIES.get(kernel.kind, kernel.kind)
    stated: dict[str, Any] = {
        Arg.FLOPS: kernel.flops or 0,
        Arg.BYTES_MOVED: kernel.bytes,
        Arg.DTYPES: kernel.dtypes[:1],
    }
    name = f"modelled {family} {kernel.precision}: {kernel.name}"
    return EventType(Kind.KERNEL, name, None if kernel.bytes is None else stated)
