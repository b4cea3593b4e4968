"""What each training stack keeps in memory and runs. Its speeds are among the fitted constants."""

from dataclasses import replace

from steplens.core.records import dataclass


@dataclass(frozen=True)
class FineTuningProfile:
    """How a stack that runs a model's own PyTorch code on whole replicas stores its tensors."""

    quantized_bytes: float = 0.5 + 4 / 64
    """The bytes of a 4-bit weight with its share of a scale: NF4 has one fp32 for 64 weights."""
    wide_adapters: bool = False
    """Adapters are fp32 beside a 16-bit model, so each makes an fp32 copy of its input."""
    upcasts_unquantized: bool = False
    """Under QLoRA the other weights become fp32, as in PEFT's preparation for k-bit training."""
    keeps_quantized_inputs: bool = False
    """A 4-bit layer holds its input, which no gradient needs, until the next micro-batch ends."""
    adapter_dropout: bool = False
    """Each adapter drops out its input, and so keeps a copy and a mask."""
    master_weights: bool = False
    """The model is 16-bit, and the optimizer steps on fp32 copies, as DeepSpeed's does."""
    expands_kv: bool = False
    """Keys and values are copied for every head before attention."""
    compiled: bool = False
    """Norms and activations keep their 16-bit inputs, and nothing that can be made from those."""


@dataclass(frozen=True)
class SoftwareProfile:
    weight_bytes: float
    """This and the next three are bytes per parameter, when training in 16 bits or fewer."""
    gradient_bytes: float
    optimizer_bytes: float
    reduced_bytes: float
    zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    """The ZeRO stages that the planner tries."""
    fused: bool = True
    """Norms, rotations and activations are one kernel each."""
    keeps_gradients: bool = True
    """The gradients' memory is held from step to step."""
    balances_stages: bool = False
    """The stage with the output layer gets fewer other layers, and a stage may have none."""
    spells_out_stages: bool = False
    """Where the layers do not divide evenly, the last stage's share allows for the output layer."""
    waits_in_pipeline: bool = False
    """In a pipeline, each tensor-parallel collective holds the host for longer with each rank."""
    tunes_attention: bool = False
    """It has attention kernels for each generation, where others run FlashAttention-2 on all."""
    recomputes_matmuls: bool = False
    """Selective recomputation redoes every other matmul, where otherwise it redoes attention."""
    fuses_gate: bool = True
    """Its fused kernels include the one for a gated activation."""
    regathers_inputs: bool = False
    """Under sequence parallelism it keeps a matmul's input in shards, and gathers it again."""
    holds_gathered: bool = False
    """Some of those gathered tensors stay in the allocator nonetheless."""
    narrow_gradients: bool = False
    """A backward pass leaves 16-bit gradients, which are then added to the wide ones."""
    copies_to_buckets: bool = True
    """Without ZeRO, gradients are reduced in a copy, as DistributedDataParallel does."""
    saves_memory: bool = False
    """It saves the inputs of fp8 matmuls in fp8, no expert's output, and one fp32 set of logits."""
    stops_recompute_early: bool = False
    """Full recomputation ends before a layer's last matmul, as PyTorch's non-reentrant one does."""
    reduce_scatters: bool = True
    """Under ZeRO 1 a rank gets the sum of its own shard only, and not of all."""
    defers_in_pipeline: bool = False
    """In a pipeline, sharded gradients stay whole until the last micro-batch."""
    gathers_layers: bool = True
    """ZeRO gathers and reduces a whole layer at a time, where a compiler goes weight by weight."""
    overlaps_tp: bool = False
    """In a dense model, the planner has it run tensor-parallel collectives beside the matmuls."""
    is_current: bool = False
    """Its speeds start from those that `scripts/fit_jobs.py` fits to stacks of 2024 and later."""
    fine_tuning: FineTuningProfile | None = None
    """If set, it trains adapters too, and its memory is followed through the step."""


_MIXED = SoftwareProfile(2, 4, 12, 4, regathers_inputs=True)
_FSDP = SoftwareProfile(4, 4, 8, 2, zero_stages=(2, 3), stops_recompute_early=True)
_TORCHTITAN = replace(_FSDP, reduced_bytes=4, recomputes_matmuls=True, defers_in_pipeline=True)
_PYTORCH = SoftwareProfile(2, 2, 8, 2, (0, 3), fused=False, stops_recompute_early=True)
_PEFT = FineTuningProfile(wide_adapters=True, upcasts_unquantized=True)
# Its scales are quantized too.
_TORCHTUNE = FineTuningProfile(quantized_bytes=0.5 + 1 / 64 + 2 / 64 / 256, expands_kv=True)
_LITGPT = FineTuningProfile(keeps_quantized_inputs=True, adapter_dropout=True, expands_kv=True)
_MEGATRON = replace(_MIXED, tunes_attention=True, copies_to_buckets=False, saves_memory=True)
_TUNED_FSDP = replace(_FSDP, tunes_attention=True, saves_memory=True, is_current=True)
SOFTWARE_PROFILES = {
    "megatron": _MEGATRON,
    "megatron-core": replace(
        _MEGATRON, zero_stages=(1, 2, 3), spells_out_stages=True, overlaps_tp=True, is_current=True
    ),
    "fsdp-compiled": replace(_FSDP, is_current=True),
    "automodel": replace(_TUNED_FSDP, weight_bytes=2, gradient_bytes=2, defers_in_pipeline=True),
    "maxtext": replace(_TUNED_FSDP, zero_stages=(3,), gathers_layers=False),
    "nanotron": replace(
        _MIXED,
        zero_stages=(0, 1),
        balances_stages=True,
        waits_in_pipeline=True,
        fuses_gate=False,
        holds_gathered=True,
        narrow_gradients=True,
        reduce_scatters=False,
    ),
    "fsdp": _FSDP,
    "torchtitan": replace(_TORCHTITAN, fused=False),
    "torchtitan-compiled": _TORCHTITAN,
    "eager": SoftwareProfile(2, 2, 4, 2, fused=False, keeps_gradients=False),
    "transformers": replace(_PYTORCH, fine_tuning=_PEFT),
    "deepspeed": replace(
        _PYTORCH,
        zero_stages=(2, 3),
        fine_tuning=FineTuningProfile(master_weights=True),
    ),
    "torchtune": replace(_PYTORCH, fine_tuning=_TORCHTUNE),
    "torchtune-compiled": replace(
        _PYTORCH, fused=True, fine_tuning=replace(_TORCHTUNE, compiled=True)
    ),
    "litgpt": replace(_PYTORCH, fine_tuning=_LITGPT),
}
