"""What a step trains, and how it is spread over devices."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil
from typing import Literal, get_args

from steplens.cluster._planner.recomputation import LAYER_PARTS
from steplens.core.errors import SteplensError, check_choice, check_counts, check_type
from steplens.core.training import Method, Offload, Optimizer, Precision, Recompute, Schedule
from steplens.costs.software import SOFTWARE_PROFILES, SoftwareProfile
from steplens.models.adapters import ALL_LINEAR, Adapters, adapter_parameters, find_adapters
from steplens.models.ops import PassShape, Weight
from steplens.models.spec import ModelSpec

Attention = Literal["flash", "fused-softmax", "eager"]
Passes = Literal["forward", "backward", "step"]
# Adam's two moments. In 8 bits, each block of 256 also has an fp32 scale.
MOMENT_BYTES = {"adamw": 8.0, "adamw-bf16": 4.0, "adamw-8bit": 2 + 8 / 256}
_WIDE = ("fp32", "tf32")
_NARROW = {"fp8": "fp8", "mxfp8": "fp8", "nvfp4": "fp4"}
FINE_TUNING_SOFTWARE = [name for name, own in SOFTWARE_PROFILES.items() if own.fine_tuning]


@dataclass(frozen=True, kw_only=True)
class Training:
    """The settings that stay the same in every layout of a step. The optimizer is Adam."""

    seq_len: int
    global_batch: int
    """The number of sequences in a step."""
    precision: Precision = "bf16"
    """Below 16 bits, only the linear layers of the blocks use it; the rest is bf16."""
    attention: Attention = "flash"
    software: str = ""
    """By default `megatron`, or `transformers` for adapters."""
    overlap: bool = True
    """Data-parallel communication runs beside computation."""
    passes: Passes = "step"
    """How far the step goes: `backward` stops before the optimizer."""
    method: Method = "full"
    lora_rank: int = 16
    lora_targets: tuple[str, ...] = (ALL_LINEAR,)
    optimizer: Optimizer = "adamw"
    """`adamw` keeps its moments in fp32, and the others in 16 or 8 bits."""
    bf16_gradients: bool = False
    """In a current stack, gradients are kept and summed in 16 bits, as in vendors' benchmarks."""
    optimizer_in_backward: bool = False
    """Each weight is updated as soon as it has its gradient, which is then freed."""
    chunked_loss: bool = False
    """The loss is taken of a part of the tokens at a time."""
    offload: tuple[Offload, ...] = ()
    """What is kept in the host's memory while it is not in use."""
    cuda_graphs: bool = False
    """Most of a layer's kernels are replayed from graphs."""
    fused_experts: bool = False
    """The experts' activation and casts are fused into their grouped matmuls."""
    tuned_attention: bool | None = None
    """False for FlashAttention-2 on any device. By default, as the software usually runs."""

    @property
    def profile(self) -> str:
        """The name of its software's profile. With flash attention, Megatron is today's."""
        is_core = self.software == "megatron" and self.attention == "flash"
        return "megatron-core" if is_core else self.software

    @property
    def narrows_gradients(self) -> bool:
        """Whoever narrows Adam's moments also keeps the gradients in 16 bits."""
        return (self.bf16_gradients or self.optimizer != "adamw") and self.precision not in _WIDE

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        default = "megatron" if self.method == "full" else "transformers"
        object.__setattr__(self, "software", self.software or default)
        for name in ("lora_targets", "offload"):
            check_type(name, getattr(self, name), tuple | list, "pass a tuple of names")
            object.__setattr__(self, name, tuple(map(str, getattr(self, name))))
        for part in self.offload:
            check_choice("offload", part, get_args(Offload))
        check_counts(lora_rank=self.lora_rank, lora_targets=len(self.lora_targets))
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        check_counts(seq_len=self.seq_len, global_batch=self.global_batch)
        check_choice("precision", self.precision, get_args(Precision))
        check_choice("attention", self.attention, get_args(Attention))
        check_choice("software", self.software, SOFTWARE_PROFILES)
        check_choice("passes", self.passes, get_args(Passes))
        if SOFTWARE_PROFILES[self.software].fine_tuning:
            check_choice("precision", self.precision, ("bf16", "fp16", "tf32", "fp32"))
            return
        needs = {
            self.method: self.method != "full",
            "an optimizer in the backward pass": self.optimizer_in_backward,
            "offloading parameters": "parameters" in self.offload,
        }
        for feature in (name for name, is_used in needs.items() if is_used):
            raise SteplensError(
                f"{feature} is not modelled for {self.software}; as the software, choose one of "
                f"{', '.join(FINE_TUNING_SOFTWARE)}"
            )


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The layout of a step. From neighbouring devices outwards, its axes are tp, cp, dp and pp."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    """Experts are spread over this many ranks of a pipeline stage, so it adds no devices."""
    zero: int = 0
    """Over dp × cp, 1 shards the optimizer, 2 also gradients, and 3 also weights."""
    micro_batch: int = 1
    recompute: Recompute = "none"
    schedule: Schedule = "1f1b"
    chunks: int = 1
    """Under the interleaved schedule, the number of pieces of the model on each device."""
    sequence_parallel: bool = True
    async_tp: bool = False
    expert_tp: int | None = None
    """The ranks that one expert is cut over, by default `tp`. With 1, `ep` folds over `tp` too."""
    async_ep: bool = False
    """The experts' all-to-alls run beside another micro-batch's computation."""
    shard_group: int | None = None
    """If set, ZeRO shards within groups of this many of the dp × cp ranks, as HSDP does."""
    recomputed: tuple[str, ...] = ()
    """With `selective`, the parts of a layer that run again, in place of the software's choice."""
    stage_layers: tuple[int, ...] = ()
    """The layers in each pipeline stage, in place of the software's choice."""

    def __post_init__(self) -> None:
        check_type("stage_layers", self.stage_layers, tuple, "pass a count for each stage")
        for layers in self.stage_layers:
            check_counts(0, stage_layers=layers)
        for name in ("expert_tp", "shard_group"):
            check_counts(**{name: 1 if getattr(self, name) is None else getattr(self, name)})
        for part in self.recomputed:
            check_choice("recomputed", part, LAYER_PARTS)
        check_counts(dp=self.dp, tp=self.tp, pp=self.pp, cp=self.cp, ep=self.ep)
        check_counts(micro_batch=self.micro_batch, chunks=self.chunks)
        check_choice("zero", self.zero, range(4))
        check_choice("recompute", self.recompute, get_args(Recompute))
        check_choice("schedule", self.schedule, get_args(Schedule))

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp


def split_error(model: ModelSpec, tp: int, ep: int) -> str | None:
    """Say why the model's heads or experts cannot be split so, or return None if they can."""
    if model.heads % tp:
        return f"tp {tp} does not divide {model.heads} heads"
    for kv_heads in model.kv_heads:
        if kv_heads % tp and tp % kv_heads:
            return f"tp {tp} does not suit {kv_heads} key-value heads"
    if ep > 1 and not model.experts:
        return f"ep {ep} needs a mixture of experts"
    if model.experts % ep:
        return f"ep {ep} does not divide {model.experts} experts"
    return None


def local_parameters(
    weights: Iterable[Weight], tp: int, ep: int = 1, expert_tp: int = 0
) -> tuple[float, float]:
    """Count those outside and inside routed experts on one device, before ZeRO shards them."""
    dense = routed = 0.0
    for weight in weights:
        if weight.experts:
            routed += weight.parameters / weight.shards(expert_tp or tp) / ep
        else:
            # Norms are too small for their copies to matter, and towers are split like layers.
            is_spread = weight.kind in ("vector", "idle")
            dense += weight.parameters / (tp if is_spread else weight.shards(tp))
    return dense, routed


@lru_cache(maxsize=256)
def _mean_layer_parameters(
    model: ModelSpec, tp: int, ep: int, expert_tp: int = 0
) -> tuple[float, float]:
    dense = routed = 0.0
    for layer, count in model.layer_counts.items():
        own_dense, own_routed = local_parameters(layer.weights, tp, ep, expert_tp)
        dense += count * own_dense
        routed += count * own_routed
    return dense / len(model.layers), routed / len(model.layers)


@lru_cache(maxsize=256)
def largest_weight(model: ModelSpec, tp: int, ep: int, expert_tp: int) -> float:
    """Count the parameters of the largest weight of a layer, on one device."""
    weights = (weight for layer in model.layer_counts for weight in layer.weights)
    return max(sum(local_parameters([weight], tp, ep, expert_tp)) for weight in weights)


@lru_cache(maxsize=256)
def _end_parameters(model: ModelSpec, tp: int) -> tuple[float, float]:
    first, _ = local_parameters(model.input_weights, tp)
    last, _ = local_parameters(model.output_weights, tp)
    return first, last


def _dealt(layers: int, stages: int) -> list[int]:
    return [layers // stages + (i < layers % stages) for i in range(stages)]


@lru_cache(maxsize=1024)
def _last_stage_layers(model: ModelSpec, seq_len: int, stages: int, chunks: int) -> int:
    """Return the layers beside the output layer that leave the busiest stage with least to do."""
    layers = len(model.layers)
    head_flops = 6 * model.lm_head * model.predictions * model.embedding.parameters
    head = layers * head_flops / (model.flops_per_token(seq_len) - head_flops)

    def busiest(last: int) -> float:
        return max(ceil((layers - last) / (stages - 1)), last + head)

    # Only the last chunk may be without a layer.
    even = layers // stages
    return min(range(even, min(chunks - 1, even) - 1, -1), key=busiest)


@lru_cache(maxsize=64)
def _software(training: Training, trained_share: float) -> SoftwareProfile:
    own = SOFTWARE_PROFILES[training.profile]
    if training.precision in _WIDE:
        own = replace(own, weight_bytes=4, gradient_bytes=4, optimizer_bytes=8, reduced_bytes=4)
    elif training.precision == "fp16":
        # With loss scaling, gradients are summed in fp16.
        own = replace(own, reduced_bytes=2)
    if training.tuned_attention is not None:
        own = replace(own, tunes_attention=training.tuned_attention)
    if training.narrows_gradients and own.is_current:
        own = replace(own, gradient_bytes=2, reduced_bytes=2)
    state = own.optimizer_bytes
    # What lies beyond the two moments is a copy of the weights.
    state += min(MOMENT_BYTES[training.optimizer], state) - min(MOMENT_BYTES["adamw"], state)
    return replace(
        own,
        gradient_bytes=own.gradient_bytes * trained_share,
        optimizer_bytes=state * trained_share,
        reduced_bytes=own.reduced_bytes * trained_share,
    )


@dataclass(frozen=True)
class TrainingJob:
    """A model, its training settings and one layout, with the sizes that follow from them."""

    model: ModelSpec
    training: Training
    parallel: Parallelism

    def __post_init__(self) -> None:
        check_type("model", self.model, ModelSpec, "pass ModelSpec.from_config(PATH)")
        check_type("training", self.training, Training, "pass Training(seq_len=, global_batch=)")
        check_type("parallelism", self.parallel, Parallelism, "pass one such as Parallelism(dp=8)")

    @cached_property
    def software(self) -> SoftwareProfile:
        """The stack's profile. Its bytes are for the mean parameter, trained or frozen."""
        return _software(self.training, self.trained_share)

    @property
    def adapters(self) -> Adapters | None:
        training = self.training
        if training.method == "full":
            return None
        return find_adapters(self.model, training.lora_rank, training.lora_targets)

    @property
    def trained_parameters(self) -> int:
        adapters = self.adapters
        return adapter_parameters(self.model, adapters) if adapters else self.model.parameters

    @property
    def trained_share(self) -> float:
        return self.trained_parameters / self.model.parameters if self.adapters else 1

    @property
    def update_bytes(self) -> float:
        """The bytes that Adam reads and writes for the mean parameter."""
        own = self.software
        weight = own.weight_bytes * self.trained_share
        return 2 * (weight + own.gradient_bytes + own.optimizer_bytes)

    @property
    def gathered_bytes(self) -> float:
        """The bytes of a weight that ZeRO gathers."""
        profile = self.software.fine_tuning
        is_quantized = self.training.method == "qlora"
        return profile.quantized_bytes if profile and is_quantized else self.itemsize

    @property
    def trains(self) -> bool:
        return self.training.passes != "forward"

    @property
    def itemsize(self) -> int:
        """The bytes in one element of an activation."""
        return 4 if self.training.precision in _WIDE else 2

    @property
    def base_precision(self) -> str:
        """The precision of everything but the linear layers of the blocks."""
        return "bf16" if self.training.precision in _NARROW else self.training.precision

    @property
    def matmul_precision(self) -> str:
        """The precision of a data sheet that the linear layers of the blocks run in."""
        return _NARROW.get(self.training.precision, self.training.precision)

    @property
    def expert_tp(self) -> int:
        return self.parallel.expert_tp or self.parallel.tp

    @property
    def split(self) -> tuple[int, int, int]:
        """The degrees of tensor parallelism, of expert parallelism, and within an expert."""
        return self.parallel.tp, self.parallel.ep, self.expert_tp

    @property
    def expert_replicas(self) -> int:
        """The number of ranks that have the same experts."""
        return self.replicas * self.parallel.tp // (self.parallel.ep * self.expert_tp)

    @property
    def shards(self) -> tuple[int, int]:
        """The ranks over which ZeRO shards what is outside and inside routed experts."""
        group = self.parallel.shard_group or self.replicas
        return group, max(self.expert_replicas * group // self.replicas, 1)

    @property
    def replicas(self) -> int:
        """The number of ranks that have the same weights outside routed experts."""
        return self.parallel.dp * self.parallel.cp

    @property
    def micro_batches(self) -> int:
        return self.training.global_batch // (self.parallel.dp * self.parallel.micro_batch)

    @property
    def shards_gradients(self) -> bool:
        """Whether each micro-batch's gradients are reduced into shards."""
        is_deferred = self.software.defers_in_pipeline and self.parallel.pp > 1
        return self.parallel.zero >= 2 and not is_deferred

    @property
    def scatters_gradients(self) -> bool:
        """Whether a rank gets the sum of its own shard of the gradients, and not of all."""
        return self.shards_gradients or (self.parallel.zero > 0 and self.software.reduce_scatters)

    @property
    def reshards_after_backward(self) -> bool:
        """Whether the gathered weights are dropped after each backward pass, as FSDP does."""
        return self.shards_gradients and self.software.weight_bytes > self.itemsize

    @property
    def syncs_tied_embeddings(self) -> bool:
        """Whether both ends of a pipeline have the embedding, and add up its gradients.

        The last one needs it as a tied output layer, or to embed the further tokens it predicts.
        """
        is_shared = (self.model.tied and self.model.lm_head) or self.model.predictions > 1
        return is_shared and self.parallel.pp > 1

    @property
    def fuses_gate(self) -> bool:
        return self.software.fused and self.software.fuses_gate

    @property
    def tokens(self) -> int:
        """The tokens of one micro-batch on one device."""
        return self.parallel.micro_batch * self.training.seq_len // self.parallel.cp

    @property
    def hidden_bytes(self) -> int:
        """The size of the tensor between layers, gathered from the tensor-parallel ranks."""
        return self.tokens * self.model.hidden * self.itemsize

    @property
    def residual_bytes(self) -> float:
        """The size of a layer's input on one device, with all its residual streams."""
        return self.p2p_bytes * (1 if self.parallel.sequence_parallel else self.parallel.tp)

    @property
    def p2p_bytes(self) -> float:
        """What one device sends to the next pipeline stage."""
        return self.hidden_bytes * self.model.layers[0].streams / self.parallel.tp

    @cached_property
    def shape(self) -> PassShape:
        """What a layer is given in one micro-batch."""
        parallel = self.parallel
        axes = parallel.tp, parallel.ep, parallel.cp, parallel.sequence_parallel
        return PassShape(parallel.micro_batch, self.training.seq_len, 0, *axes, self.expert_tp)

    @property
    def embedding_parameters(self) -> float:
        """Those of the table of tokens on one device."""
        return self.model.embedding.parameters / self.parallel.tp

    def end_parameters(self) -> tuple[float, float]:
        """Count those before the first layer and after the last, on one device."""
        first, last = _end_parameters(self.model, self.parallel.tp)
        return first, last + self.syncs_tied_embeddings * self.embedding_parameters

    def layer_parameters(self) -> tuple[float, float]:
        """Count those outside and inside routed experts in the mean layer, on one device."""
        return _mean_layer_parameters(self.model, *self.split)

    def zero_shard(self, dense: float, routed: float) -> float:
        """Return one rank's share of such parameters under ZeRO. An expert has fewer replicas."""
        shards, expert_shards = self.shards
        return dense / shards + routed / expert_shards

    def optimizer_parameters(self, dense: float, routed: float) -> float:
        """Return how many of such parameters one rank's optimizer updates."""
        return self.zero_shard(dense, routed) if self.parallel.zero else dense + routed

    def warmup_passes(self, stage: int) -> int:
        """Count the forward passes of chunks that a stage runs before it starts to alternate."""
        pp = self.parallel.pp
        chunks = self.parallel.chunks
        total = self.micro_batches * chunks
        if self.parallel.schedule == "gpipe" and pp > 1:
            return total
        later = pp - stage - 1
        return min(2 * later + (chunks - 1) * pp if chunks > 1 else later, total)

    def stage_layers(self) -> list[int]:
        """Return the number of layers in each pipeline stage."""
        model = self.model
        stages = self.parallel.pp
        if self.parallel.stage_layers:
            return list(self.parallel.stage_layers)
        is_uneven = len(model.layers) % (stages * self.parallel.chunks)
        if self.software.spells_out_stages and is_uneven and stages > 1:
            last = _last_stage_layers(model, self.training.seq_len, stages, self.parallel.chunks)
            return [*_dealt(len(model.layers) - last, stages - 1), last]
        if not self.software.balances_stages or self.parallel.chunks > 1:
            return _dealt(len(model.layers), stages)
        # A stage closes with the layer that brings it to its share of the weights.
        head = model.lm_head * model.embedding.parameters / _mean_layer_parameters(model, 1, 1)[0]
        share = (len(model.layers) + head) / stages
        ends = [0]
        for i in range(1, stages):
            ends.append(min(max(ceil(i * share), ends[-1] + 1), len(model.layers)))
        return [
            end - start for start, end in zip(ends, [*ends[1:], len(model.layers)], strict=True)
        ]

    def chunk_layers(self) -> list[int]:
        """Return the number of layers in each chunk, in the model's order."""
        chunks = self.parallel.chunks
        return [n // chunks + (i < n % chunks) for i in range(chunks) for n in self.stage_layers()]

    def fullest_stages(self) -> list[tuple[int, int]]:
        """Return the stages that may need the most memory with their layers, first to last.

        One in the middle can only if it has more layers than the first.
        """
        first, *later = enumerate(self.stage_layers())
        middle = [stage for stage in later[:-1] if stage[1] > first[1]]
        return [first, *middle, later[-1] if later else first]

    def invalid_reason(self) -> str | None:
        """Say why the job cannot have this layout, or return None if it can."""
        model = self.model
        parallel = self.parallel
        batch = self.training.global_batch
        if self.software.fine_tuning and (reason := self._invalid_fine_tuning()):
            return reason
        if reason := split_error(model, parallel.tp, parallel.ep):
            return reason
        if batch % (parallel.dp * parallel.micro_batch):
            factors = f"dp {parallel.dp} × micro-batch {parallel.micro_batch}"
            return f"{factors} does not divide a batch of {batch} sequences"
        if parallel.cp > 1 and self.training.seq_len % (2 * parallel.cp):
            return f"2 × cp {parallel.cp} does not divide {self.training.seq_len} tokens"
        if parallel.cp > 1 and self.training.attention != "flash":
            return "context parallelism needs flash attention"
        if parallel.tp % self.expert_tp:
            return f"expert_tp {self.expert_tp} does not divide tp {parallel.tp}"
        if (ranks := self.replicas * parallel.tp // self.expert_tp) % parallel.ep:
            return f"ep {parallel.ep} does not divide dp × cp × tp / expert_tp, which is {ranks}"
        if self.expert_tp < parallel.tp and not parallel.sequence_parallel:
            return "experts that fold over tp need sequence parallelism"
        if self.replicas % (parallel.shard_group or 1):
            return f"shard_group {parallel.shard_group} does not divide dp × cp, {self.replicas}"
        if parallel.recomputed and parallel.recompute != "selective":
            return "only selective recomputation takes the parts that are recomputed"
        if (parallel.schedule == "interleaved") != (parallel.chunks > 1):
            return "the interleaved schedule, and no other, takes 2 or more chunks"
        if parallel.chunks > 1 and (parallel.pp == 1 or self.micro_batches % parallel.pp):
            return "interleaving needs a pipeline, and a multiple of pp micro-batches"
        pinned = parallel.stage_layers
        if pinned and (len(pinned), sum(pinned)) != (parallel.pp, len(model.layers)):
            return f"stage_layers does not deal {len(model.layers)} layers to {parallel.pp} stages"
        stages = parallel.pp * parallel.chunks
        if stages > len(model.layers) + 2 and not self.software.balances_stages:
            return f"{stages} stages are too many for {len(model.layers)} layers"
        return None

    def _invalid_fine_tuning(self) -> str | None:
        parallel = self.parallel
        if parallel.devices > parallel.dp or parallel.ep > 1:
            return f"{self.training.software} is modelled with data parallelism only"
        if parallel.recompute == "selective":
            return f"{self.training.software} recomputes whole layers or none"
        if self.training.optimizer_in_backward and self.micro_batches > 1:
            return "an optimizer in the backward pass cannot accumulate gradients"
        return None


def checked_job(
    model: ModelSpec, training: Training, parallelism: Parallelism | None
) -> TrainingJob:
    """Make a job, by default on one device, and raise if its layout is impossible."""
    job = TrainingJob(model, training, parallelism or Parallelism())
    if reason := job.invalid_reason():
        raise SteplensError(f"{reason}; change the parallelism")
    return job
