"""What a step trains, and how it is spread over devices."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Literal, get_args

from steplens.cluster._transformers.software import SOFTWARE, Software
from steplens.core.checks import check_choice, check_counts, check_type
from steplens.core.errors import SteplensError
from steplens.core.training import Precision, Recompute, Schedule
from steplens.costs.kernels import WIDTHS
from steplens.models.transformer import Transformer

Attention = Literal["flash", "fused-softmax", "eager"]
Passes = Literal["forward", "backward", "step"]


@dataclass(frozen=True, kw_only=True)
class Training:
    """What stays the same whichever way a step is spread. The optimizer is Adam."""

    seq_len: int
    global_batch: int
    """Sequences in a step."""
    precision: Precision = "bf16"
    """With fp8, only the linear layers of the blocks use it; the rest is bf16."""
    attention: Attention = "flash"
    software: str = "megatron"
    overlap: bool = True
    """Data-parallel communication runs beside computation."""
    passes: Passes = "step"
    """How far it goes: `backward` stops before the optimizer."""

    def __post_init__(self) -> None:
        check_counts(seq_len=self.seq_len, global_batch=self.global_batch)
        check_choice("precision", self.precision, get_args(Precision))
        check_choice("attention", self.attention, get_args(Attention))
        check_choice("software", self.software, SOFTWARE)
        check_choice("passes", self.passes, get_args(Passes))


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """From neighbouring devices outwards, the axes are tp, cp, dp and pp."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    """Experts are spread over this many of the dp × cp ranks, so it adds no devices."""
    zero: int = 0
    """Over dp × cp, 1 shards the optimizer, 2 also gradients, and 3 also weights."""
    micro_batch: int = 1
    recompute: Recompute = "none"
    schedule: Schedule = "1f1b"
    chunks: int = 1
    """Under the interleaved schedule, the pieces of the model on each device."""
    sequence_parallel: bool = True
    async_tp: bool = False

    def __post_init__(self) -> None:
        check_counts(dp=self.dp, tp=self.tp, pp=self.pp, cp=self.cp, ep=self.ep)
        check_counts(micro_batch=self.micro_batch, chunks=self.chunks)
        check_choice("zero", self.zero, range(4))
        check_choice("recompute", self.recompute, get_args(Recompute))
        check_choice("schedule", self.schedule, get_args(Schedule))

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp


@dataclass(frozen=True)
class Job:
    model: Transformer
    training: Training
    split: Parallelism

    def __post_init__(self) -> None:
        check_type("model", self.model, Transformer, "pass Transformer.from_config(PATH)")
        check_type("training", self.training, Training, "pass Training(seq_len=, global_batch=)")
        check_type("parallelism", self.split, Parallelism, "pass one such as Parallelism(dp=8)")

    @cached_property
    def software(self) -> Software:
        own = SOFTWARE[self.training.software]
        if self.width == 4:
            return replace(
                own, weight_bytes=4, gradient_bytes=4, optimizer_bytes=8, reduced_bytes=4
            )
        # With loss scaling, gradients are summed in fp16.
        return replace(own, reduced_bytes=2) if self.training.precision == "fp16" else own

    @property
    def width(self) -> int:
        """Bytes in an element of an activation."""
        return max(WIDTHS[self.training.precision], 2)

    @property
    def wide_precision(self) -> str:
        """Of all but the linear layers of the blocks."""
        return "bf16" if self.training.precision == "fp8" else self.training.precision

    @property
    def replicas(self) -> int:
        """The ranks that have the same weights outside routed experts."""
        return self.split.dp * self.split.cp

    @property
    def micro_batches(self) -> int:
        return self.training.global_batch // (self.split.dp * self.split.micro_batch)

    @property
    def shards_gradients(self) -> bool:
        """Whether each micro-batch's gradients are reduced into shards."""
        return self.split.zero >= 2 and not (self.software.defers_in_pipeline and self.split.pp > 1)

    @property
    def scatters_gradients(self) -> bool:
        """Whether a rank gets the sum of its own shard of the gradients, and not of all."""
        return self.shards_gradients or (self.split.zero > 0 and self.software.scatters_gradients)

    @property
    def drops_gathered(self) -> bool:
        """At stage 2, FSDP keeps the gathered weights only until the end of each backward pass."""
        return self.shards_gradients and self.software.weight_bytes > self.width

    @property
    def sums_tables(self) -> bool:
        """Whether the two ends of a pipeline add up the gradients of one tied table."""
        return self.model.tied and self.model.lm_head and self.split.pp > 1

    @property
    def fuses_gate(self) -> bool:
        return self.software.fused and self.software.fuses_gate

    @property
    def tokens(self) -> int:
        """Of one micro-batch, on one device."""
        return self.split.micro_batch * self.training.seq_len // self.split.cp

    @property
    def hidden_bytes(self) -> int:
        """Of the tensor between layers, gathered from the tensor-parallel ranks."""
        return self.tokens * self.model.hidden * self.width

    @property
    def residual_bytes(self) -> float:
        """Of that tensor, on one device."""
        return self.hidden_bytes / (self.split.tp if self.split.sequence_parallel else 1)

    @property
    def table_parameters(self) -> float:
        return self.model.vocab * self.model.hidden / self.split.tp

    def layer_parameters(self) -> tuple[float, float]:
        """Outside and inside routed experts, on one device before ZeRO shards them."""
        model, split = self.model, self.split
        return model._dense_per_layer(split.tp), model._experts_per_layer() / split.tp / split.ep

    def shard_of(self, dense: float, routed: float) -> float:
        """One rank's part of such parameters under ZeRO. An expert has fewer replicas."""
        return (dense + routed * self.split.ep) / self.replicas

    def updated(self, dense: float, routed: float) -> float:
        """How many of such parameters one rank's optimizer updates."""
        return self.shard_of(dense, routed) if self.split.zero else dense + routed

    def warm_up(self, stage: int) -> int:
        """The forward passes of a chunk that a stage runs before it starts to alternate."""
        split, total = self.split, self.micro_batches * self.split.chunks
        if split.schedule == "gpipe" and split.pp > 1:
            return total
        later = split.pp - stage - 1
        return min(2 * later + (split.chunks - 1) * split.pp if split.chunks > 1 else later, total)

    def stage_layers(self) -> list[int]:
        """How many layers each pipeline stage has."""
        model, stages = self.model, self.split.pp
        if not self.software.balances_stages or self.split.chunks > 1:
            return [model.layers // stages + (at < model.layers % stages) for at in range(stages)]
        # A stage closes with the layer that brings it to its share of the weights.
        head = model.lm_head * model.vocab * model.hidden / model._dense_per_layer()
        share, ends = (model.layers + head) / stages, [0]
        for at in range(1, stages):
            ends.append(min(max(ceil(at * share), ends[-1] + 1), model.layers))
        return [end - start for start, end in zip(ends, [*ends[1:], model.layers], strict=True)]

    def chunk_layers(self) -> list[int]:
        """How many layers each chunk has, along the model."""
        stages, chunks = self.stage_layers(), self.split.chunks
        return [n // chunks + (at < n % chunks) for at in range(chunks) for n in stages]

    def end_stages(self) -> list[tuple[int, int]]:
        """The first and the last stage, with their layers. One of them needs the most memory."""
        layers = self.stage_layers()
        return [(0, layers[0]), (self.split.pp - 1, layers[-1])]

    def objection(self) -> str | None:
        """Why the job cannot be split this way."""
        model, split, batch = self.model, self.split, self.training.global_batch
        if model.heads % split.tp:
            return f"tp {split.tp} does not divide {model.heads} heads"
        if model.kv_heads % split.tp and split.tp % model.kv_heads:
            return f"tp {split.tp} does not suit {model.kv_heads} key-value heads"
        if batch % (split.dp * split.micro_batch):
            return (
                f"dp {split.dp} × micro-batch {split.micro_batch} does not divide a batch of "
                f"{batch} sequences"
            )
        if split.cp > 1 and self.training.seq_len % (2 * split.cp):
            return f"2 × cp {split.cp} does not divide {self.training.seq_len} tokens"
        if split.cp > 1 and self.training.attention != "flash":
            return "context parallelism needs flash attention"
        if split.ep > 1 and not model.experts:
            return f"ep {split.ep} needs a mixture of experts"
        if model.experts % split.ep:
            return f"ep {split.ep} does not divide {model.experts} experts"
        if self.replicas % split.ep:
            return f"ep {split.ep} does not divide dp × cp, which is {self.replicas}"
        if (split.schedule == "interleaved") != (split.chunks > 1):
            return "the interleaved schedule, and no other, takes 2 or more chunks"
        if split.chunks > 1 and (split.pp == 1 or self.micro_batches % split.pp):
            return "interleaving needs a pipeline, and a multiple of pp micro-batches"
        if split.pp * split.chunks > model.layers + 2 and not self.software.balances_stages:
            return f"{split.pp * split.chunks} stages are too many for {model.layers} layers"
        return None


def feasible_job(model: Transformer, training: Training, parallelism: Parallelism | None) -> Job:
    """By default on one device."""
    job = Job(model, training, parallelism or Parallelism())
    if objection := job.objection():
        raise SteplensError(f"{objection}; change the parallelism")
    return job
