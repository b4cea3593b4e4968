"""What `measure_costs` gives."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from steplens.api.run import Run
from steplens.cluster._simulation.lifetimes import op_label
from steplens.cluster._simulation.pricing import Price
from steplens.cluster._simulation.simulator import Times
from steplens.cluster._workloads.graph import VIEW, Graph
from steplens.core.notes import Note


@dataclass(frozen=True, slots=True)
class OpCost:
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
    device: str
    """Where the step was placed; for several devices, the first."""
    run_time_ns: int
    low_ns: int | None
    high_ns: int | None
    """Measured, the fastest and the slowest repeat. Modelled, a range, if one is known."""
    modelled_share: float | None
    """Of the device's time. None if the step was measured."""
    notes: tuple[Note, ...]
    _ops: Callable[[], tuple[OpCost, ...]] = field(repr=False, compare=False)
    _run: Callable[[], Run | None] = field(repr=False, compare=False)

    @cached_property
    def ops(self) -> tuple[OpCost, ...]:
        """Of a real cluster, only with `detailed_stats`."""
        return self._ops()

    @cached_property
    def run(self) -> Run | None:
        """Of a real cluster, only with `timeline`."""
        return self._run()


def op_costs(
    graph: Graph, times: Sequence[Times], device: str, prices: Sequence[Price] | None = None
) -> tuple[OpCost, ...]:
    """Views, which do no work, are left out."""
    type_, _, first = device.partition(":")
    made: dict[int | None, int] = defaultdict(int)
    passing: dict[int | None, int] = defaultdict(int)
    for block in graph.blocks:
        # A trace does not tell outputs from scratch, but by when they go.
        (passing if prices is None and block.freed == block.made else made)[block.made] += (
            block.bytes
        )

    def rounded(time: float | None) -> int | None:
        return None if time is None else round(time)

    found = []
    for at, (node, (_, _, start, end)) in enumerate(zip(graph.nodes, times, strict=True)):
        if (kernel := node.kernel).kind == VIEW:
            continue
        price = prices[at] if prices else None
        found.append(
            OpCost(
                name=op_label(graph, at),
                kind=kernel.kind,
                phase=node.phase,
                device=f"{type_}:{int(first) + node.rank}",
                shapes=kernel.shapes,
                flops=kernel.flops,
                bytes=kernel.bytes,
                start_ns=int(start),
                time_ns=int(end - start) if price else kernel.recorded_ns or 0,
                compute_ns=rounded(price.compute) if price else None,
                memory_ns=rounded(price.memory) if price else None,
                output_bytes=made[at],
                temporary_bytes=passing[at] + kernel.scratch_bytes,
                modelled=price.is_modelled if price else None,
            )
        )
    return tuple(found)
