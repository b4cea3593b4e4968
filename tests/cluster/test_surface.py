"""What scripts depend on. Names may be added here, but never changed or removed."""

import inspect
import json
from dataclasses import fields

from steplens import cluster
from steplens.cli.parser import OPERATIONS, TOOLS
from tests import machine
from tests.cluster.models import SMALL

PARALLELISM = "dp tp pp cp ep zero micro_batch recompute schedule chunks sequence_parallel async_tp"
PARALLELISM += " expert_tp async_ep shard_group recomputed stage_layers"
TIMES = """step_ns low_ns high_ns compute_ns exposed_comm_ns bubble_ns host_ns optimizer_ns
    tokens_per_s flop_utilisation cost_per_billion_tokens"""
PEAK = "peak_bytes low_bytes high_bytes fits accumulation allocated_bytes"
MODEL = """hidden vocab layers tied lm_head embedding_width inputs outputs mtp_layers predictions
    towers omitted max_seq_len caps_logits"""
MODEL_METHODS = """active_parameters blocks cache_bytes embedding experts flops_per_token
    forward_flops from_config heads input_ops input_weights kv_heads layer_counts output_ops
    output_weights parameters weights with_mtp"""
MEMORY = (
    "weights_bytes gradients_bytes optimizer_bytes activations_bytes logits_bytes buffers_bytes"
)
HARDWARE = "count per_node link link_gb_s network_gb_s price_per_hour"
PREDICTION = """cluster source step_ns low_ns high_ns device_busy_ns measured_step_ns
    measured_busy_ns modelled_share limit break_even_price rows notes"""
RECIPE = "mesh layouts torchtitan megatron transformers megatron_environment torchtitan_converters"
HERE = "name type product cores clock_mhz architecture memory_bytes cache_bytes spec"
CLUSTER = "devices allow_soft_placement detailed_stats timeline"
SIGNATURES = {
    "Cluster": CLUSTER,
    "Costs": "device run_time_ns low_ns high_ns modelled_share notes",
    "LiveTensor": "op role shape dtype bytes allocated_ns freed_ns",
    "Op": """name kind phase rank stream shapes dtypes flops bytes collective group reads writes
        after""",
    "OpCost": """name kind phase device shapes flops bytes start_ns time_ns compute_ns memory_ns
        output_bytes temporary_bytes modelled""",
    "PeakMemory": "peak_bytes live fits notes",
    "Tensor": "shape dtype bytes role rank made_by freed_after",
    "Workload": "",
    "calibrate": "device rounds quick",
    "provision": CLUSTER,
    "Device": """name bandwidth_gb_s fp64_tflops fp32_tflops fp32_matrix_tflops tf32_tflops
        fp16_tflops bf16_tflops fp8_tflops int8_tflops match sources version family memory_gib
        multiprocessors cache_mb power_w link link_gb_s per_node network_gb_s measured fp4_tflops
        host_link_gb_s compute_capability clock_mhz driver_memory_gib""",
    "DeviceInfo": HERE,
    "Estimate": "time_ns low_ns high_ns",
    "Hardware": f"device {HARDWARE}",
    "Memory": MEMORY,
    "Parallelism": PARALLELISM,
    "Plan": "rows usable_bytes notes",
    "Prediction": PREDICTION,
    "Recipe": RECIPE,
    "Serving": "input_len output_len precision kv_precision engine concurrency",
    "ServingEstimate": """dp tp ep concurrency max_concurrency tokens_per_s low_tokens_per_s
        high_tokens_per_s first_token_ns token_ns cost_per_million_tokens weights_bytes cache_bytes
        buffers_bytes peak_bytes fits""",
    "ServingPlan": "rows usable_bytes notes",
    "plan_serving": "on model serving tp ep",
    "StepEstimate": f"parallelism {TIMES} memory first_stage last_stage {PEAK}",
    "Training": """seq_len global_batch precision attention software overlap passes method
        lora_rank lora_targets optimizer bf16_gradients optimizer_in_backward chunked_loss offload
        cuda_graphs
        fused_experts tuned_attention""",
    "ModelSpec": MODEL,
    "Transformer": MODEL,
    "estimate_attention": "on batch seq_len heads head_dim kv_heads causal precision launched",
    "estimate_collective": "on kind size_bytes ranks nodes launched",
    "estimate_matmul": "on m n k batch precision launched",
    "estimate_step": "on model training parallelism",
    "estimate_streaming": "on kind rows columns inputs precision launched",
    "plan": "on model training pins",
    "predict": "run on source rank steps",
    "recipe": "model training parallelism",
}
METHODS = {
    "Costs": "ops run",
    "Hardware": "nodes_of of rate",
    "Memory": "peak_bytes",
    "Parallelism": "devices",
    "Plan": "best",
    "Prediction": "run",
    "ModelSpec": MODEL_METHODS,
    "Transformer": MODEL_METHODS,
}
CALLS = {
    "Cluster": {
        "estimate_performance": "device precision",
        "list_available_ops": "",
        "list_devices": "",
        "measure_costs": "workload warmup repeats",
        "peak_memory_usage": "workload",
        "shutdown": "",
        "supported_devices": "workload",
    },
    "Workload": {
        "from_config": "config training parallelism",
        "from_jax": "function arguments device",
        "from_run": "run source",
        "from_torch": "build mesh device",
    },
}
FLAGS = {
    "calibrate": "output device rounds quick overwrite",
    "devices": "cluster",
    "plan": """config on seq_len global_batch precision software dp tp pp cp ep zero micro_batch
        chunks recompute schedule per_node link_gb_s network_gb_s price_per_hour method lora_rank
        lora_targets optimizer grad_accum chunked_loss offload serve input_len output_len
        concurrency kv_precision engine tokens within budget""",
    "predict": "on source per_node link_gb_s network_gb_s output overwrite",
}


def test_python_names():
    found = {
        name: [p for p in inspect.signature(getattr(cluster, name)).parameters if p[0] != "_"]
        for name in cluster.__all__
    }
    assert found == {name: text.split() for name, text in SIGNATURES.items()}
    for name, methods in METHODS.items():
        cls = getattr(cluster, name)
        members = set(dir(cls)) - {field.name for field in fields(cls)}
        assert sorted(member for member in members if member[0] != "_") == methods.split()


def test_methods():
    for name, calls in CALLS.items():
        own = inspect.getmembers(getattr(cluster, name), callable)
        found = {
            method: " ".join(inspect.signature(call).parameters).removeprefix("self").strip()
            for method, call in own
            if method[0] != "_"
        }
        assert found == calls


def test_flags():
    for name, flags in FLAGS.items():
        assert [each.name for each in (TOOLS | OPERATIONS)[name].parameters] == flags.split()


def test_json_fields(tmp_path, cli):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    plan = cli("plan", tmp_path, "--on", "h100", "--json").json
    about = "cluster parameters active_parameters seq_len global_batch peak_tflops usable_bytes"
    about += " recipe method software trained_parameters devices tokens keeps_limits"
    assert " ".join(plan) == f"version rows {about} notes"
    assert list(plan["rows"][0]) == f"{PARALLELISM} {TIMES} {PEAK} {MEMORY} over_bytes".split()
    assert " ".join(plan["recipe"]) == RECIPE

    job = machine.write_job(tmp_path / "job", [machine.repeated(lambda rank: rank.op(100))])
    prediction = cli("predict", job, "--on", "h100", "--json").json
    assert set(prediction) == {"version", *PREDICTION.split()}
    assert " ".join(prediction["rows"][0]) == "kind measured_ns predicted_ns modelled_share"

    peaks = "fp32_tflops tf32_tflops fp16_tflops bf16_tflops fp8_tflops"
    device = cli("devices", "--json").json["rows"][0]
    sheet = f"name family memory_gib bandwidth_gb_s {peaks}"
    assert " ".join(device) == f"{sheet} {HARDWARE} usable_bytes"
    here = cli("devices", "--json").json["machine"][0]
    assert " ".join(here) == f"{HERE} fp32_tflops"
