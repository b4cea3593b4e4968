"""The ops and tensors of one step of a recorded run."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steplens.analysis.allocations import device_allocations, next_at_address
from steplens.analysis.memory import BEFORE_CAPTURE
from steplens.analysis.roofline.calls import modelled_ops
from steplens.analysis.selection import counted_steps
from steplens.api.run import Run
from steplens.cluster._graphs.graph import LiveTensor, MemoryBlock, OpGraph, OpSpan
from steplens.core.arrays import MISSING, Ints, take_or
from steplens.core.dtypes import precision_of
from steplens.core.errors import SteplensError
from steplens.core.trees import outermost_ancestor, subtree_sums
from steplens.core.versions import Self
from steplens.costs.collectives import buffer_bytes
from steplens.costs.formulas import MissingInputError, OpInputs, event_work
from steplens.costs.ops import COLLECTIVE, OTHER, VIEW, Kernel, RankGroup
from steplens.store.capture import Tables
from steplens.store.schema import HOST, Kind, Phase, among
from steplens.taxonomy.operators import is_autograd_wrapper, torch_op_kind

# These have bytes, but no calibrated kernel stands for them, so their recorded time says more.
_UNTIMED_KINDS = ("layout", "random", "indexing", "embedding", "pooling", "loss", "sort")
_KINDS: dict[str | None, str] = {"expert_matmul": "matmul"}
_ROLES = {Phase.FORWARD: "activation", Phase.BACKWARD: "gradient", Phase.INPUT: "input"}


def _hashable(value: object) -> Any:
    """Turn decoded JSON into nested tuples, since a `Kernel` is a key of caches."""
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return str(value) if isinstance(value, dict) else value


@dataclass(frozen=True)
class RecordedStep:
    """One step of one device, in the tables of its capture."""

    tables: Tables
    device: str
    number: int
    start_ns: int
    end_ns: int

    @classmethod
    def of(cls, run: Run, is_last: bool = False) -> Self:
        """Take the first rank's step of median length, or else its last step."""
        tables = run._dataset.parts[0].load()
        steps = tables.steps
        if not len(steps) or not tables.devices.measured.any():
            raise SteplensError(
                f"{run._dataset.path} shows no ops or kernels; pass a profiler's trace"
            )
        rows = np.flatnonzero(steps.device.codes == steps.device.codes[0])
        rows = rows[counted_steps([steps.take(rows)])[0]]
        by_length = rows[np.argsort(steps.end_ns[rows] - steps.start_ns[rows], kind="stable")]
        row = rows[-1] if is_last else by_length[(len(rows) - 1) // 2]
        span = int(steps.host_start_ns[row]), int(steps.end_ns[row])
        return cls(tables, steps.device[row] or HOST, int(steps.step[row]), *span)

    def graph(self) -> tuple[OpGraph, list[OpSpan]]:
        """Build the graph. A trace shows no data flow, so an op follows the last on its stream."""
        events = self.tables.events
        graph = OpGraph()
        work, owner = self._work()
        calls = {event: row for row, event in enumerate(self.tables.collectives.event.tolist())}
        owner = np.where(np.isin(work, self.tables.collectives.event), work, owner)
        issued = np.where(events.origin_of(work) >= 0, events.origin_of(work), work)
        issued = work if self.device == HOST else issued
        pieces: dict[int, list[int]] = {}
        for i in np.argsort(events.start_ns[issued], kind="stable").tolist():
            pieces.setdefault(int(owner[i]), []).append(int(work[i]))
        streams: dict[int, int] = {}
        last: dict[int, list[int]] = {}
        spans = []
        for op, rows in pieces.items():
            start, end = (edge - self.start_ns for edge in events.spans(np.array(rows)))
            kernel = self._collective(calls[op]) if op in calls else self._kernel(op)
            stream = streams.setdefault(int(events.track[rows[0]]), len(streams))
            phase = Phase(events.phase[rows[0]]).name.lower()
            kernel = kernel._replace(recorded_ns=int((end - start).sum()))
            last[stream] = [graph.add(kernel, phase, stream=stream, after=last.get(stream, ()))]
            called = int(events.start_ns[op]) - self.start_ns
            returned = called + int(events.duration_ns[op])
            spans.append(OpSpan(called, returned, start.min(), end.max()))
        groups = (node.kernel.group for node in graph.nodes)
        graph.devices = 1 + max((group.ranks[-1] for group in groups if group), default=0)
        self._add_blocks(graph, np.maximum.accumulate([span.called for span in spans] or [0]))
        return graph, spans

    def _work(self) -> tuple[Ints, Ints]:
        """Return the rows of the step's work, and for each the op that stands for it."""
        events = self.tables.events
        modelled = modelled_ops(self.tables, but=_UNTIMED_KINDS)
        if self.device != HOST:
            work = events.work_on(self.tables.tracks, self.device)
            work = work[events.step[work] == self.number]
            owner = outermost_ancestor(events.parent, modelled, work)
            launcher = events.op_of(work)
            is_op = take_or(events.kind, launcher, Kind.STEP) == Kind.OP
            return work, np.select([owner >= 0, is_op], [owner, launcher], work)
        # On a CPU the ops are the work: those with a formula, and whole ops that contain none.
        is_op = among(events.kind, Kind.OP) & ~events.name.where(is_autograd_wrapper)
        is_unit = modelled | (is_op & (subtree_sums(events.parent, modelled.astype(np.int64)) == 0))
        rows = np.flatnonzero(is_unit & (events.step == self.number))
        rows = rows[outermost_ancestor(events.parent, is_unit, rows) == rows]
        calls = self.tables.collectives.event
        work = np.union1d(rows, calls[events.step[calls] == self.number])
        return work, work

    def _kernel(self, op: int) -> Kernel:
        name = self.tables.events.name[op] or ""
        row = self.tables.events.args[op]
        columns = self.tables.args.shapes, self.tables.args.dtypes, self.tables.args.scalars
        lists = [json.loads((row >= 0 and column[row]) or "[]") for column in columns]
        kernel = Kernel(name, OTHER, *map(_hashable, lists))
        if not (work := event_work(self.tables, op)) or work.kind in _UNTIMED_KINDS:
            kind = VIEW if self.device == HOST and torch_op_kind(name) == VIEW else OTHER
            inputs = OpInputs(name, *lists)
            with suppress(MissingInputError):
                kernel = kernel._replace(bytes=inputs.nbytes(*inputs.tensor_positions()) or None)
            return kernel._replace(kind=kind)
        return kernel._replace(
            kind=_KINDS.get(work.kind, work.kind) or ("matmul" if work.flops else "elementwise"),
            precision=precision_of(work.dtype),
            flops=work.flops,
            bytes=work.bytes,
            sizes=(*work.product, 0, 0) if work.product else work.scores or (),
        )

    def _collective(self, row: int) -> Kernel:
        calls = self.tables.collectives
        ranks = _hashable(json.loads(calls.group_ranks[row] or "[]"))
        sizes = (int(column[row]) for column in (calls.in_bytes, calls.out_bytes, calls.group_size))
        return Kernel(
            self.tables.events.name[calls.event[row]] or "",
            COLLECTIVE,
            bytes=buffer_bytes(calls.operation[row], *sizes),
            operation=calls.operation[row],
            group=RankGroup(calls.group_name[row] or "", ranks) if ranks else None,
        )

    def _add_blocks(self, graph: OpGraph, calls: Ints) -> None:
        def op_at(time: int | None) -> int | None:
            return None if time is None else max(int(np.searchsorted(calls, time, "right")) - 1, 0)

        for tensor in self._tensors():
            lifetime = op_at(tensor.allocated_ns), op_at(tensor.freed_ns)
            graph.add_block(MemoryBlock(None, None, tensor.bytes, tensor.role, 0, *lifetime))

    def _tensors(self, at_row: int | None = None) -> list[LiveTensor]:
        """List the tensors that are alive during the step, or at one row of the allocations."""
        events = self.tables.events
        allocs = device_allocations(self.tables, self.device)
        ends = next_at_address(allocs)
        time = np.append(allocs.time_ns, np.iinfo(np.int64).max // 2)
        alive = (time[:-1] <= self.end_ns) & (time[ends] >= self.start_ns)
        if at_row is not None:
            alive = (np.arange(len(allocs)) <= at_row) & (ends > at_row)
        rows = np.flatnonzero(alive & (allocs.bytes > 0))
        is_op = among(events.kind, Kind.OP) & ~events.name.where(is_autograd_wrapper)
        ops = events.name.take(outermost_ancestor(events.parent, is_op, allocs.event[rows]))
        tensors = []
        for row, op in zip(rows.tolist(), ops.tolist(), strict=True):
            start = int(time[row]) - self.start_ns
            end = int(time[ends[row]]) - self.start_ns if time[ends[row]] <= self.end_ns else None
            phase = Phase(events.phase[allocs.event[row]])
            role = _ROLES.get(phase, "temporary")
            if start < 0 and phase != Phase.BACKWARD:
                role = "optimizer_state" if phase == Phase.OPTIMIZER else "before_step"
            tensor = LiveTensor(op, role, None, None, int(allocs.bytes[row]), start, end)
            tensors.append(replace(tensor, op=None, allocated_ns=None) if start < 0 else tensor)
        return tensors

    def live_at_peak(self, is_complete: bool) -> tuple[LiveTensor, ...] | None:
        """List the tensors at the step's peak, or return None if the trace has no addresses.

        Unless the trace `is_complete`, the allocator's total adds tensors that are older than it.
        """
        allocs = device_allocations(self.tables, self.device)
        within = np.flatnonzero((allocs.time_ns >= self.start_ns) & (allocs.time_ns <= self.end_ns))
        if not len(allocs) or (allocs.address == MISSING).any():
            return None
        changes = np.append(np.maximum(allocs.bytes, 0), 0)
        np.subtract.at(changes, next_at_address(allocs), changes[:-1].copy())
        within = within if len(within) else np.array([len(allocs) - 1])
        has_totals = not is_complete and (allocs.allocated_bytes != MISSING).all()
        level = allocs.allocated_bytes if has_totals else np.cumsum(changes)
        peak = int(within[level[within].argmax()])
        live = self._tensors(peak)
        if (earlier := int(level[peak]) - sum(tensor.bytes for tensor in live)) > 0:
            live.append(LiveTensor(None, BEFORE_CAPTURE, None, None, earlier, None, None))
        return tuple(sorted(live, key=lambda tensor: -tensor.bytes))
