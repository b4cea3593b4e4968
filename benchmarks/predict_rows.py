"""Adds predictions to tables of published measurements.

    python benchmarks/predict_rows.py FOLDER OUT

It fits nothing, and reads no measured column. A row without an answer is blank, and says why in
`predicted_note`.
"""

import argparse
import csv
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace as changed
from functools import cache
from pathlib import Path
from statistics import mean

from msgspec.structs import replace

from steplens import SteplensError, cluster
from steplens.cluster import Device, Hardware, ModelSpec, Parallelism, Serving, Training
from steplens.cluster._planner.job import TrainingJob, checked_job
from steplens.cluster._planner.recomputation import LAYER_PARTS
from steplens.devices.hardware import CONTEXT_GIB, usable_bytes
from steplens.models.attention import Attention
from steplens.models.blocks import MLP, Experts
from steplens.models.layer import Layer, Norm

Row = dict[str, str]

# How each publisher timed its rows, and what it ran. Any other's is inferred from the columns.
OPS_FROM_PYTHON = ("neusight",)
COLLECTIVES_FROM_PYTHON = ("vidur", "ml-engineering")
STACKS = {
    "ultrascale": "nanotron",
    "llm-foundry": "fsdp",
    "torchtitan": "torchtitan",
    "fms-acceleration": "eager",
}
MATMULS = ("gemm", "linear", "bmm")
BINARY = ("add", "sub", "mul", "div", "pow", "silu_mul")
KINDS = {"silu_mul": "gated", "layernorm": "layernorm", "rmsnorm": "rmsnorm", "softmax": "softmax"}
ACTIVATIONS = {"gpt2": "gelu_new", "opt": "relu", "llama": "silu"}
PASSES = {"fwd": "forward", "fwd+bwd": "backward", "step": "step"}
TRAINERS = {
    "automodel": "automodel",
    "maxtext": "maxtext",
    "torchtitan": "torchtitan-compiled",
    "megatron": "megatron",
    "nemo": "megatron",
}
# The names that Megatron and MaxText give to the parts of a layer.
MODULES = {
    "layernorm": "norm",
    "mla_up_proj": "latent_up",
    "core_attn": "attention",
    "moe_act": "activation",
    "moe": "experts shared_experts",
    "mlp": "up activation down",
    "qkv": "qkv latent_up",
    "out_proj": "out",
    "down_proj": "down",
}
VARIANTS = {"dora": "lora", "qdora": "qlora"}
WEIGHT_FORMATS = {"fp4": "nvfp4", "int8": "fp8", "mxfp8": "fp8", "awq": "int4", "gptq": "int4"}
SHEET = {
    **{
        f"{p}_tflops": f"{p}_tflops" for p in ("fp32", "fp32_matrix", "tf32", "fp16", "bf16", "fp8")
    },
    "int8_tops": "int8_tflops",
    "memory_gb": "memory_gib",
    "mem_bw_gb_s": "bandwidth_gb_s",
    "link_gb_s_one_way": "link_gb_s",
}


def read(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def whole(row: Row, column: str, default: int = 1) -> int:
    return round(float(row[column])) if row.get(column) else default


class Devices(dict[str, Device]):
    """The folder's data sheets. The catalogue adds what they lack, from the nearest name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = (folder / name for name in ("devices-more.csv", "devices.csv"))
        self.sheets = {row["device"]: row for path in paths if path.exists() for row in read(path)}

    def __missing__(self, name: str) -> Device:
        sheet, known = self.sheets.get(name, {}), _nearest(name)
        stated: dict[str, object] = {
            field: float(sheet[column]) for column, field in SHEET.items() if sheet.get(column)
        }
        if known and "ICI" in sheet.get("link", ""):
            # The sheet has the rate of one of the torus's links.
            stated.pop("link_gb_s", None)
        if power := re.search(r"(\d+) W\b", sheet.get("note", "")):
            stated["power_w"] = float(power[1])
        # The catalogue's own counts are the vendors', where some sheets repeat a benchmark's.
        if not known or known.name != name:
            parts = {
                "multiprocessors": whole(sheet, "sms", 0),
                "cache_mb": float(sheet.get("l2_mb") or 0),
                "link": "pcie" in f"{name} {sheet.get('link')}".lower() and "pcie",
            }
            stated |= {field: value for field, value in parts.items() if value}
        label = float(sheet.get("memory_gb") or 0)
        if known and label and not math.isclose(label, known.memory_gib or 0, rel_tol=0.08):
            stated["driver_memory_gib"] = None
        if not known and "bandwidth_gb_s" not in stated:
            raise SteplensError(f"{name} is neither in devices.csv nor in the catalogue")
        device = replace(known, name=name, **stated) if known else Device(name, **stated)
        # Sheets often give one peak for both 16-bit types.
        fp16, bf16 = device.fp16_tflops, device.bf16_tflops
        self[name] = replace(device, fp16_tflops=fp16 or bf16, bf16_tflops=bf16 or fp16)
        return self[name]


def _nearest(name: str) -> Device | None:
    words = name.split("-")
    for count in range(len(words), 0, -1):
        with suppress(SteplensError):
            return Hardware.of("-".join(words[:count])).device
    return None


def nodes_of(row: Row) -> int:
    """Hosts that share an NVLink switch are one node."""
    return 1 if row.get("fabric") == "nvswitch" else whole(row, "nodes")


def hardware_of(row: Row, devices: Devices) -> Hardware:
    """A network that is not described is the device's usual one, or else 100 Gbit/s a device."""
    device = devices[row["device"]]
    per_node = device.per_node or 8
    if "ranks" in row:
        per_node = max(per_node, -(-whole(row, "ranks") // nodes_of(row)))
    network = whole(row, "inter_node_gbit_s_per_node", 0) / 8 / per_node
    is_pcie = row.get("fabric") == "pcie" and device.link != "pcie"
    return Hardware.of(
        device,
        per_node=per_node,
        link="pcie" if is_pcie else None,
        link_gb_s=32 if is_pcie else device.link_gb_s or 32,
        network_gb_s=network or device.network_gb_s or 12.5,
    )


def software_of(row: Row) -> str:
    if stack := STACKS.get(row["dataset"]):
        is_compiled = stack == "torchtitan" and "compile" in row.get("note", "")
        return "torchtitan-compiled" if is_compiled else stack
    if row["attention"] == "eager":
        return "eager"
    return "fsdp" if whole(row, "zero_stage", 0) >= 2 else "megatron"


def overlaps(row: Row) -> bool:
    """Megatron gained overlap only after flash attention, and nanotron has none under ZeRO."""
    if software_of(row) == "nanotron":
        return not whole(row, "zero_stage", 0)
    return row["attention"] != "megatron"


def model_of(row: Row) -> ModelSpec:
    """Build the model that a row's columns describe. A gated MLP comes with Llama's other parts."""
    is_decoder = row["arch"] != "bert"
    is_gated = bool(whole(row, "gated_mlp", 0))
    hidden = whole(row, "hidden")
    heads = whole(row, "heads")
    attention = Attention(
        heads=heads,
        kv_heads=whole(row, "kv_heads", heads),
        head_dim=hidden // heads,
        causal=is_decoder,
        rotary=is_gated,
    )
    activation = ACTIVATIONS.get(row["arch"], "gelu")
    mlp = MLP(width=whole(row, "ffn"), gated=is_gated, activation=activation)
    norm = Norm() if is_gated else Norm("layernorm", 2)
    return ModelSpec(
        hidden=hidden,
        vocab=whole(row, "vocab"),
        layers=(Layer(hidden=hidden, blocks=(attention, mlp), norm=norm),) * whole(row, "layers"),
        tied=bool(whole(row, "tied_embeddings", 0)),
        lm_head=is_decoder,
    )


def job_of(row: Row) -> tuple[ModelSpec, Training, Parallelism]:
    software = software_of(row)
    training = Training(
        seq_len=whole(row, "seq_len"),
        global_batch=whole(row, "global_batch"),
        precision=row["dtype"],
        attention=row["attention"].replace("megatron", "fused-softmax"),
        software=software,
        overlap=overlaps(row),
        passes=PASSES[row["timed"]],
    )
    degrees = {axis: whole(row, axis) for axis in ("dp", "tp", "pp", "cp")}
    is_titan = software.startswith("torchtitan")
    schedule = row.get("pp_schedule", "").lower()
    per_replica = training.global_batch // degrees["dp"]
    micro_batch = whole(row, "micro_batch", 1 if degrees["pp"] > 1 else per_replica)
    if is_titan and not (row.get("micro_batch") and micro_batch * degrees["pp"] <= per_replica):
        # Unless told otherwise, torchtitan cut its batch into one micro-batch for each stage.
        micro_batch = max(per_replica // degrees["pp"], 1)
    interleaves = "interleaved" in schedule and not per_replica // micro_batch % degrees["pp"]
    parallelism = Parallelism(
        **degrees,
        # In a pipeline, torchtitan keeps the weights that it has gathered.
        zero=min(whole(row, "zero_stage", 0), 2 if is_titan and degrees["pp"] > 1 else 3),
        # A last micro-batch that is not full is priced as if all were a little smaller.
        micro_batch=max(n for n in range(1, micro_batch + 1) if not per_replica % n),
        recompute=row["recompute"] or "none",
        schedule="interleaved" if interleaves else "gpipe" if schedule == "gpipe" else "1f1b",
        chunks=2 if interleaves else 1,
        sequence_parallel=bool(whole(row, "sequence_parallel", 0)),
        async_tp="async TP" in row.get("note", ""),
    )
    return model_of(row), training, parallelism


def logs_first_stage(training: Training) -> bool:
    """Whether a stack's memory is that of its first pipeline stage, and not of the fullest.

    Nanotron's benchmark table is written by rank 0, in `log_throughput`.
    """
    return training.software == "nanotron"


def latency(estimate: cluster.Estimate) -> dict[str, float]:
    times = {"latency": estimate.time_ns, "low": estimate.low_ns, "high": estimate.high_ns}
    return {f"predicted_{name}_us": time / 1e3 for name, time in times.items()}


def predict_op(row: Row, devices: Devices) -> dict[str, float]:
    device, op = devices[row["device"]], row["op"]
    how = {"precision": row["dtype"], "launched": row["dataset"] in OPS_FROM_PYTHON}
    batch, m, n, k = (whole(row, name) for name in ("batch", "m", "n", "k"))
    if op in MATMULS:
        return latency(cluster.estimate_matmul(device, m, n, k, batch=batch, **how))
    if op.startswith("attention"):
        shape = (whole(row, name) for name in ("seq_len", "heads", "head_dim"))
        how |= {"kv_heads": whole(row, "kv_heads", 0) or None, "causal": "causal" in op}
        return latency(cluster.estimate_attention(device, batch, *shape, **how))
    kind, inputs = KINDS.get(op, "elementwise"), 1 + (op in BINARY)
    return latency(cluster.estimate_streaming(device, kind, batch * m, n, inputs=inputs, **how))


def predict_collective(row: Row, devices: Devices) -> dict[str, float]:
    estimate = cluster.estimate_collective(
        hardware_of(row, devices),
        row["kind"],
        whole(row, "size_bytes"),
        whole(row, "ranks"),
        nodes=nodes_of(row),
        launched=row["dataset"] in COLLECTIVES_FROM_PYTHON,
    )
    return latency(estimate)


def predict_step(row: Row, devices: Devices) -> dict[str, float]:
    model, training, parallelism = job_of(row)
    step = cluster.estimate_step(hardware_of(row, devices), model, training, parallelism)
    peak = (step.first_stage if logs_first_stage(training) else step.memory).peak_bytes
    return _step_times(step) | {"predicted_peak_mem_gib": peak / 2**30}


@cache
def _config(path: Path) -> ModelSpec:
    return ModelSpec.from_config(path)


def named_model(row: Row, devices: Devices) -> ModelSpec:
    return _config(devices.folder / "models" / f"{row['model']}.json")


def fine_tuning_software(row: Row) -> str:
    """A stack that is not modelled is taken for transformers, which most are built on."""
    software = row["software"].lower()
    note = row.get("note", "").lower()
    if "torchtune" in software:
        return "torchtune-compiled" if re.search(r"(?<!not )\bcompiled", note) else "torchtune"
    if "litgpt" in software:
        return "litgpt"
    is_zero = whole(row, "zero_stage", 0) > 0 and "fsdp" not in software + note
    is_deepspeed = is_zero or "deepspeed" in software + note
    return "deepspeed" if is_deepspeed else "transformers"


def fine_tuning_job(row: Row, devices: Devices) -> tuple[ModelSpec, Training, Parallelism]:
    note = row.get("note", "").lower()
    model = named_model(row, devices)
    if "not tied" in note:
        model = changed(model, tied=False)
    gpus = whole(row, "gpus")
    micro_batch = whole(row, "micro_batch")
    training = Training(
        seq_len=whole(row, "seq_len"),
        global_batch=gpus * micro_batch * whole(row, "grad_accum"),
        precision=row["precision"] if row["precision"] in ("fp16", "tf32", "fp32") else "bf16",
        attention="eager" if "eager attention" in note else "flash",
        software=fine_tuning_software(row),
        method=VARIANTS.get(row["method"], row["method"]),
        lora_rank=whole(row, "lora_rank", 16),
        lora_targets=tuple((row["lora_targets"] or "all-linear").split("+")),
        optimizer=next((f"adamw-{n}" for n in ("8bit", "bf16") if n in row["optimizer"]), "adamw"),
        optimizer_in_backward="inside backward" in note,
        chunked_loss="chunked" in note or "liger" in note,
        offload=tuple(part for part in row["offload"].split("+") if part not in ("", "none")),
    )
    recompute = "none" if row["recompute"] in ("", "none") else "full"
    zero = whole(row, "zero_stage", 0)
    return (
        model,
        training,
        Parallelism(dp=gpus, zero=zero, micro_batch=micro_batch, recompute=recompute),
    )


def memory_kind(row: Row) -> str:
    """Where a source does not say: torchtune logs its tensors, and others read nvidia-smi."""
    return row.get("memory_kind") or ("allocated" if "torchtune" in row["software"] else "driver")


def _step_times(step: cluster.StepEstimate) -> dict[str, float]:
    times = {"step": step.step_ns, "low": step.low_ns, "high": step.high_ns}
    return {f"predicted_{name}_ms": time / 1e6 for name, time in times.items()}


def predict_fine_tuning(row: Row, devices: Devices) -> dict[str, float]:
    step = cluster.estimate_step(hardware_of(row, devices), *fine_tuning_job(row, devices))
    kinds = {"allocated": step.allocated_bytes, "reserved": step.peak_bytes}
    peak = kinds.get(memory_kind(row), step.peak_bytes + CONTEXT_GIB * 2**30) / 2**30
    return _step_times(step) | {
        "predicted_peak_mem_gib": peak,
        "predicted_low_mem_gib": peak * step.low_bytes / step.peak_bytes,
        "predicted_high_mem_gib": peak * step.high_bytes / step.peak_bytes,
    }


def training_software(row: Row) -> str:
    software = row["software"].lower()
    for word, name in TRAINERS.items():
        if word in software:
            return name
    return "fsdp-compiled" if whole(row, "fsdp", 0) else "megatron"


def _nemo_release(row: Row) -> float:
    """Return the year and month of NVIDIA's container, as in 25.11, or NaN."""
    match = re.search(r"NeMo (\d\d\.\d\d)", row["software"])
    return float(match[1]) if match else math.nan


def _recomputations(row: Row) -> list[dict[str, object]]:
    """Translate the column. An unstated share of the layers is the mean of none and all."""
    kind, _, listed = row["recompute"].partition(":")
    parts = {part for name in listed.split("+") for part in MODULES.get(name, name).split()}
    if kind == "full-except":
        # Nothing reads the result of the last matmul.
        parts = set(LAYER_PARTS) - parts - {"down"}
    if parts := tuple(part for part in LAYER_PARTS if part in parts):
        return [{"recompute": "selective", "recomputed": parts}]
    kinds = ("none", "full") if kind == "layers" else (kind or "none",)
    return [{"recompute": each} for each in kinds]


def training_hardware(row: Row, devices: Devices) -> Hardware:
    network = re.search(r"(\d+) Gbit/s network", row.get("note", ""))
    return hardware_of(row | {"inter_node_gbit_s_per_node": network and network[1]}, devices)


def _stated_jobs(row: Row, devices: Devices) -> list[TrainingJob]:
    note = row.get("note", "")
    software = training_software(row)
    model = named_model(row, devices)
    if passes := re.search(r"(\d+) MTP", note):
        layer = (model.mtp_layers or model.layers)[-1]
        model = changed(model, mtp_layers=(layer,) * int(passes[1])).with_mtp()
    degrees = {axis: whole(row, axis) for axis in ("dp", "tp", "pp", "cp", "ep")}
    # A TPU without 8-bit floats only stores tensors in them.
    has_fp8 = devices[row["device"]].fp8_tflops
    precision = row["precision"] if has_fp8 or "fp8" not in row["precision"] else "bf16"
    is_megatron = software == "megatron"
    is_gated = any(block.gated for block in model.blocks() if isinstance(block, Experts))
    training = Training(
        seq_len=whole(row, "seq_len"),
        global_batch=whole(row, "global_batch"),
        precision=precision,
        software=software,
        offload=("activations",) if "offloaded" in note else (),
        # XLA runs a step as one program, and NVIDIA's recipes use graphs beside a Grace CPU.
        cuda_graphs=software == "maxtext" or (is_megatron and row["device"].startswith("GB")),
        # NeMo's benchmark scripts turn off fp32 gradients, as Megatron-FSDP's guide advises.
        bf16_gradients=is_megatron and ("NeMo" in row["software"] or whole(row, "fsdp", 0) > 0),
        chunked_loss=software in ("automodel", "maxtext"),
        fused_experts=_nemo_release(row) >= 26.06 and row["precision"] == "mxfp8" and is_gated,
        tuned_attention=False if _nemo_release(row) < 24.05 else None,
    )
    per_replica = max(training.global_batch // degrees["dp"], 1)
    micro_batch = max(n for n in range(1, whole(row, "micro_batch") + 1) if not per_replica % n)
    chunks = whole(row, "vp") if degrees["pp"] > 1 else 1
    chunks = 1 if per_replica // micro_batch % degrees["pp"] else chunks
    chunks = min(chunks, max((len(model.layers) + 2) // degrees["pp"], 1))
    sharded = whole(row, "fsdp", 0)
    is_hybrid = 0 < sharded < degrees["dp"] and not degrees["dp"] % sharded
    stays_gathered = degrees["pp"] > 1 and not is_megatron
    layout = {
        "zero": (2 if stays_gathered else 3) if sharded else int(is_megatron),
        "shard_group": sharded * degrees["cp"] if is_hybrid else None,
        "micro_batch": micro_batch,
        "schedule": "interleaved" if chunks > 1 else "1f1b",
        "chunks": chunks,
        "expert_tp": 1 if degrees["ep"] > 1 else None,
        "async_tp": is_megatron and degrees["tp"] > 1 and not model.experts,
        "async_ep": "all-to-all overlapped" in note,
    }
    layouts = (Parallelism(**degrees, **layout, **own) for own in _recomputations(row))
    return [checked_job(model, training, each) for each in layouts]


def _estimate(job: TrainingJob, hardware: Hardware) -> cluster.StepEstimate:
    return cluster.estimate_step(hardware, job.model, job.training, job.parallel)


def training_jobs(row: Row, devices: Devices) -> list[TrainingJob]:
    """Return the jobs whose mean a row is.

    No row states its optimizer's precision, and some not their recomputation. Those get the
    settings that cost least among the ones that fit, as whoever tuned the run would have chosen.
    """
    jobs = _stated_jobs(row, devices)
    hardware = training_hardware(row, devices)
    if len(jobs) > 1:
        peak = mean(_estimate(job, hardware).peak_bytes for job in jobs)
        return jobs if peak <= (usable_bytes(hardware.device) or peak) else jobs[-1:]
    (job,) = jobs
    lean = changed(job, training=changed(job.training, optimizer="adamw-bf16"))
    tried = [job, lean]
    if not row["recompute"]:
        cheap = {"recompute": "selective", "recomputed": ("norm", "latent_up", "activation")}
        tried.append(changed(lean, parallel=changed(job.parallel, **cheap)))
        if row["device"].startswith("GB"):
            # Beside a Grace CPU, NVIDIA's recipes offload activations rather than make them again.
            tried.append(changed(job, training=changed(job.training, offload=("activations",))))
        tried.append(changed(lean, parallel=changed(job.parallel, recompute="full")))
    return [next((each for each in tried if _estimate(each, hardware).fits), tried[-1])]


def predict_training(row: Row, devices: Devices) -> dict[str, float]:
    hardware = training_hardware(row, devices)
    steps = [_estimate(job, hardware) for job in training_jobs(row, devices)]
    answers = [
        _step_times(step) | {"predicted_peak_mem_gib": step.peak_bytes / 2**30} for step in steps
    ]
    answer = {name: mean(each[name] for each in answers) for name in answers[0]}
    usable = usable_bytes(hardware.device) or math.inf
    return answer | {"predicted_fits": answer["predicted_peak_mem_gib"] * 2**30 <= usable}


def engine_of(row: Row) -> str:
    """vLLM's first engine was its default until version 0.8, of early 2025."""
    software = row["software"].lower()
    if "vllm" in software:
        return "vllm-v0" if re.search(r"202[34]|\b0\.[0-7]\b", software) else "vllm"
    return (
        "trtllm"
        if re.search("tensorrt|trt", software)
        else "sglang"
        if "sglang" in software
        else "vllm"
    )


def serving_of(row: Row) -> Serving:
    """A cache of unknown precision has 16 bits beside such weights, and else 8."""
    precision = WEIGHT_FORMATS.get(row["precision"], row["precision"])
    cache = row["kv_precision"] or precision
    return Serving(
        input_len=whole(row, "input_len"),
        output_len=whole(row, "output_len"),
        precision=precision,
        kv_precision=cache if cache in ("bf16", "fp16") else "fp8",
        engine=engine_of(row),
        concurrency=whole(row, "concurrency", 0) or None,
    )


def serving_hardware(row: Row, devices: Devices) -> Hardware:
    return changed(hardware_of(row, devices), count=whole(row, "gpus"))


def predict_serving(row: Row, devices: Devices) -> dict[str, float]:
    split = {axis: whole(row, axis) for axis in ("tp", "ep")}
    model = named_model(row, devices)
    (found,) = cluster.plan_serving(
        serving_hardware(row, devices), model, serving_of(row), **split
    ).rows
    return {
        "predicted_output_tokens_per_s": found.tokens_per_s,
        "predicted_low_tokens_per_s": found.low_tokens_per_s,
        "predicted_high_tokens_per_s": found.high_tokens_per_s,
        # Requests beyond those that fit wait their turn, so a run needs room for only one.
        "predicted_fits": found.max_concurrency != 0,
    }


_RATES = tuple(f"predicted_{name}_tokens_per_s" for name in ("output", "low", "high"))
_LATENCY = ("predicted_latency_us", "predicted_low_us", "predicted_high_us")
_STEP = ("predicted_step_ms", "predicted_low_ms", "predicted_high_ms", "predicted_peak_mem_gib")
_MEMORY_RANGE = ("predicted_low_mem_gib", "predicted_high_mem_gib")
TABLES: dict[str, tuple[Callable[[Row, Devices], dict[str, float]], tuple[str, ...]]] = {
    "ops.csv": (predict_op, _LATENCY),
    "collectives.csv": (predict_collective, _LATENCY),
    "models.csv": (predict_step, _STEP),
    "distributed.csv": (predict_step, _STEP),
    "training.csv": (predict_training, (*_STEP, "predicted_fits")),
    "finetuning.csv": (predict_fine_tuning, (*_STEP, *_MEMORY_RANGE)),
    "serving.csv": (predict_serving, (*_RATES, "predicted_fits")),
}


def main(folder: Path, out: Path) -> None:
    present = [name for name in TABLES if (folder / name).exists()]
    if not present:
        raise SystemExit(f"{folder} has none of {', '.join(TABLES)}")
    out.mkdir(parents=True, exist_ok=True)
    devices = Devices(folder)
    for name in present:
        (predict, added), rows, answered = TABLES[name], read(folder / name), 0
        columns = dict.fromkeys([*(rows[0] if rows else ()), *added, "predicted_note"])
        with (out / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(columns))
            writer.writeheader()
            for row in rows:
                try:
                    answer = {key: f"{value:.6g}" for key, value in predict(row, devices).items()}
                    answered += 1
                except (SteplensError, KeyError, ValueError) as error:
                    answer = {"predicted_note": f"{type(error).__name__}: {error}"}
                writer.writerow(row | answer)
        print(f"{name}: answered {answered:,} of {len(rows):,} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    main(**vars(parser.parse_args()))
