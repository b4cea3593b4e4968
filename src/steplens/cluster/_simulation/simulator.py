"""Plays a graph on hosts, streams and links.

Each host launches its ops in order, and runs ahead until its queue is full or it asks for a
result. An op starts when it is launched, its stream is free and all that it follows has ended. A
collective also needs its link, and slows the kernels that run beside it.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from steplens.cluster._graphs.graph import MAIN_STREAM, OpGraph, OpNode, OpSpan
from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.work import step_work
from steplens.costs.constants import fitted_constants
from steplens.costs.ops import COLLECTIVE, SYNC, VIEW, Kernel, KernelCost
from steplens.costs.steps import StepCostModel, time_by_category_ns
from steplens.devices.catalogue import Device
from steplens.devices.hardware import Hardware

_QUEUE_DEPTH = 1024
# Room on the host's track for the calls and the allocations inside an op.
_MIN_CALL_NS = 8
# glibc maps a block of this size afresh each time, and reuses smaller ones.
_MAPPED_BYTES = 32 * 2**20
# The rest of the cache holds code, scratch and what other cores use.
_USABLE_CACHE = 0.5


@dataclass
class _RankState:
    host_ns: int = 0
    free_at: dict[int | str, int] = field(default_factory=lambda: defaultdict(int))
    """When each stream and link is next free."""
    queue: deque[int] = field(default_factory=lambda: deque(maxlen=_QUEUE_DEPTH))
    transfers: list[tuple[int, int]] = field(default_factory=list)
    """The spans of the collectives that may still run beside a kernel."""


def simulate(
    graph: OpGraph, costs: Sequence[KernelCost], on_cpu: bool, contention: float = 0
) -> list[OpSpan]:
    """Return when each op runs, given its cost.

    `contention` is the share of its time beside a collective that a kernel loses.
    """
    ranks: dict[int, _RankState] = defaultdict(_RankState)
    spans: list[OpSpan] = []
    for node, cost in zip(graph.nodes, costs, strict=True):
        rank = ranks[node.rank]
        kind = node.kernel.kind
        before = [spans[other] for other in node.after]
        ends = (span.end for span in before)
        call_ns = max(round(cost.host_ns), _MIN_CALL_NS)
        called = rank.host_ns
        if kind == VIEW:
            start = end = rank.host_ns = called + call_ns
        elif kind == SYNC:
            start = end = max(called + _MIN_CALL_NS, rank.free_at[node.stream], *ends)
            rank.host_ns = end + call_ns
        elif on_cpu and kind != COLLECTIVE:
            called = max([called, *ends])
            start = called + round(cost.host_ns)
            end = rank.host_ns = max(start + round(cost.device_ns), called + _MIN_CALL_NS)
        else:
            queue_free_at = rank.queue[0] if len(rank.queue) == _QUEUE_DEPTH else 0
            rank.host_ns = max(called, queue_free_at) + call_ns
            start, end = _schedule(node, cost, rank, before, contention)
            rank.free_at[node.stream] = end
            rank.queue.append(end)
        spans.append(OpSpan(called, rank.host_ns, start, end))
    return spans


def _schedule(
    node: OpNode, cost: KernelCost, rank: _RankState, before: list[OpSpan], contention: float
) -> tuple[int, int]:
    """Return the start and the end of an op on its stream, given the ops that it follows."""
    earliest = max(rank.host_ns, rank.free_at[node.stream])
    length = max(round(cost.device_ns), 1)
    if node.kernel.operation == "recv" and before:
        # It is the far end of a send, which has paid for the link.
        sent = max(before, key=lambda span: span.end)
        start = max(earliest, sent.start)
        return start, max(sent.end, start + 1)
    start = max([earliest, *(span.end for span in before)]) + round(cost.gap_ns)
    if cost.link:
        start = max(start, rank.free_at[cost.link])
        rank.free_at[cost.link] = start + length
        if node.stream != MAIN_STREAM and node.kernel.operation != "send":
            rank.transfers.append((start, start + length))
    elif rank.transfers and node.stream == MAIN_STREAM:
        rank.transfers = [span for span in rank.transfers if span[1] > start]
        length = _end_under_contention(start, length, rank.transfers, contention) - start
    return start, start + length


def _end_under_contention(
    now: float, work: float, transfers: list[tuple[int, int]], contention: float
) -> int:
    """Return when a kernel ends that runs more slowly while there are transfers."""
    pace = max(1 - contention, 0.01)
    for begin, end in sorted(transfers):
        if now + work <= begin:
            break
        work -= max(begin - now, 0)
        now = max(now, begin)
        beside = min(max(end - now, 0), work / pace)
        work -= beside * pace
        now += beside
    return round(now + work)


def step_ns(spans: Sequence[OpSpan]) -> int:
    return max(max(span.end, span.returned) for span in spans)


def _category(kernel: Kernel) -> str:
    if kernel.group is None:
        return "optimizer" if kernel.kind == "optimizer" else "compute"
    if kernel.operation == "barrier":
        return "buckets"
    group = kernel.group.name.partition("_")[0]
    by_group = {"tp": "exchange", "ep": "exchange", "cp": "ring", "pp": "p2p", "tied": "tied"}
    return by_group.get(group, "replicas")


def scale_to_planner(
    job: TrainingJob, hardware: Hardware, graph: OpGraph, costs: Sequence[KernelCost]
) -> list[KernelCost]:
    """Give a config's ops the rates that were fitted for its software.

    The planner knows how long the busiest stage spends on each category of work. The ops of a
    category share that time in proportion to their own costs. Overlap and bubbles are simulated.
    """
    work = step_work(job, StepCostModel(fitted_constants(), hardware))
    totals = time_by_category_ns(work, fitted_constants(), job.training.software)
    categories = [_category(node.kernel) for node in graph.nodes]
    by_rank: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for node, category, cost in zip(graph.nodes, categories, costs, strict=True):
        if node.kernel.operation != "recv":
            by_rank[category][node.rank] += cost.device_ns
    busiest = {key: max(*times.values(), 1) for key, times in by_rank.items() if key != "ring"}
    idle = totals["waiting"] / totals["compute"]
    p2p_ns = totals["p2p"] / job.micro_batches / job.parallel.chunks / (2 if job.trains else 1)

    def scale(category: str, cost: KernelCost) -> KernelCost:
        if category == "p2p":
            # It has its fitted time, whatever else the link carries.
            return cost._replace(device_ns=p2p_ns, link=None)
        time = cost.device_ns * (totals[category] / busiest[category] if category in busiest else 1)
        gap = {"compute": time * idle, "optimizer": totals["fixed"]}.get(category, 0)
        return cost._replace(device_ns=time, gap_ns=gap)

    return list(map(scale, categories, costs))


def add_cpu_memory_effects(
    device: Device, graph: OpGraph, costs: Sequence[KernelCost]
) -> list[KernelCost]:
    """Add cache misses and page faults to CPU kernels, which were calibrated on warm data."""
    if not device.measured:
        return list(costs)
    fresh: dict[int | None, int] = defaultdict(int)
    for block in graph.blocks:
        fresh[block.made_by] += block.bytes if block.bytes >= _MAPPED_BYTES else 0
    capacity = (device.cache_mb or 0) * 1e6 * _USABLE_CACHE
    cached: OrderedDict[int, int] = OrderedDict()  # Sizes by block, least recently used first.
    adjusted = list(costs)
    cached_bytes = untouched = 0
    for i, (node, cost) in enumerate(zip(graph.nodes, costs, strict=True)):
        # The pages of an empty tensor cost nothing until the next kernel writes to them.
        untouched += fresh[i]
        if node.kernel.kind in (VIEW, SYNC, COLLECTIVE):
            continue
        sizes = {block: graph.blocks[block].bytes for block in (*node.reads, *node.writes)}
        cold = 0
        for key, size in sizes.items():
            cold += 0 if key in cached else size
            cached_bytes += size - cached.pop(key, 0)
            cached[key] = size
            while cached_bytes > capacity:
                cached_bytes -= cached.popitem(last=False)[1]
        stall = max((cost.memory_ns or 0) - cost.device_ns, 0) * cold / max(sum(sizes.values()), 1)
        paging = untouched * device.measured.page_ns_per_mb / 1e6
        untouched = 0
        adjusted[i] = cost._replace(device_ns=cost.device_ns + stall + paging)
    return adjusted
