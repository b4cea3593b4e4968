"""Turns a model's ops into the kernels and collectives that a training stack runs for them.

The planner adds these tasks up, and the simulator plays the same ones in order.
"""

from itertools import compress
from typing import Any, NamedTuple

from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.recomputation import recomputed_ops
from steplens.costs.kernels import ATTENTION_BACKWARD
from steplens.models.adapters import Adapters
from steplens.models.layer import Layer
from steplens.models.ops import Exchange, Matmul, ModelOp, Pointwise, Scores

# Written with primitives, an op passes over tensors of its size this many times.
_UNFUSED_PASSES = {"activation_gelu_new": 18, "rmsnorm": 14, "qk_norm": 14, "rotation": 10}
_ROW_OPS = ("rmsnorm", "layernorm", "qk_norm")
_KINDS = dict.fromkeys(("embedding", "permute", "unpermute"), "lookup")
# As Megatron pads it, for each tensor-parallel rank.
_VOCAB_PADDING = 128
_FP8_CAST_BYTES = 6
# Scoring, choosing, counting and sorting tokens for experts are small kernels of their own.
# Each expert adds two matmuls, launched at half the cost as Python is not involved.
_ROUTING_LAUNCHES = 15
_ROUTED_CATEGORIES = {"matmul": "experts", "casts": "routing", "streaming": "routing"}
_ATTENTION_CATEGORIES = ("attention", "score_matmuls", "scores", "ring")


class Task(NamedTuple):
    """A kernel, a chain of like kernels, or a collective, on one device."""

    name: str
    kind: str
    """`matmul`, `attention`, `collective`, or the kind of a kernel that memory bounds."""
    category: str
    """Which of the software's rates applies, such as a field of `LayerWork`."""
    sizes: tuple[Any, ...]
    """The arguments of its kind's method in `StepCostModel`."""
    repeats: float = 1
    """The factor on that method's time."""
    launches: float = 1
    shape: tuple[float, ...] = ()
    """A streaming kernel's rows and width, attention's queries and keys, or a token's routing."""
    axis: str = ""
    """The axis of a collective."""


class LayerTasks(NamedTuple):
    """One micro-batch's two passes. The backward one starts with what is recomputed."""

    forward: list[Task]
    backward: list[Task]

    @property
    def all(self) -> list[Task]:
        return self.forward + self.backward


def axis_extent(job: TrainingJob, axis: str) -> tuple[int, int]:
    """Return the number of ranks along an axis, and the distance between them."""
    parallel = job.parallel
    return {
        "tp": (parallel.tp, 1),
        "cp": (parallel.cp, parallel.tp),
        "expert_tp": (job.expert_tp, 1),
        "ep": (parallel.ep, job.expert_tp),
        "dp": (job.replicas, parallel.tp),
        "expert_dp": (job.expert_replicas, job.expert_tp * parallel.ep),
        "pp": (parallel.pp, parallel.devices // parallel.pp),
    }[axis]


def collective_task(
    job: TrainingJob, operation: str, category: str, axis: str, size: float, launches: float = 1
) -> Task:
    """Describe a collective whose full buffer has `size` bytes."""
    # A reduce-scatter moves the same bytes over the same links as an all-gather.
    sizes = operation.replace("reduce_scatter", "all_gather"), size, *axis_extent(job, axis)
    return Task(operation, "collective", category, sizes, 1, launches, axis=axis)


def streaming_task(name: str, category: str, size: float) -> Task:
    """Describe one kernel that reads and writes `size` bytes in all."""
    return Task(name, "elementwise", category, ("elementwise", size))


class _Lowering:
    """Collects the tasks of some ops, for one micro-batch on one device."""

    def __init__(self, job: TrainingJob, ops: list[ModelOp]) -> None:
        self.job = job
        self.forward: list[Task] = []
        self.backward: list[Task] = []
        self._is_routed = False
        """The ops are between the sorting of tokens for their experts and its reverse."""
        for op in ops:
            self._is_routed |= op.name == "permute"
            if isinstance(op, Matmul):
                self._weights_matmul(op)
            elif isinstance(op, Scores):
                self._attention(op)
            elif isinstance(op, Exchange):
                self._exchange(op)
            elif op.rows:
                self._pointwise(op)
            self._is_routed &= op.name != "unpermute"

    def _add(self, forward: Task | None, *backward: Task) -> None:
        def routed(task: Task) -> Task:
            category = _ROUTED_CATEGORIES.get(task.category) if self._is_routed else None
            return task._replace(category=category) if category else task

        self.forward += [routed(forward)] if forward else []
        self.backward[:0] = map(routed, backward) if self.job.trains else ()

    def _matmul(
        self, op: Matmul, precision: str, category: str = "matmul", is_frozen: bool = False
    ) -> None:
        """Add a product, and those for the gradients of its input and its weight."""
        _, batch, m, n, k, *_ = op
        is_narrow = precision in ("fp8", "fp4")
        if is_narrow:
            # The input and the gradient are read for their scale, then written in two layouts.
            cast = streaming_task("cast", "casts", batch * m * k * _FP8_CAST_BYTES)
            self._add(cast)
        shapes = ((m, n, k), (m, k, n), (k, n, m))[: 3 - is_frozen]
        self._add(*(Task(op.name, "matmul", category, (precision, batch, *s)) for s in shapes))
        if is_narrow:
            cast = streaming_task("cast_backward", "casts", batch * m * n * _FP8_CAST_BYTES)
            self._add(None, cast._replace(launches=2))

    def _weights_matmul(self, op: Matmul) -> None:
        job = self.job
        if op.name == "lm_head":
            op = op._replace(n=-(-op.n // _VOCAB_PADDING) * _VOCAB_PADDING)
        if op.weights and (adapters := job.adapters):
            self._adapted_matmul(op, adapters)
        else:
            precision = job.matmul_precision if op.quantizable else job.base_precision
            self._matmul(op, precision, "matmul" if op.weights else "scans")
        if op.name == "lm_head" and job.trains:
            # The loss is taken in fp32.
            self._rowwise("loss", "softmax", op.m, op.n, 4)
            self._elementwise("upcast", op.m, op.n, 2, itemsize=(4 + job.itemsize) / 2)
        if op.name.endswith("expert_up"):
            launches = _ROUTING_LAUNCHES + op.batch
            routing = Task("routing", "lookup", "streaming", ("elementwise", 0), 0, launches)
            self._add(routing, routing._replace(name="routing_backward", launches=2 * launches))

    def _adapted_matmul(self, op: Matmul, adapters: Adapters) -> None:
        """Run each frozen weight by itself, with its adapter beside it if it has one."""
        job = self.job
        precision = job.base_precision
        rows = op.batch * op.m
        for weight in op.weights:
            if job.training.method == "qlora" and op.quantizable:
                # Both passes expand the 4-bit weight first.
                size = weight.parameters * (job.gathered_bytes + job.itemsize)
                expand = streaming_task("dequantize", "streaming", size)._replace(launches=3)
                self._add(expand, expand)
            self._matmul(op._replace(n=weight.outputs), precision, is_frozen=True)
            if adapters.parameters(weight):
                self._matmul(op._replace(name="lora_a", n=adapters.rank), precision)
                thin = op._replace(name="lora_b", n=weight.outputs, k=adapters.rank)
                self._matmul(thin, precision)
                # Its result is scaled and added, and so is its input's gradient.
                passes = 3 if job.software.fused else 5
                self._elementwise("lora_sum", rows, weight.outputs, passes)

    def _elementwise(
        self,
        name: str,
        rows: float,
        width: float,
        passes: float,
        category: str = "streaming",
        itemsize: float = 0,
    ) -> None:
        """Add `passes` over a tensor. The backward pass reads the gradient as well."""
        count = max(passes // 2.5, 1)
        moved = rows * width * (itemsize or self.job.itemsize) * passes / count
        label = _KINDS.get(name, "elementwise"), category
        shape = rows, width
        self._add(
            Task(name, *label, ("elementwise", moved), count, count, shape),
            Task(f"{name}_backward", *label, ("elementwise", 1.5 * moved), count, 2 * count, shape),
        )

    def _rowwise(
        self,
        name: str,
        kind: str,
        rows: float,
        width: float,
        itemsize: int,
        category: str = "streaming",
    ) -> None:
        row = width * itemsize
        shape = rows, width
        self._add(
            Task(name, kind, category, ("softmax", 2 * rows * row, row), 1, 1, shape),
            Task(f"{name}_backward", kind, category, ("softmax", 3 * rows * row, row), 1, 2, shape),
        )

    def _pointwise(self, op: Pointwise) -> None:
        job = self.job
        passes = op.passes
        if not job.software.fused and op.name in _UNFUSED_PASSES:
            passes = _UNFUSED_PASSES[op.name]
        elif op.name in _ROW_OPS:
            self._rowwise(op.name, "normalization", op.rows, op.width, job.itemsize)
            return
        elif op.name == "gated_activation" and not job.fuses_gate:
            passes = 5
        self._elementwise(op.name, op.rows, op.width, passes)

    def _exchange(self, op: Exchange) -> None:
        job = self.job
        parallel = job.parallel
        size = op.elements * job.itemsize

        def add(axis: str, size: float, forward: str, backward: str, launches: float = 1) -> None:
            if size and axis_extent(job, axis)[0] > 1:
                task = collective_task(job, forward, "exchange", axis, size, launches)
                mirror = collective_task(job, backward, "exchange", axis, size, launches)
                self._add(task if forward else None, *([mirror] if backward else []))

        order = 1 if op.name in ("gather", "dispatch") else -1
        sharded = ("all_gather", "reduce_scatter")[::order]
        if op.name in ("gather", "reduce"):
            pair = sharded if parallel.sequence_parallel else ("", "all_reduce")[::order]
            add("tp", size, pair[0], pair[1])
            return
        # The shards of an expert need each copy of a token, beyond the one that any MLP gathers.
        add("expert_tp", size - size / op.copies, sharded[0], sharded[1], launches=0)
        if parallel.ep > 1:
            local = size / (job.expert_tp if parallel.sequence_parallel else 1)
            task = collective_task(job, "all_to_all", "dispatch", "ep", local)
            task = task._replace(shape=(op.copies, op.groups, op.active_groups))
            self._add(task, task)

    def _attention(self, op: Scores) -> None:
        job = self.job
        if job.training.attention != "flash":
            self._unfused_attention(op)
            return
        cp = job.parallel.cp
        seq_len = job.training.seq_len
        head_dim = (op.qk_dim + op.v_dim) / 2
        sizes = job.base_precision, op.batch, seq_len, op.heads, op.kv_heads, head_dim, op.causal
        # Each context-parallel rank has its share of the queries, and sees all keys.
        share = op.attended / (seq_len / 2 if op.causal else seq_len) / cp
        forward = Task(op.name, "attention", "attention", sizes, share, cp, (op.queries, op.keys))
        backward = forward._replace(
            name=f"{op.name}_backward", repeats=ATTENTION_BACKWARD * share, launches=2 * cp
        )
        ring = []
        if cp > 1:
            size = 2 * op.batch * seq_len * op.kv_heads * head_dim * job.itemsize
            self._add(collective_task(job, "all_gather", "ring", "cp", size, cp - 1))
            names = "all_gather", "reduce_scatter"
            ring = [collective_task(job, name, "ring", "cp", size, (cp - 1) / 2) for name in names]
        self._add(forward, *ring, backward)
        if op.gathered:
            # Queries share no block of keys, so each reads its own, and adds to their fp32
            # gradients.
            entries = op.batch * op.queries * op.gathered
            gather = streaming_task("gather_keys", "streaming", entries * job.itemsize)
            scatter = streaming_task("scatter_keys", "streaming", entries * (job.itemsize + 8))
            self._add(gather._replace(launches=0), scatter._replace(launches=0))

    def _unfused_attention(self, op: Scores) -> None:
        """Every score is computed and stored, whatever the mask."""
        job = self.job
        seq_len = job.training.seq_len
        batch = op.batch * op.heads
        rows = batch * seq_len
        scores = Matmul("scores", batch, seq_len, seq_len, op.qk_dim)
        self._matmul(scores, job.base_precision, "score_matmuls")
        self._rowwise("softmax", "softmax", rows, seq_len, job.itemsize, "scores")
        # Dropout, and unless they are fused into the softmax, the scale and the mask.
        # Megatron's fused kernel refuses other shapes, which then also pass through fp32.
        wants_fused = job.training.attention == "fused-softmax"
        is_refused = wants_fused and job.itemsize == 2 and (batch % 4 or seq_len > 4096)
        passes = 15 if is_refused else 2.5 if wants_fused else 5
        self._elementwise("mask", rows, seq_len, passes, "scores")
        values = Matmul("values", batch, seq_len, op.v_dim, seq_len)
        self._matmul(values, job.base_precision, "score_matmuls")
        self._elementwise("transpose", rows, (op.qk_dim + op.v_dim) / 2, 8)


def layer_tasks(job: TrainingJob, layer: Layer) -> LayerTasks:
    ops = layer.ops(job.shape)
    lowered = _Lowering(job, ops)
    if parts := job.parallel.recomputed:
        recomputed = _Lowering(job, list(compress(ops, recomputed_ops(ops, parts)))).forward
    else:
        recomputed = _recomputed(job, lowered.forward)
    recomputed = recomputed if job.trains else []
    return LayerTasks(lowered.forward, recomputed + lowered.backward)


def end_tasks(job: TrainingJob) -> tuple[LayerTasks, LayerTasks]:
    """Return the tasks before the first layer, and those after the last, with the loss."""
    model = job.model
    first = _Lowering(job, model.input_ops(job.shape))
    last = _Lowering(job, model.output_ops(job.shape) * model.predictions)
    return LayerTasks(first.forward, first.backward), LayerTasks(last.forward, last.backward)


def _recomputed(job: TrainingJob, forward: list[Task]) -> list[Task]:
    """Return the part of a layer's forward pass that runs again."""
    software = job.software
    if job.parallel.recompute == "none":
        return []
    if job.parallel.recompute == "full":
        last = next((task for task in reversed(forward) if task.kind == "matmul"), None)
        # Experts' outputs are needed, unless their weights were applied before the last matmul.
        is_unread = last and (last.category != "experts" or software.saves_memory)
        if not (software.stops_recompute_early and last and is_unread):
            return forward
        # The backward pass reads neither the result of the last matmul nor its sum over ranks.
        end = len(forward) - forward[::-1].index(last) - 1
        return forward[:end] + [task for task in forward[end:] if task.category == "streaming"]
    if not software.recomputes_matmuls:
        return [task for task in forward if task.category in _ATTENTION_CATEGORIES]
    # Every other matmul is kept, with its collective. That is priced as half of each.
    halved = ("matmul", "scans", "experts", "casts", "exchange", "dispatch")
    return [
        _halve(task) if task.category in halved else task
        for task in forward
        if task.category not in ("attention", "ring")
    ]


def _halve(task: Task) -> Task:
    launches = task.launches / 2 if task.kind == "collective" else task.launches
    return task._replace(repeats=task.repeats / 2, launches=launches)
