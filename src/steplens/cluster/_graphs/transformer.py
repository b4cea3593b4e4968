"""The step of a transformer's config as a graph, with one rank for each stage of the pipeline.

`_LayerKernels` lists the kernels of a layer, with their shapes, for one micro-batch on one device.
`TransformerGraphBuilder` orders them by the pipeline's schedule, and adds collectives and memory.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Self

from steplens.cluster._graphs.graph import MAIN_STREAM, MemoryBlock, OpGraph, check_op_count
from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.step import bytes_by_role, stage_footprint
from steplens.costs.constants import fitted_constants
from steplens.costs.ops import COLLECTIVE, Kernel, RankGroup

_TRACE_DTYPES = {"bf16": "c10::BFloat16", "fp16": "c10::Half", "fp8": "c10::Float8_e4m3fn"}
_TRACE_DTYPES |= {"fp32": "float", "tf32": "float"}
_GATHER_STREAM, _REDUCE_STREAM, _RING_STREAM, _RECV_STREAM = range(MAIN_STREAM + 1, MAIN_STREAM + 5)
# The roles of the fields of `Memory`, in its order.
_ROLES = ("weights", "gradient", "optimizer_state", "activation", "logits", "buffers")
_FLASH = "aten::_scaled_dot_product_flash_attention"


def _rank_group(job: TrainingJob, rank: int, axis: str) -> RankGroup:
    """Return the group along `axis` that starts at `rank`, the first of a pipeline stage."""
    parallel = job.parallel
    size, stride = {
        "tp": (parallel.tp, 1),
        "cp": (parallel.cp, parallel.tp),
        "ep": (parallel.ep, parallel.tp),
        "dp": (job.replicas, parallel.tp),
        "expert_dp": (job.replicas // parallel.ep, parallel.tp * parallel.ep),
    }[axis]
    return RankGroup(f"{axis}_{rank}", tuple(range(rank, rank + size * stride, stride)))


def _collective_kernel(job: TrainingJob, operation: str, group: RankGroup, size: float) -> Kernel:
    dtypes = (_TRACE_DTYPES[job.base_precision],)
    call = f"c10d::{operation}", COLLECTIVE
    return Kernel(*call, dtypes=dtypes, bytes=round(size), operation=operation, group=group)


def _streaming_kernel(
    job: TrainingJob, name: str, kind: str, rows: float, width: float, passes: float
) -> Kernel:
    inputs = ((round(rows), round(width)),), (_TRACE_DTYPES[job.base_precision],), ("",)
    moved = round(rows * width * job.itemsize * passes)
    row_bytes = round(width) * job.itemsize
    return Kernel(name, kind, *inputs, job.base_precision, None, moved, (row_bytes,))


class _LayerKernels:
    """The forward and backward kernels of one `layer`, `embedding` or `head` on one rank."""

    def __init__(self, job: TrainingJob, rank: int) -> None:
        self.forward: list[Kernel] = []
        self.backward: list[Kernel] = []
        self._job = job
        self._model = job.model
        self._rank = rank
        self._residual = job.residual_bytes / job.itemsize / job.model.hidden, job.model.hidden
        sharded = "all_gather", "reduce_scatter"
        self._tp_operations = sharded if job.parallel.sequence_parallel else (None, "all_reduce")

    def layer(self, is_sparse: bool) -> Self:
        self._enter_tp()
        *projections, (width, hidden) = self._model._projections(self._job.parallel.tp)
        for inputs, outputs in projections:
            self._matmul(1, self._job.tokens, outputs, inputs)
        self._attention()
        self._matmul(1, self._job.tokens, hidden, width)
        self._leave_tp()
        self._enter_tp()
        if ffn := self._model.shared_ffn if is_sparse else self._model.ffn:
            self._mlp(1, self._job.tokens, ffn)
        if is_sparse:
            self._experts()
        self._leave_tp()
        self.backward[:0] = self._recomputed()
        return self

    def embedding(self) -> Self:
        self._streaming("embedding", "lookup", self._job.tokens, self._model.hidden)
        return self

    def head(self) -> Self:
        job = self._job
        self._enter_tp()
        if job.model.lm_head:
            vocab = -(-job.model.vocab // job.parallel.tp)
            self._matmul(1, job.tokens, vocab, job.model.hidden, allow_fp8=False)
            if job.trains:
                # The loss is taken in fp32.
                self._streaming("loss", "softmax", job.tokens, vocab, 12 / job.itemsize + 1)
        return self

    def _add(self, forward: Kernel, *backward: Kernel) -> None:
        self.forward.append(forward)
        self.backward[:0] = backward

    def _collective(self, operation: str, axis: str, size: float) -> Kernel:
        group = _rank_group(self._job, self._rank, axis)
        return _collective_kernel(self._job, operation, group, size)

    def _matmul(self, batch: int, m: float, n: float, k: float, allow_fp8: bool = True) -> None:
        """Add a product and the two for its gradients."""
        precision = self._job.training.precision if allow_fp8 else self._job.base_precision
        dtypes = (_TRACE_DTYPES[precision],) * 2
        lead = (batch,) if batch > 1 else ()

        def kernel(*sizes: float) -> Kernel:
            m, n, k = (max(round(size), 1) for size in sizes)
            inputs = ((*lead, m, k), (*lead, k, n)), dtypes, ("", "")
            work = 2 * batch * m * n * k, batch * (m * k + k * n + m * n) * self._job.itemsize
            name = "aten::bmm" if lead else "aten::mm"
            return Kernel(name, "matmul", *inputs, precision, *work, (batch, m, n, k, 0, 0))

        self._add(kernel(m, n, k), kernel(m, k, n), kernel(k, n, m))

    def _streaming(self, name: str, kind: str, rows: float, cols: float, passes: float = 2) -> None:
        forward = _streaming_kernel(self._job, name, kind, rows, cols, passes)
        backward = _streaming_kernel(self._job, f"{name}_backward", kind, rows, cols, 1.5 * passes)
        self._add(forward, backward)

    def _exchange(self, axis: str, size: float, forward: str | None, backward: str | None) -> None:
        """Add a collective to either pass or to both, unless the axis has only one rank."""
        if getattr(self._job.parallel, axis) > 1:
            self.forward += [self._collective(forward, axis, size)] if forward else []
            self.backward[:0] = [self._collective(backward, axis, size)] if backward else []

    def _enter_tp(self) -> None:
        """Add the norm and the collectives before a tensor-parallel block."""
        self._streaming("norm", "normalization", *self._residual)
        self._exchange("tp", self._job.hidden_bytes, *self._tp_operations)

    def _leave_tp(self) -> None:
        """Add the collectives after such a block, which mirror those before, and the residual."""
        self._exchange("tp", self._job.hidden_bytes, *self._tp_operations[::-1])
        self._streaming("residual", "elementwise", *self._residual, passes=3)

    def _attention(self) -> None:
        job = self._job
        batch = job.parallel.micro_batch
        heads, kv_heads = job.model._heads(job.parallel.tp)
        seq_len = job.training.seq_len
        head_dim = job.model.head_dim + job.model.rope_dim // 2
        if job.model.gated:
            self._streaming("rotation", "elementwise", job.tokens, (heads + kv_heads) * head_dim)
        if job.training.attention != "flash":
            self._matmul(batch * heads, seq_len, seq_len, head_dim, allow_fp8=False)
            self._streaming("softmax", "softmax", batch * heads * seq_len, seq_len, passes=4.5)
            self._matmul(batch * heads, seq_len, head_dim, seq_len, allow_fp8=False)
            return
        # Each context-parallel rank has its share of the queries, and sees all keys.
        keys = min(seq_len, job.model.window or seq_len)
        query = batch, heads, seq_len // job.parallel.cp, head_dim
        key = batch, kv_heads, keys, head_dim
        flops = 4 * job.tokens * heads * keys * head_dim
        moved = 2 * job.tokens * (heads + kv_heads) * head_dim * job.itemsize
        sizes = batch, heads, kv_heads, keys, keys, head_dim, job.model.causal
        dtype = _TRACE_DTYPES[job.base_precision]
        scalars = ("", "", "", "0.0", str(job.model.causal))
        inputs = (query, key, key, (), ()), (dtype, dtype, dtype, "Scalar", "Scalar"), scalars
        forward = Kernel(_FLASH, "attention", *inputs, job.base_precision, flops, moved, sizes)
        backward = forward._replace(
            name=f"{_FLASH}_backward",
            shapes=(query, query, key, key, *[()] * 8),
            dtypes=(*[dtype] * 4, *[""] * 7, "Scalar"),
            scalars=(*[""] * 11, str(job.model.causal)),
            flops=flops * 5 // 2,
            bytes=2 * moved,
        )
        ring = []
        if job.parallel.cp > 1:
            size = 2 * kv_heads * head_dim * job.tokens * job.itemsize * job.parallel.cp
            ring = [self._collective(name, "cp", size) for name in ("all_gather", "reduce_scatter")]
            self._add(ring[0])
        self._add(forward, *ring, backward)

    def _mlp(self, batch: int, tokens: float, ffn: float) -> None:
        width = ffn / self._job.parallel.tp
        self._matmul(batch, tokens, (1 + self._model.gated) * width, self._model.hidden)
        self._streaming("activation", "elementwise", batch * tokens, width, 2 + self._model.gated)
        self._matmul(batch, tokens, self._model.hidden, width)

    def _experts(self) -> None:
        """Add the routed experts. Each is taken to get the same number of tokens."""
        job = self._job
        routed = job.tokens * job.model.active_experts
        local = job.model.experts // job.parallel.ep
        size = job.residual_bytes * job.model.active_experts
        self._matmul(1, job.tokens, job.model.experts, job.model.hidden, allow_fp8=False)
        self._streaming("dispatch", "lookup", routed, job.model.hidden, passes=2.5)
        self._exchange("ep", size, "all_to_all", "all_to_all")
        self._mlp(local, routed / local, job.model.expert_ffn)
        self._exchange("ep", size, "all_to_all", "all_to_all")
        self._streaming("combine", "lookup", routed, job.model.hidden, passes=2.5)

    def _recomputed(self) -> list[Kernel]:
        ops = self.forward
        if (recompute := self._job.parallel.recompute) != "selective":
            return ops if recompute == "full" else []
        if not self._job.software.recomputes_matmuls:
            return [op for op in ops if op.kind in ("attention", "softmax")]
        saved = [i for i, op in enumerate(ops) if op.kind in ("matmul", COLLECTIVE)][::2]
        return [op for i, op in enumerate(ops) if i not in saved and op.kind != "attention"]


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

    kernels: _LayerKernels
    parameters: dict[str, float]
    """The parameter counts, by the name of the group that has copies of them."""
    saved_role: str | None
    """The role of the memory that it holds from its forward pass to its backward pass."""


@dataclass
class _PipelineStage:
    rank: int
    tail: list[int] = field(default_factory=list)
    """The ops that the next op on its main stream follows."""
    reductions: list[int] = field(default_factory=list)
    saved_bytes: dict[str, int] = field(default_factory=dict)


class TransformerGraphBuilder:
    def __init__(self, job: TrainingJob) -> None:
        check_op_count(job.model.layers * job.micro_batches * 30)
        self._job = job
        self._graph = OpGraph(devices=job.parallel.devices, is_compiled=True)
        ranks = range(0, job.parallel.devices, job.parallel.devices // job.parallel.pp)
        self._stages = [_PipelineStage(rank) for rank in ranks]
        self._chunks = self._make_chunks()
        self._phase = "forward"
        self._sent: dict[PipelinePass, int] = {}
        self._saved: dict[tuple[_FsdpUnit, int], MemoryBlock] = {}

    def build(self) -> OpGraph:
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
        dense, routed = job.layer_parameters()
        experts = routed / (job.model._sparse_share() or 1)
        parameters = {False: {"dp": dense}, True: {"dp": dense, "expert_dp": experts}}
        chunks = []
        for chunk, layers in enumerate(pairwise([0, *accumulate(job.chunk_layers())])):
            rank = self._stage_of(chunk).rank
            sparse = [job.model.experts > 0 and n >= job.model.dense_layers for n in range(*layers)]
            kernels = {kind: _LayerKernels(job, rank).layer(kind) for kind in set(sparse)}
            chunks.append([_FsdpUnit(kernels[s], parameters[s], "activation") for s in sparse])
        embedding = {"dp": job.embedding_parameters}
        has_weight = job.model.lm_head and not (job.model.tied and job.parallel.pp == 1)
        head = _LayerKernels(job, self._stages[-1].rank).head()
        chunks[0].insert(0, _FsdpUnit(_LayerKernels(job, 0).embedding(), embedding, None))
        chunks[-1].append(_FsdpUnit(head, embedding if has_weight else {}, "logits"))
        return chunks

    def _add_state(self, index: int, stage: _PipelineStage) -> None:
        """Allocate the planner's bytes by role. Those that grow go to the units in flight."""
        job = self._job
        footprint = stage_footprint(job, index, job.stage_layers()[index])
        sizes = bytes_by_role(footprint, fitted_constants(), job.training.software)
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

    def _add(self, stage: _PipelineStage, kernel: Kernel, stream: int = MAIN_STREAM) -> int:
        op = self._graph.add(kernel, self._phase, rank=stage.rank, stream=stream, after=stage.tail)
        if stream == MAIN_STREAM:
            stage.tail = [op]
        return op

    def _add_dp(self, stage: _PipelineStage, unit: _FsdpUnit, operation: str) -> list[int]:
        """Add a collective over each group that has copies of the unit's parameters."""
        job = self._job
        gathers = operation == "all_gather"
        itemsize = job.itemsize if gathers else job.software.reduced_bytes
        stream = _GATHER_STREAM if gathers else _REDUCE_STREAM
        stream = stream if job.training.overlap else MAIN_STREAM
        ops = []
        for axis, parameters in unit.parameters.items():
            if parameters and len((group := _rank_group(job, stage.rank, axis)).ranks) > 1:
                kernel = _collective_kernel(job, operation, group, parameters * itemsize)
                ops.append(self._add(stage, kernel, stream))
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
            recv = self._p2p_kernel("recv", chunk, source.chunk)
            stream = _RECV_STREAM + is_backward
            sent = [self._sent.pop(source)]
            op = self._graph.add(recv, self._phase, rank=stage.rank, stream=stream, after=sent)
            stage.tail.append(op)
        for i, unit in enumerate(units):
            stage.tail += prefetched
            prefetched = gather(i + 1)
            self._add_unit(stage, unit, current)
            if is_backward and (job.shards_gradients or micro_batch == job.micro_batches - 1):
                operation = "reduce_scatter" if job.scatters_gradients else "all_reduce"
                stage.reductions += self._add_dp(stage, unit, operation)
        if 0 <= (target := chunk + (-1 if is_backward else 1)) < len(self._chunks):
            self._sent[current] = self._add(stage, self._p2p_kernel("send", chunk, target))

    def _p2p_kernel(self, operation: str, *chunks: int) -> Kernel:
        low, high = sorted(self._stage_of(chunk).rank for chunk in chunks)
        group = RankGroup(f"pp_{low}_{high}", (low, high))
        size = self._job.hidden_bytes / self._job.parallel.tp
        return _collective_kernel(self._job, operation, group, size)

    def _add_unit(self, stage: _PipelineStage, unit: _FsdpUnit, current: PipelinePass) -> None:
        first = len(self._graph.nodes)
        in_flight = []
        for kernel in unit.kernels.backward if current.is_backward else unit.kernels.forward:
            if kernel.group and kernel.group.name.startswith("cp_"):
                in_flight.append(self._add(stage, kernel, _RING_STREAM))
            else:
                # Keys and values arrive while attention runs.
                stage.tail = [self._add(stage, kernel), *in_flight]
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
                group = _rank_group(job, stage.rank, "dp")
                self._add(stage, _collective_kernel(job, "barrier", group, 0))
        if job.syncs_tied_embeddings:
            first, *_, last = self._stages
            group = RankGroup("tied", (first.rank, last.rank))
            size = job.embedding_parameters * job.software.reduced_bytes
            first.tail = last.tail = first.tail + last.tail
            for stage in (first, last):
                self._add(stage, _collective_kernel(job, "all_reduce", group, size))

    def _add_optimizers(self) -> None:
        job = self._job
        self._phase = "optimizer"
        passes = job.software.update_bytes / job.itemsize
        for index, stage in enumerate(self._stages):
            units = list(chain.from_iterable(self._chunks[index :: job.parallel.pp]))
            held = (sum(u.parameters.get(axis, 0) for u in units) for axis in ("dp", "expert_dp"))
            updated = job.optimizer_parameters(*held)
            self._add(stage, _streaming_kernel(job, "adam", "optimizer", 1, updated, passes))
