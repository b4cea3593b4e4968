"""A layout in the words of `steplens.sharding`, torchtitan and Megatron-LM."""

from dataclasses import dataclass
from math import gcd

from steplens.cluster._transformers.job import Job, Parallelism, Training, feasible_job
from steplens.models.transformer import Transformer

_SCHEDULES = {"1f1b": "1F1B", "interleaved": "Interleaved1F1B", "gpipe": "GPipe"}
_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}


@dataclass(frozen=True)
class Recipe:
    """The options set the layout and the batch. Model, precision and data are the user's own."""

    mesh: str
    layouts: dict[str, str]
    """By sort of tensor, on one stage of `mesh`. A weight is [outputs, inputs]."""
    torchtitan: tuple[str, ...] | None
    """None where it has no such layout, such as ZeRO 1, or replicas beside another axis."""
    megatron: tuple[str, ...]


def recipe(model: Transformer, training: Training, parallelism: Parallelism) -> Recipe:
    """How to run a layout."""
    job = feasible_job(model, training, parallelism)
    axes, experts = _axes(parallelism)
    mesh = ",".join(f"{name}={size}" for name, size in axes.items())
    return Recipe(mesh, _layouts(job, axes, experts), _torchtitan(job), _megatron(job))


def _axes(split: Parallelism) -> tuple[dict[str, int], list[str]]:
    """The mesh, outermost axis first, and the axes that experts are spread over.

    Experts take the innermost of the dp × cp ranks, so an axis that they cut in two becomes two.
    """
    sizes, left = {"tp": split.tp}, split.ep
    experts: list[str] = []
    for name, size in (("cp", split.cp), ("dp", split.dp)):
        inner = gcd(size, left)
        left //= inner
        if inner > 1:
            experts.insert(0, name if inner == size else f"{name}_ep")
            sizes[experts[0]] = inner
        sizes.setdefault(name, size // inner)
    sizes["pp"] = split.pp
    axes = {name: size for name, size in reversed(sizes.items()) if size > 1}
    return axes or {"dp": 1}, experts


def _layouts(job: Job, axes: dict[str, int], experts: list[str]) -> dict[str, str]:
    def spec(*dimensions: list[str]) -> str:
        return ",".join("+".join(names) or "*" for names in dimensions)

    dp, cp, tp = ([axis for axis in axes if axis.startswith(name)] for name in ("dp", "cp", "tp"))
    shards = dp + cp if job.split.zero == 3 else []
    layouts = {
        "embedding, qkv, up": spec(tp + shards, []),
        "out, down": spec(shards, tp),
        "activations": spec(dp, cp + tp * job.split.sequence_parallel, []),
    }
    if job.model.experts:
        rest = [axis for axis in shards if axis not in experts]
        layouts["experts' up"] = spec(experts, tp + rest, [])
        layouts["experts' down"] = spec(experts, rest, tp)
    return layouts


def _torchtitan(job: Job) -> tuple[str, ...] | None:
    split, training = job.split, job.training
    replicates = split.zero == 0 and job.replicas > 1
    if split.zero == 1 or (replicates and split.dp < split.devices):
        return None
    sharded = split.dp if split.zero else 1
    parallel: dict[str, object] = {
        "data_parallel_replicate_degree": split.dp // sharded,
        "data_parallel_shard_degree": sharded,
        "tensor_parallel_degree": split.tp,
        "pipeline_parallel_degree": split.pp,
        "context_parallel_degree": split.cp,
    }
    if split.zero:
        parallel["fsdp_reshard_after_forward"] = "always" if split.zero == 3 else "never"
    if split.ep > 1:
        # It never cuts an expert: the tensor-parallel ranks hold different ones.
        if job.model.experts % (split.ep * split.tp) or replicates:
            return None
        parallel["expert_parallel_degree"] = split.ep * split.tp
    if split.pp > 1:
        parallel["pipeline_parallel_schedule"] = _SCHEDULES[split.schedule]
        parallel["num_pp_microbatches"] = job.micro_batches
    if split.chunks > 2:
        if not (stages := _titan_stages(job.model.layers, split.pp * split.chunks)):
            return None
        parallel |= stages
    options = [f"--parallelism.{name}={value}" for name, value in parallel.items()]
    options += ["--parallelism.no-enable_sequence_parallel"] * (
        split.tp > 1 and not split.sequence_parallel
    )
    options += ["--compile.enable"] * (split.async_tp or training.software.endswith("compiled"))
    options += ["--compile.enable_async_tensor_parallel"] * split.async_tp
    return (
        *options,
        f"--training.max_context_length={training.seq_len}",
        f"--training.num_tokens_per_train_step={training.global_batch * training.seq_len}",
        f"--training.num_tokens_per_microbatch_per_dp_rank={job.tokens * split.cp}",
        f"activation-checkpoint:{split.recompute}",
    )


def _titan_stages(layers: int, stages: int) -> dict[str, int] | None:
    """It finds the number of stages from their size, with the two ends counted as layers."""
    for first, last in ((1, 1), (0, 0), (0, 1), (1, 2)):
        slots = layers + first + last
        each = -(-slots // stages)
        if -(-slots // each) == stages and max(first, last) <= slots // stages:
            return {
                "pipeline_parallel_layers_per_stage": each,
                "pipeline_parallel_first_stage_less_layers": first,
                "pipeline_parallel_last_stage_less_layers": last,
            }
    return None


def _megatron(job: Job) -> tuple[str, ...]:
    split, training = job.split, job.training
    options = [
        f"--tensor-model-parallel-size={split.tp}",
        f"--pipeline-model-parallel-size={split.pp}",
        f"--context-parallel-size={split.cp}",
        f"--seq-length={training.seq_len}",
        f"--global-batch-size={training.global_batch}",
        f"--micro-batch-size={split.micro_batch}",
    ]
    options += [f"--expert-model-parallel-size={split.ep}"] * (split.ep > 1)
    if job.model.layers % (split.pp * split.chunks):
        options.append(f"--pipeline-model-parallel-layout={_stages(job.chunk_layers())}")
    elif split.chunks > 1:
        options.append(f"--num-virtual-stages-per-pipeline-rank={split.chunks}")
    options += ["--sequence-parallel"] * (split.tp > 1 and split.sequence_parallel)
    options += ["--tp-comm-overlap"] * split.async_tp
    options += ["--use-distributed-optimizer"] * (split.zero > 0)
    if strategy := _STRATEGIES.get(split.zero):
        options += ["--use-megatron-fsdp", f"--data-parallel-sharding-strategy={strategy}"]
        options += ["--no-gradient-accumulation-fusion", "--ckpt-format=fsdp_dtensor"]
    if training.overlap and job.replicas > 1:
        options += ["--overlap-grad-reduce", *["--overlap-param-gather"] * (split.zero > 0)]
    if split.recompute != "none":
        options.append(f"--recompute-granularity={split.recompute}")
    if split.recompute == "full":
        options += ["--recompute-method=uniform", "--recompute-num-layers=1"]
    return tuple(options)


def _stages(counts: list[int]) -> str:
    """Megatron's text for uneven stages: the embedding, a `t` for each layer, and the loss."""
    return f"E{'|'.join('t' * count for count in counts)}L"
