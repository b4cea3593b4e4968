"""The ops and tensors of one step of a run."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from steplens.analysis.allocations import allocations_on, ended_at
from steplens.analysis.memory import EARLIER
from steplens.analysis.roofline import modelled_ops
from steplens.analysis.selection import counted
from steplens.api.run import Run
from steplens.cluster._simulation.lifetimes import LiveTensor
from steplens.cluster._simulation.simulator import Times
from steplens.cluster._workloads.graph import COLLECTIVE, OTHER, VIEW, Block, Graph, Group, Kernel
from steplens.cluster._workloads.kinds import kind_of
from steplens.core.arrays import MISSING, Ints, follow
from steplens.core.dtypes import precision_of
from steplens.core.errors import SteplensError
from steplens.core.trees import outermost, subtree_sums
from steplens.costs.call import Call, UnknownError
from steplens.costs.collectives import full_buffer
from steplens.costs.ops import cost_at
from steplens.store.capture import Tables
from steplens.store.schema import HOST, Kind, Phase, among

_ROLES = {Phase.FORWARD: "activation", Phase.BACKWARD: "gradient", Phase.INPUT: "input"}


def _frozen(text: str | None) -> tuple[Any, ...]:
    def frozen(value: object) -> Any:
        if isinstance(value, list):
            return tuple(map(frozen, value))
        return str(value) if isinstance(value, dict) else value

    found: tuple[Any, ...] = frozen(json.loads(text or "[]"))
    return found


def _input_bytes(shapes: Any, dtypes: Any, scalars: Any) -> int | None:
    call = Call("", json.loads(json.dumps(shapes)), dtypes, scalars)
    with suppress(UnknownError):
        return call.size(*call.tensors()) or None
    return None


@dataclass(frozen=True)
class RecordedStep:
    tables: Tables
    device: str
    number: int
    start_ns: int
    end_ns: int

    @classmethod
    def of(cls, run: Run, is_last: bool = False) -> Self:
        """The first rank's step of median length."""
        tables = run._dataset.parts[0].load()
        steps = tables.steps
        if not len(steps) or not tables.devices.measured.any():
            raise SteplensError(
                f"{run._dataset.path} shows no ops or kernels; pass a profiler's trace"
            )
        own = np.flatnonzero(steps.device.codes == steps.device.codes[0])
        own = own[counted([steps.take(own)])[0]]
        by_length = own[np.argsort(steps.end_ns[own] - steps.start_ns[own], stable=True)]
        row = own[-1] if is_last else by_length[(len(own) - 1) // 2]
        start, end = int(steps.host_start_ns[row]), int(steps.end_ns[row])
        return cls(tables, steps.device[row] or HOST, int(steps.step[row]), start, end)

    def graph(self) -> tuple[Graph, list[Times]]:
        """An op follows the last one on its stream: a trace does not say what data it needs."""
        tables, events, graph = self.tables, self.tables.events, Graph()
        work, owner = self._work()
        calls = {event: row for row, event in enumerate(tables.collectives.event.tolist())}
        owner = np.where(np.isin(work, tables.collectives.event), work, owner)
        issued = np.where(events.origin_of(work) >= 0, events.origin_of(work), work)
        issued = work if self.device == HOST else issued
        pieces: dict[int, list[int]] = {}
        for at in np.argsort(events.start_ns[issued], stable=True).tolist():
            pieces.setdefault(int(owner[at]), []).append(int(work[at]))
        streams: dict[int, int] = {}
        last: dict[int, list[int]] = {}
        times = []
        for op, rows in pieces.items():
            start, end = (each - self.start_ns for each in events.spans(np.array(rows)))
            kernel = self._collective(calls[op]) if op in calls else self._kernel(op)
            stream = streams.setdefault(int(events.track[rows[0]]), len(streams))
            phase = Phase(events.phase[rows[0]]).name.lower()
            kernel = kernel._replace(recorded_ns=int((end - start).sum()))
            last[stream] = [graph.add(kernel, phase, stream=stream, after=last.get(stream, ()))]
            called = int(events.start_ns[op]) - self.start_ns
            times.append(
                Times(called, called + int(events.duration_ns[op]), start.min(), end.max())
            )
        graph.devices = 1 + max(
            (n.kernel.group.ranks[-1] for n in graph.nodes if n.kernel.group), default=0
        )
        self._add_blocks(graph, np.maximum.accumulate([each.called for each in times] or [0]))
        return graph, times

    def _work(self) -> tuple[Ints, Ints]:
        """The step's work, and for each piece the op that stands for it."""
        tables, events = self.tables, self.tables.events
        modelled = modelled_ops(tables)
        if self.device != HOST:
            work = events.work_on(tables.tracks, self.device)
            work = work[events.step[work] == self.number]
            owner, launcher = outermost(events.parent, modelled, work), events.op_of(work)
            launcher = np.where(follow(events.kind, launcher, Kind.STEP) == Kind.OP, launcher, work)
            return work, np.where(owner >= 0, owner, launcher)
        # On a CPU the ops are the work: those with a formula, and whole ops that contain none.
        is_op = among(events.kind, Kind.OP) & ~events.name.where(_is_wrapper)
        is_unit = modelled | (is_op & (subtree_sums(events.parent, modelled.astype(np.int64)) == 0))
        rows = np.flatnonzero(is_unit & (events.step == self.number))
        rows = rows[outermost(events.parent, is_unit, rows) == rows]
        calls = tables.collectives.event
        work = np.union1d(rows, calls[events.step[calls] == self.number])
        return work, work

    def _kernel(self, op: int) -> Kernel:
        events, args = self.tables.events, self.tables.args
        name, at = events.name[op] or "", events.args[op]
        shapes, dtypes, scalars = inputs = [
            _frozen(c[at]) if at >= 0 else () for c in (args.shapes, args.dtypes, args.scalars)
        ]
        if not (cost := cost_at(self.tables, op)):
            is_view = self.device == HOST and kind_of(name) == VIEW
            return Kernel(
                name,
                VIEW if is_view else OTHER,
                shapes,
                dtypes,
                scalars,
                bytes=_input_bytes(*inputs),
            )
        sizes = (*cost.product, 0, 0) if cost.product else cost.scores or ()
        kind = cost.kind or ("matmul" if cost.flops else "elementwise")
        return Kernel(
            name,
            kind,
            shapes,
            dtypes,
            scalars,
            precision_of(cost.dtype),
            cost.flops,
            cost.bytes,
            sizes,
        )

    def _collective(self, row: int) -> Kernel:
        calls = self.tables.collectives
        ranks = _frozen(calls.group_ranks[row])
        sizes = (int(each[row]) for each in (calls.in_bytes, calls.out_bytes, calls.group_size))
        return Kernel(
            self.tables.events.name[calls.event[row]] or "",
            COLLECTIVE,
            bytes=full_buffer(calls.operation[row], *sizes),
            operation=calls.operation[row],
            group=Group(calls.group_name[row] or "", ranks) if ranks else None,
        )

    def _add_blocks(self, graph: Graph, calls: Ints) -> None:
        def op_at(time: int | None) -> int | None:
            return None if time is None else max(int(np.searchsorted(calls, time, "right")) - 1, 0)

        for each in self._tensors():
            made, freed = op_at(each.allocated_ns), op_at(each.freed_ns)
            graph.block(Block(None, None, each.bytes, each.role, 0, made, freed))

    def _tensors(self, at_row: int | None = None) -> list[LiveTensor]:
        """Those alive at some time in the step, or at one of the device's allocations."""
        events, own = self.tables.events, allocations_on(self.tables, self.device)
        ends, time = ended_at(own), np.append(own.time_ns, np.iinfo(np.int64).max // 2)
        alive = (time[:-1] <= self.end_ns) & (time[ends] >= self.start_ns)
        if at_row is not None:
            alive = (np.arange(len(own)) <= at_row) & (ends > at_row)
        rows = np.flatnonzero(alive & (own.bytes > 0))
        is_op = among(events.kind, Kind.OP) & ~events.name.where(_is_wrapper)
        ops = events.name.take(outermost(events.parent, is_op, own.event[rows])).tolist()
        found = []
        for row, op in zip(rows.tolist(), ops, strict=True):
            made, freed = int(time[row]), int(time[ends[row]])
            is_earlier, phase = made < self.start_ns, Phase(events.phase[own.event[row]])
            role = _ROLES.get(phase, "temporary")
            if is_earlier and phase != Phase.BACKWARD:
                role = "optimizer_state" if phase == Phase.OPTIMIZER else "before_step"
            found.append(
                LiveTensor(
                    *(None if is_earlier else op, role, None, None, int(own.bytes[row])),
                    None if is_earlier else made - self.start_ns,
                    None if freed > self.end_ns else freed - self.start_ns,
                )
            )
        return found

    def live_at_peak(self, sees_all: bool) -> tuple[LiveTensor, ...] | None:
        """Unless it `sees_all`, the allocator's total also has tensors older than the trace."""
        own = allocations_on(self.tables, self.device)
        within = np.flatnonzero((own.time_ns >= self.start_ns) & (own.time_ns <= self.end_ns))
        if not len(own) or (own.address == MISSING).any():
            return None
        changes = np.append(np.maximum(own.bytes, 0), 0)
        np.subtract.at(changes, ended_at(own), changes[:-1].copy())
        within = within if len(within) else np.array([len(own) - 1])
        has_totals = not sees_all and (own.allocated_bytes != MISSING).all()
        level = own.allocated_bytes if has_totals else np.cumsum(changes)
        peak = int(within[level[within].argmax()])
        live = self._tensors(peak)
        if (earlier := int(level[peak]) - sum(each.bytes for each in live)) > 0:
            live.append(LiveTensor(None, EARLIER, None, None, earlier, None, None))
        return tuple(sorted(live, key=lambda each: -each.bytes))


def _is_wrapper(name: str) -> bool:
    """Autograd's spans around the ops of a backward pass."""
    return name.startswith(("autograd::", "torch::autograd::")) or "Backward" in name
