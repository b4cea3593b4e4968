"""A layout in the words of `steplens.sharding`, torchtitan and Megatron-LM."""

from dataclasses import dataclass
from math import gcd

from steplens.cluster._planner.job import Parallelism, Training, TrainingJob, checked_job
from steplens.models.spec import ModelSpec

_SCHEDULES = {"1f1b": "1F1B", "interleaved": "Interleaved1F1B", "gpipe": "GPipe"}
_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
_MEGATRON_PRECISIONS = {
    "bf16": ("--bf16",),
    "fp16": ("--fp16",),
    "fp8": ("--bf16", "--fp8-format=hybrid", "--fp8-recipe=tensorwise"),
    "mxfp8": ("--bf16", "--fp8-format=e4m3", "--fp8-recipe=mxfp8"),
    "nvfp4": ("--bf16", "--fp4-format=e2m1", "--fp4-recipe=nvfp4"),
}
# torchtitan's converters for linear layers and for experts. It has none for NVFP4 experts.
_TORCHTITAN_CONVERTERS = {
    "fp8": ("Float8LinearConverter", "Float8GroupedExpertsConverter"),
    "mxfp8": ("MXFP8LinearConverter", "MXFP8GroupedExpertsConverter"),
    "nvfp4": ("NVFP4LinearConverter",),
}
# Megatron's modules for selective recomputation, by the part of a layer that each redoes.
_MEGATRON_MODULES = {
    "norm": "layernorm",
    "latent_up": "mla_up_proj",
    "attention": "core_attn",
    "up": "mlp",
    "experts": "moe",
    "shared_experts": "shared_experts",
}


@dataclass(frozen=True)
class Recipe:
    """A layout as options of trainers. They leave out the model, the data and the schedule."""

    mesh: str
    layouts: dict[str, str]
    """The layout of each kind of tensor on one stage of `mesh`. A weight is [outputs, inputs]."""
    torchtitan: tuple[str, ...] | None
    """None if torchtitan lacks the layout or a setting, such as ZeRO 1 or fp16."""
    megatron: tuple[str, ...]
    """Empty for fine-tuning software."""
    transformers: tuple[str, ...] | None = None
    """For fine-tuning software, the options of transformers' `TrainingArguments`."""
    megatron_environment: tuple[str, ...] = ()
    """The variables that Megatron-LM's options need, each as `NAME=value`."""
    torchtitan_converters: tuple[str, ...] = ()
    """What its config must pass to `model_registry` for this precision, which has no option."""


def recipe(model: ModelSpec, training: Training, parallelism: Parallelism) -> Recipe:
    """Translate a layout into a mesh, tensor layouts, and options of torchtitan and Megatron-LM."""
    job = checked_job(model, training, parallelism)
    axes, experts = _mesh_axes(parallelism)
    mesh = ",".join(f"{name}={size}" for name, size in axes.items())
    layouts = _tensor_layouts(job, axes, experts)
    if job.software.fine_tuning:
        return Recipe(mesh, layouts, None, (), _transformers_options(job))
    megatron = _megatron_options(job) + _megatron_kernels(job) + _megatron_memory(job)
    torchtitan = _torchtitan_options(job)
    converters = _TORCHTITAN_CONVERTERS.get(training.precision, ()) if torchtitan else ()
    return Recipe(
        mesh,
        layouts,
        torchtitan,
        megatron,
        megatron_environment=_megatron_environment(job),
        torchtitan_converters=converters[: 2 if model.experts else 1],
    )


def _mesh_axes(parallel: Parallelism) -> tuple[dict[str, int], list[str]]:
    """Return the mesh, outermost axis first, and the axes that experts are spread over.

    Experts take the innermost ranks beyond `expert_tp`. An axis that they cut in two becomes two.
    """
    cut = parallel.expert_tp or parallel.tp
    folded = "tp" if cut == 1 else "tp_outer"
    sizes = {"tp": cut} if cut > 1 else {}
    remaining = parallel.ep
    experts: list[str] = []
    for name, size in ((folded, parallel.tp // cut), ("cp", parallel.cp), ("dp", parallel.dp)):
        inner = gcd(size, remaining)
        remaining //= inner
        if inner > 1:
            experts.insert(0, name if inner == size else f"{name}_ep")
            sizes[experts[0]] = inner
        sizes.setdefault(name, size // inner)
    sizes["pp"] = parallel.pp
    axes = {name: size for name, size in reversed(sizes.items()) if size > 1}
    return axes or {"dp": 1}, experts


def _tensor_layouts(job: TrainingJob, axes: dict[str, int], experts: list[str]) -> dict[str, str]:
    def spec(*dimensions: list[str]) -> str:
        return ",".join("+".join(names) or "*" for names in dimensions)

    dp, cp, tp = ([axis for axis in axes if axis.startswith(name)] for name in ("dp", "cp", "tp"))
    shards = dp + cp if job.parallel.zero == 3 else []
    layouts = {
        "embedding, qkv, up": spec(tp + shards, []),
        "out, down": spec(shards, tp),
        "activations": spec(dp, cp + tp if job.parallel.sequence_parallel else cp, []),
    }
    if job.model.experts:
        cut = ["tp"] if job.expert_tp > 1 else []
        copies = shards + tp if job.parallel.zero == 3 else []
        rest = [axis for axis in copies if axis not in experts + cut]
        layouts["experts' up"] = spec(experts, cut + rest, [])
        layouts["experts' down"] = spec(experts, rest, cut)
    return layouts


def _transformers_options(job: TrainingJob) -> tuple[str, ...]:
    training = job.training
    is_8bit = training.optimizer == "adamw-8bit"
    paged = "paged_adamw_8bit" if is_8bit else "paged_adamw_32bit"
    optimizer = "adamw_8bit" if is_8bit else "adamw_torch_fused"
    optional = {
        f"--{training.precision}=true": training.precision != "fp32",
        "--gradient_checkpointing=true": job.parallel.recompute == "full",
        "--use_liger_kernel=true": training.chunked_loss,
    }
    return (
        f"--per_device_train_batch_size={job.parallel.micro_batch}",
        f"--gradient_accumulation_steps={job.micro_batches}",
        f"--optim={paged if 'optimizer' in training.offload else optimizer}",
        *(option for option, is_set in optional.items() if is_set),
    )


def _torchtitan_options(job: TrainingJob) -> tuple[str, ...] | None:
    parallel = job.parallel
    training = job.training
    replicates = parallel.zero == 0 and job.replicas > 1
    if (
        parallel.zero == 1
        or parallel.stage_layers
        or (replicates and parallel.dp < parallel.devices)
    ):
        return None
    if not _torchtitan_has_settings(job):
        return None
    sharded = max(job.shards[0] // parallel.cp, 1) if parallel.zero else 1
    settings: dict[str, object] = {
        "data_parallel_replicate_degree": parallel.dp // sharded,
        "data_parallel_shard_degree": sharded,
        "tensor_parallel_degree": parallel.tp,
        "pipeline_parallel_degree": parallel.pp,
        "context_parallel_degree": parallel.cp,
    }
    if parallel.zero:
        settings["fsdp_reshard_after_forward"] = "always" if parallel.zero == 3 else "never"
    if parallel.ep > 1:
        # torchtitan never cuts an expert: the tensor-parallel ranks hold different ones.
        if job.model.experts % (parallel.ep * job.expert_tp) or replicates:
            return None
        settings["expert_parallel_degree"] = parallel.ep * job.expert_tp
    if parallel.pp > 1:
        settings["pipeline_parallel_schedule"] = _SCHEDULES[parallel.schedule]
        settings["num_pp_microbatches"] = job.micro_batches
    if parallel.chunks > 2:
        if not (stages := _torchtitan_stages(len(job.model.layers), parallel.pp * parallel.chunks)):
            return None
        settings |= stages
    is_plain_tp = parallel.tp > 1 and not parallel.sequence_parallel
    # Without the compiler, the casts to a narrow type cost more than they gain.
    needs_compiler = parallel.async_tp or training.precision in _TORCHTITAN_CONVERTERS
    # Its graphs are on by default, and it refuses them beside a pipeline or its usual dispatcher.
    has_graphs = training.cuda_graphs and parallel.pp * parallel.ep == 1
    flags = {
        "--parallelism.no-enable_sequence_parallel": is_plain_tp,
        "--training.disable_cuda_graphs": not has_graphs,
        "--training.mixed_precision_param=float32": training.precision in ("fp32", "tf32"),
        "--optimizer.implementation=fused_opt_states_bf16": training.optimizer == "adamw-bf16",
        "--compile.enable": needs_compiler or training.software.endswith("compiled"),
        "--compile.enable_async_tensor_parallel": parallel.async_tp,
    }
    return (
        *(f"--parallelism.{name}={value}" for name, value in settings.items()),
        *(flag for flag, is_set in flags.items() if is_set),
        f"--training.max_context_length={training.seq_len}",
        f"--training.num_tokens_per_train_step={training.global_batch * training.seq_len}",
        f"--training.num_tokens_per_microbatch_per_dp_rank={job.tokens * parallel.cp}",
        f"activation-checkpoint:{parallel.recompute}",
    )


def _torchtitan_has_settings(job: TrainingJob) -> bool:
    training = job.training
    # It cannot offload the optimizer without the weights, and it sums gradients in fp32.
    if (
        training.offload
        or training.bf16_gradients
        or (training.precision == "nvfp4" and job.model.experts)
    ):
        return False
    return training.precision != "fp16" and training.optimizer != "adamw-8bit"


def _torchtitan_stages(layers: int, stages: int) -> dict[str, int] | None:
    """torchtitan finds the number of stages from their size, and counts the two ends as layers."""
    for first, last in ((1, 1), (0, 0), (0, 1), (1, 2)):
        slots = layers + first + last
        per_stage = -(-slots // stages)
        if -(-slots // per_stage) == stages and max(first, last) <= slots // stages:
            return {
                "pipeline_parallel_layers_per_stage": per_stage,
                "pipeline_parallel_first_stage_less_layers": first,
                "pipeline_parallel_last_stage_less_layers": last,
            }
    return None


def _megatron_options(job: TrainingJob) -> tuple[str, ...]:
    parallel = job.parallel
    training = job.training
    strategy = _STRATEGIES.get(parallel.zero)
    is_uneven = len(set(job.chunk_layers())) > 1
    # Uneven stages are spelled out: the embedding, a `t` for each layer, and the loss.
    stages = "|".join("t" * layers for layers in job.chunk_layers())
    is_interleaved = parallel.chunks > 1 and not is_uneven
    overlaps = training.overlap and job.replicas > 1
    groups = job.replicas // job.shards[0]
    optional = {
        f"--expert-model-parallel-size={parallel.ep}": parallel.ep > 1,
        f"--expert-tensor-parallel-size={job.expert_tp}": job.expert_tp < parallel.tp,
        f"--num-distributed-optimizer-instances={groups}": groups > 1,
        f"--pipeline-model-parallel-layout=E{stages}L": is_uneven,
        f"--num-virtual-stages-per-pipeline-rank={parallel.chunks}": is_interleaved,
        "--sequence-parallel": parallel.tp > 1 and parallel.sequence_parallel,
        "--tp-comm-overlap": parallel.async_tp,
        "--use-distributed-optimizer": parallel.zero > 0,
        "--use-megatron-fsdp": strategy,
        f"--data-parallel-sharding-strategy={strategy}": strategy,
        "--no-gradient-accumulation-fusion": strategy,
        "--ckpt-format=fsdp_dtensor": strategy,
        "--overlap-grad-reduce": overlaps,
        "--overlap-param-gather": overlaps and parallel.zero > 0,
        f"--recompute-granularity={parallel.recompute}": parallel.recompute != "none",
        "--recompute-method=uniform": parallel.recompute == "full",
        "--recompute-num-layers=1": parallel.recompute == "full",
    }
    return (
        f"--tensor-model-parallel-size={parallel.tp}",
        f"--pipeline-model-parallel-size={parallel.pp}",
        f"--context-parallel-size={parallel.cp}",
        f"--seq-length={training.seq_len}",
        f"--global-batch-size={training.global_batch}",
        f"--micro-batch-size={parallel.micro_batch}",
        *(option for option, is_set in optional.items() if is_set),
    )


def _megatron_kernels(job: TrainingJob) -> tuple[str, ...]:
    """List the precision, and the fused kernels and overlap that the estimate assumes."""
    options = list(_MEGATRON_PRECISIONS.get(job.training.precision, ()))
    if job.model.experts:
        options += ["--moe-grouped-gemm", "--moe-permute-fusion"]
    if job.parallel.ep > 1:
        options += ["--moe-token-dispatcher-type=flex", "--moe-router-dtype=fp32"]
        options += ["--overlap-moe-expert-parallel-comm"] if job.parallel.async_ep else []
    return (*options, "--cross-entropy-loss-fusion")


def _megatron_memory(job: TrainingJob) -> tuple[str, ...]:
    training = job.training
    parts = job.parallel.recomputed
    modules = [module for part, module in _MEGATRON_MODULES.items() if part in parts]
    modules += ["moe_act"] if "activation" in parts and job.model.experts else []
    options = ["--recompute-modules", *modules] if modules else []
    offloads = "optimizer" in training.offload
    if training.optimizer != "adamw" or offloads:
        options.append("--use-precision-aware-optimizer")
    if training.optimizer != "adamw":
        moments = "bf16" if training.optimizer == "adamw-bf16" else "fp8"
        options += [f"--exp-avg-dtype={moments}", f"--exp-avg-sq-dtype={moments}"]
        options.append("--main-grads-dtype=bf16")
    options += ["--grad-reduce-in-bf16"] if training.narrows_gradients else []
    options += ["--optimizer-cpu-offload"] if offloads else []
    if "activations" in training.offload:
        options.append(f"--cpu-offloading-num-layers={len(job.model.layers) - 1}")
    return tuple(options)


def _megatron_environment(job: TrainingJob) -> tuple[str, ...]:
    """Before Blackwell, tensor and context parallelism need one launch queue. FSDP refuses that."""
    parallel = job.parallel
    has_one_queue = parallel.tp * parallel.cp > 1 and parallel.zero < 2
    queues = ("CUDA_DEVICE_MAX_CONNECTIONS=1",) if has_one_queue else ()
    return (*queues, "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
