"""Turns a simulated step into a `Run`, through the builder that the trace readers use."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from steplens.api.run import Run
from steplens.cluster._graphs.graph import OpGraph, OpSpan
from steplens.core.dtypes import element_bytes
from steplens.core.notes import Note, Notes
from steplens.costs.ops import COLLECTIVE, SYNC, VIEW, Kernel, RankGroup
from steplens.devices.machine import DeviceInfo
from steplens.readers.builder.arguments import Arg, memory_device_args
from steplens.readers.builder.capture import (
    STREAM_WAIT_NAME,
    CaptureBuilder,
    EventType,
    RawCapture,
    TimedEvent,
    TrackId,
)
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties, ProcessGroupInfo
from steplens.readers.resolve.capture import resolve_capture
from steplens.readers.rules import TraceRules
from steplens.store.capture import MODELLED, Capture
from steplens.store.dataset import Dataset, Part, StoredCapture
from steplens.store.schema import Kind

_HOST = 1
_GPU = 0
_THREAD = 1
_FIRST_STREAM = 7
_ALIGNMENT = 512
_PHASES = ("forward", "backward", "optimizer")
# The words by which `steplens kernels` tells a kernel's kind.
_FAMILIES = {"normalization": "layer_norm", "reduction": "reduce_kernel", "lookup": "embedding"}
_FAMILIES |= {"optimizer": "adam", "recurrent": "gemm"}


def run_of(captures: Sequence[Capture], path: str, notes: Iterable[Note]) -> Run:
    """Makes a run of captures that are held in memory, one for each rank."""
    origin = min(capture.info.origin_ns for capture in captures)
    parts = tuple(
        Part(
            capture.info.rank or 0,
            0,
            f"rank{capture.info.rank or 0}",
            StoredCapture(capture.info, lambda capture=capture: capture.tables),  # type: ignore[misc]
            capture.info.origin_ns - origin,
        )
        for capture in captures
    )
    return Run(Dataset(path, origin, parts, tuple(notes)))


def emit(graph: OpGraph, times: Sequence[OpSpan], device: DeviceInfo, notes: Sequence[Note]) -> Run:
    """Makes a run of the events that a profiler would have recorded of `graph` at these `times`."""
    rules = TraceRules.load()
    captures = []
    # A capture's own notes go with it into any export.
    modelled_notes = tuple(note for note in notes if note.kind == MODELLED)
    for rank in graph.ranks:
        capture = resolve_capture(_RankEmitter(graph, times, device, rank).build(), rules, Notes())
        # The other notes would be about a profiler's settings, and there was no profiler.
        captures.append(replace(capture, info=replace(capture.info, notes=modelled_notes)))
    others = [note for note in notes if note.kind != MODELLED]
    return run_of(captures, f"a step modelled on {device.product}", others)


class _RankEmitter:
    def __init__(
        self, graph: OpGraph, times: Sequence[OpSpan], device: DeviceInfo, rank: int
    ) -> None:
        self._graph = graph
        self._times = times
        self._device = device
        self._rank = rank
        self._node_ids = [index for index, node in enumerate(graph.nodes) if node.rank == rank]
        self._on_cpu = device.type == "cpu"
        self._host: list[TimedEvent] = []
        self._streams: dict[int, list[TimedEvent]] = defaultdict(list)
        self._ids = count(1)
        self._event_records: dict[int, int] = {}
        self._sequences: dict[RankGroup | None, int] = defaultdict(int)

    def build(self) -> RawCapture:
        nodes = self._graph.nodes
        times = self._times
        end = max(max(times[index].returned, times[index].end) for index in self._node_ids)
        self._host.append((0, end, EventType(Kind.ANNOTATION, "ProfilerStep#0")))
        for phase, group_of_ops in groupby(self._node_ids, lambda index: nodes[index].phase):
            ops = list(group_of_ops)
            if phase in _PHASES:
                start = times[ops[0]].called
                stop = times[ops[-1]].returned
                self._host.append((start, stop - start, EventType(Kind.ANNOTATION, phase)))
        for index in self._node_ids:
            self._add_op(index)
        if not self._on_cpu and (idle := times[self._node_ids[-1]].returned) < end:
            self._add_call("cudaDeviceSynchronize", idle, end - idle)
        self._add_allocations()
        builder = CaptureBuilder("modelled" if self._graph.is_compiled else "pytorch")
        builder.add_events(TrackId(_HOST, _THREAD), self._host)
        builder.name_track(TrackId(_HOST, _THREAD), "main", "modelled host")
        for stream, events in self._streams.items():
            track = TrackId(_HOST if self._on_cpu else _GPU, _FIRST_STREAM + stream)
            builder.add_events(track, events)
            builder.name_track(
                track, f"stream {track.id}", None if self._on_cpu else "modelled device"
            )
        return builder.finish(self._metadata())

    def _metadata(self) -> CaptureMetadata:
        nodes = self._graph.nodes
        groups = sorted(filter(None, {nodes[index].kernel.group for index in self._node_ids}))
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

    def _add_call(self, name: str, start: int, length: int) -> int:
        correlation = next(self._ids)
        call = EventType(Kind.RUNTIME, name, {Arg.CORRELATION: correlation})
        self._host.append((start, length, call))
        return correlation

    def _add_op(self, index: int) -> None:
        node = self._graph.nodes[index]
        (called, returned, start, end) = self._times[index]
        kernel = node.kernel
        op = EventType(Kind.OP, kernel.name, _input_args(kernel))
        self._host.append((called, returned - called, op))
        if kernel.kind == VIEW or (self._on_cpu and kernel.kind != COLLECTIVE):
            return
        if kernel.kind == SYNC:
            self._add_call("cudaStreamSynchronize", called + 1, end - called - 1)
            return
        event_type = (
            self._collective_type(kernel) if kernel.kind == COLLECTIVE else _kernel_type(kernel)
        )
        args = dict(event_type.args or {})
        if not self._on_cpu:
            self._wait_for_other_streams(index, called + 2)
            launch = self._add_call("cudaLaunchKernel", called + 3, returned - called - 5)
            stream = _FIRST_STREAM + node.stream
            args |= {Arg.CORRELATION: launch, Arg.DEVICE: _GPU, Arg.STREAM: stream}
        self._streams[node.stream].append((start, end - start, event_type._replace(args=args)))

    def _wait_for_other_streams(self, index: int, when: int) -> None:
        nodes = self._graph.nodes
        own_stream = nodes[index].stream
        others = {
            nodes[other].stream: other
            for other in nodes[index].after
            if nodes[other].rank == self._rank and nodes[other].kernel.kind not in (VIEW, SYNC)
        }
        for stream, other in others.items():
            if stream == own_stream:
                continue
            if other not in self._event_records:
                recorded = self._times[other].returned - 2
                self._event_records[other] = self._add_call("cudaEventRecord", recorded, 0)
            args: dict[str, Any] = {
                Arg.CORRELATION: self._add_call("cudaStreamWaitEvent", when, 0),
                Arg.DEVICE: _GPU,
                Arg.AWAITED_STREAM: _FIRST_STREAM + stream,
                Arg.EVENT_RECORD: self._event_records[other],
            }
            wait = EventType(Kind.SYNC, STREAM_WAIT_NAME, args)
            self._streams[own_stream].append((when, 0, wait))

    def _collective_type(self, kernel: Kernel) -> EventType:
        operation = kernel.operation
        group = kernel.group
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

    def _add_allocations(self) -> None:
        times = self._times
        changes = []
        address = _ALIGNMENT
        lifetimes = [
            (b.bytes, b.made_by, b.freed_after) for b in self._graph.blocks if b.rank == self._rank
        ]
        lifetimes += [
            (self._graph.nodes[index].kernel.scratch_bytes, index, index)
            for index in self._node_ids
        ]
        for size, made, freed in lifetimes:
            if size:
                changes.append((-1 if made is None else times[made].called + 1, address, size))
                if freed is not None:
                    changes.append((times[freed].returned - 1, address, -size))
                address += -(-size // _ALIGNMENT) * _ALIGNMENT
        total = 0
        device_args = memory_device_args(_GPU, is_host=self._on_cpu)
        for time, address, size in sorted(changes):
            total += size
            if time >= 0:
                args = {Arg.ADDRESS: address, Arg.BYTES: size, Arg.ALLOCATED: total, **device_args}
                self._host.append((time, 0, EventType.allocation(args)))


def _input_args(kernel: Kernel) -> dict[str, Any]:
    if not kernel.shapes:
        return {}
    return {Arg.SHAPES: kernel.shapes, Arg.DTYPES: kernel.dtypes, Arg.SCALARS: kernel.scalars}


def _kernel_type(kernel: Kernel) -> EventType:
    family = _FAMILIES.get(kernel.kind, kernel.kind)
    stated: dict[str, Any] = {
        Arg.FLOPS: kernel.flops or 0,
        Arg.BYTES_MOVED: kernel.bytes,
        Arg.DTYPES: kernel.dtypes[:1],
    }
    name = f"modelled {family} {kernel.precision}: {kernel.name}"
    return EventType(Kind.KERNEL, name, None if kernel.bytes is None else stated)
