"""The kernels of a transformer's layers, with their shapes, for one micro-batch on one device."""

from typing import Self

from steplens.cluster._planner.job import TrainingJob
from steplens.costs.ops import COLLECTIVE, Kernel, RankGroup

_TRACE_DTYPES = {"bf16": "c10::BFloat16", "fp16": "c10::Half", "fp8": "c10::Float8_e4m3fn"}
_TRACE_DTYPES |= {"fp32": "float", "tf32": "float"}
_FLASH = "aten::_scaled_dot_product_flash_attention"


def rank_group(job: TrainingJob, rank: int, axis: str) -> RankGroup:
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


def collective_kernel(job: TrainingJob, operation: str, group: RankGroup, size: float) -> Kernel:
    dtypes = (_TRACE_DTYPES[job.base_precision],)
    call = f"c10d::{operation}", COLLECTIVE
    return Kernel(*call, dtypes=dtypes, bytes=round(size), operation=operation, group=group)


def streaming_kernel(
    job: TrainingJob, name: str, kind: str, rows: float, width: float, passes: float
) -> Kernel:
    inputs = ((round(rows), round(width)),), (_TRACE_DTYPES[job.base_precision],), ("",)
    moved = round(rows * width * job.itemsize * passes)
    row_bytes = round(width) * job.itemsize
    return Kernel(name, kind, *inputs, job.base_precision, None, moved, (row_bytes,))


class LayerKernels:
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
        group = rank_group(self._job, self._rank, axis)
        return collective_kernel(self._job, operation, group, size)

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
        forward = streaming_kernel(self._job, name, kind, rows, cols, passes)
        backward = streaming_kernel(self._job, f"{name}_backward", kind, rows, cols, 1.5 * passes)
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
