"""The step of a model's config as a graph, with one rank for each stage of the pipeline.

`TransformerGraphBuilder` orders the tasks of each layer by the pipeline's schedule, and adds the
collectives between replicas and stages, and memory.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import field
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from steplens.cluster._graphs.config import ConfigGraph, rank_group
from steplens.cluster._graphs.graph import MAIN_STREAM, MemoryBlock, check_op_count
from steplens.cluster._planner.job import TrainingJob, local_parameters
from steplens.cluster._planner.step import bytes_by_role, fine_tuning_memory, stage_footprint
from steplens.cluster._planner.tasks import (
    LayerTasks,
    Task,
    collective_task,
    end_tasks,
    layer_tasks,
    streaming_task,
)
from steplens.cluster._planner.work import accumulated_bytes
from steplens.core.records import dataclass
from steplens.costs.constants import fitted_constants
from steplens.costs.ops import RankGroup
from steplens.models.layer import Layer

_GATHER_STREAM, _REDUCE_STREAM, _RING_STREAM, _RECV_STREAM = range(MAIN_STREAM + 1, MAIN_STREAM + 5)
# The roles of the fields of `Memory`, in its order.
_ROLES = ("weights", "gradient", "optimizer_state", "activation", "logits", "buffers")


class PipelinePass(NamedTuple):
    """The forward or the backward pass of one micro-batch through one chunk of the model."""

    is_backward: bool
    micro_batch: int
    chunk: int
    """The chunk's position along the model. Its stage is this modulo pp."""


def stage_order(job: TrainingJob, stage: int) -> list[PipelinePass]:
    """List the passes of one stage, in the order of its schedule."""
    stages = job.parallel.pp
    chunks = job.parallel.chunks

    def nth(n: int, is_backward: bool) -> PipelinePass:
        """Interleaving takes `stages` micro-batches through one chunk before the next chunk."""
        turn, within = divmod(n, stages)
        chunk = chunks - 1 - turn % chunks if is_backward else turn % chunks
        return PipelinePass(is_backward, turn // chunks * stages + within, chunk * stages + stage)

    total = job.micro_batches * chunks
    forward, backward = ([nth(n, side) for n in range(total)] for side in (False, True))
    if not job.trains:
        return forward
    ahead = job.warmup_passes(stage)
    steady = chain.from_iterable(zip(forward[ahead:], backward, strict=False))
    return [*forward[:ahead], *steady, *backward[total - ahead :]]


def _source_pass(job: TrainingJob, current: PipelinePass) -> PipelinePass | None:
    """Return the pass whose result this one starts from."""
    if not current.is_backward:
        return current._replace(chunk=current.chunk - 1) if current.chunk else None
    if current.chunk == job.parallel.pp * job.parallel.chunks - 1:
        return current._replace(is_backward=False)
    return current._replace(chunk=current.chunk + 1)


def pass_order(job: TrainingJob) -> Iterator[PipelinePass]:
    """Yield the passes of all stages, each after its source."""
    queues = [deque(stage_order(job, stage)) for stage in range(job.parallel.pp)]
    done: set[PipelinePass | None] = {None}
    while any(queues):
        before = len(done)
        for queue in queues:
            while queue and _source_pass(job, queue[0]) in done:
                done.add(queue[0])
                yield queue.popleft()
        assert len(done) > before, "the schedule waits for itself"


@dataclass(eq=False)
class _FsdpUnit:
    """A layer, the embedding or the output layer."""

    tasks: LayerTasks
    parameters: dict[str, float]
    """The parameter counts, by the name of the group that has copies of them."""
    saved_role: str | None
    """The role of the memory that it holds from its forward pass to its backward pass."""
    layer: Layer | None = None


@dataclass
class _PipelineStage:
    rank: int
    tail: list[int] = field(default_factory=list)
    """The ops that the next op on its main stream follows."""
    reductions: list[int] = field(default_factory=list)
    saved_bytes: dict[str, int] = field(default_factory=dict)


class TransformerGraphBuilder:
    def __init__(self, job: TrainingJob) -> None:
        check_op_count(len(job.model.layers) * job.micro_batches * 30)
        self._job = job
        self._graph = ConfigGraph(job)
        ranks = range(0, job.parallel.devices, job.parallel.devices // job.parallel.pp)
        self._stages = [_PipelineStage(rank) for rank in ranks]
        self._chunks = self._make_chunks()
        self._phase = "forward"
        self._sent: dict[PipelinePass, int] = {}
        self._saved: dict[tuple[_FsdpUnit, int], MemoryBlock] = {}

    def build(self) -> ConfigGraph:
        for index, stage in enumerate(self._stages):
            self._add_state(index, stage)
        for current in pass_order(self._job):
            self._add_pass(current)
        if self._job.trains:
            self._finish_backward()
        if self._job.training.passes == "step":
            self._add_optimizers()
        self._graph.notes.info(
            "coarse_memory",
            "a config has no tensors: its memory is one block for each role, and one for each "
            "layer and micro-batch in flight",
        )
        return self._graph

    def _stage_of(self, chunk: int) -> _PipelineStage:
        return self._stages[chunk % len(self._stages)]

    def _make_chunks(self) -> list[list[_FsdpUnit]]:
        job = self._job
        tasks = {layer: layer_tasks(job, layer) for layer in job.model.layer_counts}

        def unit(layer: Layer) -> _FsdpUnit:
            dense, routed = local_parameters(layer.weights, *job.split)
            own = tasks[layer]
            if size := accumulated_bytes(job, dense, routed):
                summed = streaming_task("accumulate", "accumulation", size)
                own = own._replace(backward=[*own.backward, summed])
            return _FsdpUnit(own, {"dp": dense, "expert_dp": routed}, "activation", layer)

        bounds = pairwise([0, *accumulate(job.chunk_layers())])
        chunks = [list(map(unit, job.model.layers[start:end])) for start, end in bounds]
        first, last = end_tasks(job)
        before, after = job.end_parameters()
        if job.parallel.pp == 1 and (job.model.tied or not job.model.lm_head):
            # Without a table of its own, the last unit is sharded with the first.
            before += after
            after = 0
        chunks[0].insert(0, _FsdpUnit(first, {"dp": before}, None))
        chunks[-1].append(_FsdpUnit(last, {"dp": after}, "logits"))
        return chunks

    def _add_state(self, index: int, stage: _PipelineStage) -> None:
        """Allocate the planner's bytes by role. Those that grow go to the units in flight."""
        job = self._job
        if job.software.fine_tuning:
            sizes = list(vars(fine_tuning_memory(job)[0]).values())
        else:
            footprint = stage_footprint(job, index, job.stage_layers()[index])
            sizes = bytes_by_role(footprint, fitted_constants(), job.training.profile)
        held: Counter[str | None] = Counter()
        peak: Counter[str | None] = Counter()
        for current in stage_order(job, index) if job.trains else ():
            for unit in self._chunks[current.chunk]:
                held[unit.saved_role] += -1 if current.is_backward else 1
            peak |= held
        for role, size in zip(_ROLES, map(int, sizes), strict=True):
            if peak[role]:
                stage.saved_bytes[role], size = divmod(size, peak[role])
            self._graph.add_block(MemoryBlock(None, None, size, role, stage.rank))

    def _add(
        self,
        stage: _PipelineStage,
        task: Task,
        stream: int = MAIN_STREAM,
        layer: Layer | None = None,
        group: RankGroup | None = None,
    ) -> int:
        op = self._graph.add_task(task, layer, group, self._phase, stage.rank, stream, stage.tail)
        if stream == MAIN_STREAM:
            stage.tail = [op]
        return op

    def _add_dp(self, stage: _PipelineStage, unit: _FsdpUnit, operation: str) -> list[int]:
        """Add a collective over each group that has copies of the unit's parameters."""
        job = self._job
        gathers = operation == "all_gather"
        itemsize = job.gathered_bytes if gathers else job.software.reduced_bytes
        stream = _GATHER_STREAM if gathers else _REDUCE_STREAM
        stream = stream if job.training.overlap else MAIN_STREAM
        ops = []
        for axis, parameters in unit.parameters.items():
            if parameters and len(rank_group(job, stage.rank, axis).ranks) > 1:
                task = collective_task(job, operation, "replicas", axis, parameters * itemsize)
                ops.append(self._add(stage, task, stream))
        return ops

    def _add_pass(self, current: PipelinePass) -> None:
        job = self._job
        is_backward, micro_batch, chunk = current
        self._phase = "backward" if is_backward else "forward"
        stage = self._stage_of(chunk)
        units = self._chunks[chunk][:: -1 if is_backward else 1]
        # The weights that the last step updated are gathered on their first use.
        is_stale = job.parallel.zero > 0 and micro_batch == 0 and job.training.passes == "step"
        is_missing = not is_backward and (is_stale or job.reshards_after_backward)

        def gather(i: int) -> list[int]:
            is_due = (is_missing or job.parallel.zero == 3) and i < len(units)
            return self._add_dp(stage, units[i], "all_gather") if is_due else []

        prefetched = gather(0)
        if (source := _source_pass(job, current)) and source.chunk != chunk:
            recv, group = self._p2p("recv", chunk, source.chunk)
            stream = _RECV_STREAM + is_backward
            sent = [self._sent.pop(source)]
            op = self._graph.add_task(recv, None, group, self._phase, stage.rank, stream, sent)
            stage.tail.append(op)
        for i, unit in enumerate(units):
            stage.tail += prefetched
            prefetched = gather(i + 1)
            self._add_unit(stage, unit, current)
            if is_backward and (job.shards_gradients or micro_batch == job.micro_batches - 1):
                operation = "reduce_scatter" if job.scatters_gradients else "all_reduce"
                stage.reductions += self._add_dp(stage, unit, operation)
        if 0 <= (target := chunk + (-1 if is_backward else 1)) < len(self._chunks):
            send, group = self._p2p("send", chunk, target)
            self._sent[current] = self._add(stage, send, group=group)

    def _p2p(self, operation: str, *chunks: int) -> tuple[Task, RankGroup]:
        low, high = sorted(self._stage_of(chunk).rank for chunk in chunks)
        group = RankGroup(f"pp_{low}_{high}", (low, high))
        size = self._job.p2p_bytes
        return collective_task(self._job, operation, "p2p", "pp", size), group

    def _add_unit(self, stage: _PipelineStage, unit: _FsdpUnit, current: PipelinePass) -> None:
        first = len(self._graph.nodes)
        in_flight = []
        for task in unit.tasks.backward if current.is_backward else unit.tasks.forward:
            if task.category == "ring":
                in_flight.append(self._add(stage, task, _RING_STREAM, unit.layer))
            else:
                # Keys and values arrive while attention runs.
                stage.tail = [self._add(stage, task, layer=unit.layer), *in_flight]
                in_flight = []
        if (role := unit.saved_role) and current.is_backward:
            self._saved.pop((unit, current.micro_batch)).freed_after = len(self._graph.nodes) - 1
        elif role and self._job.trains:
            block = MemoryBlock(None, None, stage.saved_bytes[role], role, stage.rank, first)
            self._saved[unit, current.micro_batch] = block
            self._graph.add_block(block)

    def _finish_backward(self) -> None:
        """Wait for the gradients' reductions, and sum those of tied embeddings."""
        job = self._job
        for stage in self._stages:
            stage.tail += stage.reductions
            if job.replicas > 1:
                self._add(stage, collective_task(job, "barrier", "buckets", "dp", 0))
        if job.syncs_tied_embeddings:
            first, *_, last = self._stages
            group = RankGroup("tied", (first.rank, last.rank))
            size = job.embedding_parameters * job.software.reduced_bytes
            first.tail = last.tail = first.tail + last.tail
            for stage in (first, last):
                self._add(
                    stage, collective_task(job, "all_reduce", "tied", "pp", size), group=group
                )

    def _add_optimizers(self) -> None:
        job = self._job
        self._phase = "optimizer"
        for index, stage in enumerate(self._stages):
            units = list(chain.from_iterable(self._chunks[index :: job.parallel.pp]))
            held = (sum(u.parameters.get(axis, 0) for u in units) for axis in ("dp", "expert_dp"))
            updated = job.optimizer_parameters(*held)
            task = streaming_task("adam", "optimizer", updated * job.update_bytes)
            self._add(stage, task._replace(kind="optimizer", shape=(1, updated)))
