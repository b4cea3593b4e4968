"""The results of `Cluster.measure_costs`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from steplens.api.run import Run
from steplens.cluster._graphs.graph import OpGraph, OpSpan, op_label
from steplens.cluster._graphs.recorded import RecordedStep
from steplens.core.notes import Note
from steplens.costs.ops import VIEW, KernelCost


@dataclass(frozen=True, slots=True)
class OpCost:
    """The work, time and memory of one op of a step."""

    name: str
    kind: str
    phase: str
    device: str
    shapes: tuple[Any, ...]
    flops: int | None
    bytes: int | None
    start_ns: int
    time_ns: int
    compute_ns: int | None
    memory_ns: int | None
    """This and `compute_ns` are its times at the device's peaks. None if it was not simulated."""
    output_bytes: int
    temporary_bytes: int
    modelled: bool | None
    """False if its time is carried over or a bound. None if it was not simulated."""


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The time of one step, measured or modelled."""

    device: str
    """The device that the step was placed on, or the first of several."""
    run_time_ns: int
    low_ns: int | None
    high_ns: int | None
    """The slowest repeat, or the top of a model's range if one is known. Likewise `low_ns`."""
    modelled_share: float | None
    """The share of the device's time that has a model. None if the step was measured."""
    notes: tuple[Note, ...]
    _ops: Callable[[], tuple[OpCost, ...]] = field(repr=False, compare=False)
    _run: Callable[[], Run | None] = field(repr=False, compare=False)

    @cached_property
    def ops(self) -> tuple[OpCost, ...]:
        """The cost of each op. A real cluster has them only with `detailed_stats`."""
        return self._ops()

    @cached_property
    def run(self) -> Run | None:
        """The step as a run. A real cluster has one only with `timeline`."""
        return self._run()


def recorded_costs(run: Run, device: str) -> tuple[OpCost, ...]:
    return op_costs(*RecordedStep.of(run).graph(), device)


def op_costs(
    graph: OpGraph, spans: Sequence[OpSpan], device: str, costs: Sequence[KernelCost] | None = None
) -> tuple[OpCost, ...]:
    """List the ops that do work, which views do not. `costs` is None for a recorded step."""
    type_, _, first = device.partition(":")
    outputs: Counter[int | None] = Counter()
    temporaries: Counter[int | None] = Counter()
    for block in graph.blocks:
        # A trace tells outputs from scratch memory only by when they are freed.
        is_scratch = costs is None and block.freed_after == block.made_by
        (temporaries if is_scratch else outputs)[block.made_by] += block.bytes

    ops = []
    for i, (node, (_, _, start, end)) in enumerate(zip(graph.nodes, spans, strict=True)):
        if (kernel := node.kernel).kind == VIEW:
            continue
        cost = costs[i] if costs else None
        ops.append(
            OpCost(
                name=op_label(graph, i),
                kind=kernel.kind,
                phase=node.phase,
                device=f"{type_}:{int(first) + node.rank}",
                shapes=kernel.shapes,
                flops=kernel.flops,
                bytes=kernel.bytes,
                start_ns=int(start),
                time_ns=int(end - start) if cost else kernel.recorded_ns or 0,
                compute_ns=round(cost.compute_ns) if cost and cost.compute_ns is not None else None,
                memory_ns=round(cost.memory_ns) if cost and cost.memory_ns is not None else None,
                output_bytes=outputs[i],
                temporary_bytes=temporaries[i] + kernel.scratch_bytes,
                modelled=cost.is_modelled if cost else None,
            )
        )
    return tuple(ops)
