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
from steplens.readers.chrome import vocabulary
from steplens.readers.chrome.reader import capture_of
from steplens.readers.rules import Rules
from steplens.readers.translation import Case, Records
from steplens.store.capture import MODELLED, Capture
from steplens.store.dataset import Dataset, Part, Stored

_HOST, _GPU, _THREAD = 1, 0, 1
_FIRST_STREAM = 7
_ALIGNMENT = 512
_PHASES = ("forward", "backward", "optimizer")
# The words by which `steplens kernels` tells a kernel's kind.
_FAMILIES = {"normalization": "layer_norm", "reduction": "reduce_kernel", "lookup": "embedding"}
_FAMILIES |= {"optimizer": "adam", "recurrent": "gemm"}

_Record = tuple[int, int, Case]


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
        capture = capture_of(
            _Rank(graph, times, device, rank).records().finish(), None, rules, Notes()
        )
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
        self._host: list[_Record] = []
        self._streams: dict[int, list[_Record]] = defaultdict(list)
        self._ids = count(1)
        self._events: dict[int, int] = {}
        self._sequences: dict[Group | None, int] = defaultdict(int)

    def records(self) -> Records:
        nodes, times = self._graph.nodes, self._times
        end = max(max(times[at].returned, times[at].end) for at in self._own)
        self._host.append((0, end, Case("user_annotation", "ProfilerStep#0")))
        for phase, stretch in groupby(self._own, lambda at: nodes[at].phase):
            ops = list(stretch)
            if phase in _PHASES:
                start, stop = times[ops[0]].called, times[ops[-1]].returned
                self._host.append((start, stop - start, Case("user_annotation", phase)))
        for at in self._own:
            self._op(at)
        if not self._on_cpu and (idle := times[self._own[-1]].returned) < end:
            self._call("cudaDeviceSynchronize", idle, end - idle)
        self._memory()
        records = Records("modelled" if self._graph.is_compiled else "pytorch")
        records.header = self._header()
        records.entries = len(self._host) + sum(map(len, self._streams.values()))
        records.add_each((_HOST, _THREAD), self._host)
        records.name((_HOST, _THREAD), "main", "modelled host")
        for stream, own in self._streams.items():
            place = _HOST if self._on_cpu else _GPU, _FIRST_STREAM + stream
            records.add_each(place, own)
            records.name(place, f"stream {place[1]}", None if self._on_cpu else "modelled device")
        return records

    def _header(self) -> dict[str, Any]:
        groups = {self._graph.nodes[at].kernel.group for at in self._own}
        config = [
            {"pg_name": g.name, "pg_desc": g.name, "pg_size": len(g.ranks), "ranks": list(g.ranks)}
            for g in sorted(group for group in groups if group)
        ]
        job = {"rank": self._rank, "world_size": self._graph.devices, "pg_config": config}
        header = {"distributedInfo": job, "record_shapes": 1, "profile_memory": 1}
        device = self._device
        known = {"name": device.product, "totalGlobalMem": device.memory_bytes}
        properties = {"id": _GPU, "numSms": device.cores, **known}
        return header if self._on_cpu else header | {"deviceProperties": [properties]}

    def _call(self, name: str, start: int, length: int) -> int:
        correlation = next(self._ids)
        self._host.append((start, length, Case("cuda_runtime", name, {"correlation": correlation})))
        return correlation

    def _op(self, at: int) -> None:
        node, (called, returned, start, end) = self._graph.nodes[at], self._times[at]
        kernel = node.kernel
        self._host.append((called, returned - called, Case("cpu_op", kernel.name, _inputs(kernel))))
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
            args |= {"correlation": launch, "device": _GPU, "stream": _FIRST_STREAM + node.stream}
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
            args = {
                "correlation": self._call("cudaStreamWaitEvent", when, 0),
                "device": _GPU,
                "wait_on_stream": _FIRST_STREAM + stream,
                "wait_on_cuda_event_record_corr_id": self._events[other],
            }
            self._streams[own].append((when, 0, Case("cuda_sync", "Stream Wait Event", args)))

    def _collective(self, kernel: Kernel) -> Case:
        operation, group = kernel.operation, kernel.group
        args: dict[str, Any] = {"Collective name": operation}
        if group and kernel.bytes is not None:
            dtype = next((each for each in kernel.dtypes if element_bytes(each)), "byte")
            whole = kernel.bytes // (element_bytes(dtype) or 1)
            shard = whole // len(group.ranks)
            args |= {
                "dtype": dtype,
                "In msg nelems": shard if operation == "all_gather" else whole,
                "Out msg nelems": shard if operation == "reduce_scatter" else whole,
                "Group size": len(group.ranks),
                "Process Group Name": group.name,
            }
            if operation in ("send", "recv"):
                peer = next((rank for rank in group.ranks if rank != self._rank), self._rank)
                args["Dst Rank" if operation == "send" else "Src Rank"] = peer
            else:
                self._sequences[group] += 1
                args["Seq"] = self._sequences[group]
        category = vocabulary.HOST_COLLECTIVE if self._on_cpu else vocabulary.COLLECTIVE
        return Case(category, f"modelled {operation}", args)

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
        total, where = 0, {"Device Type": int(not self._on_cpu), "Device Id": _GPU}
        for time, address, size in sorted(changes):
            total += size
            if time >= 0:
                args = {"Addr": address, "Bytes": size, "Total Allocated": total, **where}
                self._host.append((time, 0, Case("cpu_instant_event", "[memory]", args, "i")))


def _inputs(kernel: Kernel) -> dict[str, Any]:
    if not kernel.shapes:
        return {}
    shapes = {"Input Dims": kernel.shapes, "Input type": kernel.dtypes}
    return shapes | {"Concrete Inputs": kernel.scalars}


def _kernel(kernel: Kernel) -> Case:
    family = _FAMILIES.get(kernel.kind, kernel.kind)
    stated = {"flops": kernel.flops or 0, "bytes": kernel.bytes, "Input type": kernel.dtypes[:1]}
    name = f"modelled {family} {kernel.precision}: {kernel.name}"
    return Case("kernel", name, None if kernel.bytes is None else stated)
