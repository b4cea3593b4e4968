"""Programs depend on everything listed here. Add to it freely; never change or remove."""

import argparse
import dataclasses
import inspect

import steplens
import steplens.record
from steplens.analysis.diagnose import KINDS, RULES
from steplens.analysis.distributed.stragglers import StragglerCause
from steplens.cli.parser import build_parser
from steplens.web.endpoints import public_endpoints
from tests.traces import DEMO, LOADER, allocation, training, write

NARROWING = ["rank", "steps"]
METHODS = {
    "summary": NARROWING,
    "diagnose": NARROWING,
    "path": ["by", "what_if", "speedup", *NARROWING],
    "idle": NARROWING,
    "comm": ["by", *NARROWING],
    "ranks": NARROWING,
    "stragglers": NARROWING,
    "steps": NARROWING,
    "ops": ["by", *NARROWING],
    "kernels": ["by", "copies", *NARROWING],
    "modules": ["by", *NARROWING],
    "regions": ["by", "numbers", *NARROWING],
    "serving": NARROWING,
    "buffers": NARROWING,
    "roofline": ["by", "device", *NARROWING],
    "replay_op": ["op", "output", "shapes", "overwrite", *NARROWING],
    "memory": NARROWING,
    "timeline": [*NARROWING, "search", "height"],
    "table": ["name", *NARROWING],
    "sql": ["query", *NARROWING],
    "export": ["output", "format", *NARROWING, "time", "overwrite"],
}
SHARED_FLAGS = "--help -h --rank --steps --json --csv --rules --step-marker --scheduler"
FLAGS = {
    "summary": "--top",
    "diagnose": "--top",
    "path": "--top --by --what-if --speedup",
    "idle": "--top",
    "comm": "--top --by",
    "ranks": "--top",
    "steps": "--top --phases",
    "ops": "--top --by",
    "kernels": "--top --by --copies",
    "modules": "--top --by",
    "regions": "--top --by --numbers",
    "serving": "--top",
    "buffers": "--top",
    "roofline": "--top --by --device",
    "replay-op": "--output -o --shapes --overwrite",
    "memory": "--top",
    "sql": "--top",
    "export": "--output -o --format --time --overwrite",
    "compare": "--top --old --new --by --fail-above --fail-memory-above --markdown",
    "baseline": "--output -o --overwrite",
    "report": "--output -o --overwrite",
    "predict": "--on --source --per-node --link-gb-s --network-gb-s -o --output --overwrite",
    "demo": "--top",
}
RECORD_FLAGS = (
    "--help -h --output -o --steps --warmup --rank --shapes --no-shapes "
    "--stacks --no-stacks --now --memory --no-memory"
)
SERVE_FLAGS = "--help -h --port --host --prefix --allow-host --follow-links --rules "
SERVE_FLAGS += "--step-marker --no-token --no-browser"
MONITOR_FLAGS = (
    "--help -h --output -o --slowdown --patience-seconds --hang-seconds --interval-seconds "
    "--captures --capture-steps --capture-mb --log-mb --flops-per-step --peak-tflops --port --host"
)
# These read no trace. Their fields are pinned beside their packages' tests.
TOOL_FLAGS = {
    "watch": "--top --once --capture --check",
    "relayout": "--top --mesh --to-mesh --dtype --max-temp --per-node --network-gb-s --link-gb-s "
    "--latency-us --by",
    "devices": "--top",
    "doctor": "--output -o --ranks --folder --only --framework --device --timeout --overwrite",
    "calibrate": "--top --output -o --device --rounds --quick --overwrite",
    "plan": "--method --lora-rank --lora-targets --optimizer --grad-accum --chunked-loss --offload "
    "--serve --input-len --output-len --concurrency --kv-precision --engine --tokens --within "
    "--budget --top --on --seq-len --global-batch --precision --software --dp --tp --pp --cp --ep "
    "--zero --micro-batch --chunks --recompute --schedule --per-node --link-gb-s --network-gb-s "
    "--price-per-hour",
}
ROUTES = (
    "runs watch summary diagnose path idle comm ranks steps ops kernels modules roofline memory "
    "sql compare predict regions serving buffers"
)
BREAKDOWN = (
    "compute_ns exposed_comm_ns exposed_copy_ns idle_ns overlapped_comm_ns input_wait_ns "
    "input_ns forward_ns backward_ns optimizer_ns other_ns"
)
TIMES = "calls host_ns self_host_ns device_ns self_device_ns"
FIELDS = {
    "summary": "rank device device_name captures events kernels steps complete_steps step_source "
    "step_ns min_step_ns max_step_ns device_busy_ns comm_ns exposed_comm_ns mean_step_ns "
    + " ".join(f"mean_{name}" for name in BREAKDOWN.split())
    + " typical_step_ns "
    + " ".join(f"typical_{name}" for name in BREAKDOWN.split())
    + " step_kind",
    "steps": f"rank device capture step duration_ns host_ns {BREAKDOWN} "
    "complete inferred source name start_ns kind tokens requests prefill_tokens prefill_requests",
    "ops": f"name kind {TIMES} graph_calls mean_device_ns min_device_ns max_device_ns "
    "std_device_ns kernel_calls kernels source_ops",
    "kernels": "name short_name kind calls total_ns mean_ns min_ns max_ns tensor_cores occupancy "
    "op graph_calls source_ops",
    "modules": f"name {TIMES} backward_host_ns backward_device_ns",
    "roofline": "name kind shapes precision calls time_ns flops bytes tflops gb_s spec "
    "peak_tflops peak_gb_s bound efficiency step_kind basis kernel op product min_ns max_ns "
    "overlapped_ns",
    "memory": "rank device capture peak_bytes rise_bytes reserved_bytes growth_bytes peak_ns "
    "peak_step peak_phase live curve_bytes failed_bytes free_bytes largest_free_bytes",
    "diagnose": "kind title recoverable_ns share detail evidence source fix ranks",
    "path": "name kind op rank per_step_ns share",
    "idle": "rank device step_ns idle_ns input_wait_ns launch_ns sync_ns stream_wait_ns "
    "host_pause_ns between_kernels_ns unknown_ns request_wait_ns",
    "comm": "group role ranks size ranks_seen operation calls bytes time_ns wait_ns transfer_ns "
    "algorithm_gb_s bus_gb_s exposed_share",
    "ranks": "rank stage clock_offset_ns clock_error_ns step_ns wait_ns transfer_ns late_ns "
    "last_share open_call waits_for",
}
NESTED_FIELDS = {
    "evidence": "rank capture event kind name step start_ns duration_ns",
    "steps": "rank device capture step measured_ns replayed_ns",
    "stragglers": "rank cost_ns cause group last_share extra_ns slowdown",
}
ROWS_KEYS = {"summary": "ranks", "diagnose": "findings"}
MORE_KEYS = {
    "summary": ["typical", "kinds", "categories", "top", "findings"],
    "roofline": ["ranks", "kinds", "outliers"],
    "diagnose": ["step_ns"],
    "path": ["step_ns", "replayed_ns", "steps"],
    "ranks": ["stragglers"],
}
FINDINGS = """
    loader_stall host_bound_launches scalar_read hidden_sync pageable_copy exposed_communication
    straggler slow_gpu uneven_work slow_link tiny_collectives sync_on_every_microbatch gc_pause
    recompilation graph_breaks allocator_retries leak fragmentation fp32_matmuls unaligned_gemm
    underfilled_gpu unfused_attention unfused_optimizer elementwise_and_layout_churn
    pipeline_bubble excess_recomputation autotuning_lazy_loading checkpoint_or_logging_stall
    full_launch_queue unreliable_capture host_pause dominant_op heavy_stage out_of_memory
    hung_collective expert_imbalance host_offload scheduling_gap prefill_stall
"""
CHANGE_ROW = (
    "name delta_ns margin_ns change phase part module caller op late_rank old_ns new_ns "
    "old_work_ns new_work_ns old_calls new_calls old_kernel new_kernel old_shapes new_shapes source"
)
COMPARE = {
    "": "version rows verdict reason delta_ns low_ns high_ns old new kind kinds batches "
    "to_record remainder_ns phases settings comm memory findings gates notes",
    "rows": CHANGE_ROW,
    "phases": CHANGE_ROW,
    "old": "step_ns runs steps pause_ns",
    "to_record": "runs steps",
    "settings": "name old new",
    "comm": "operation old_calls new_calls old_bytes new_bytes old_ns new_ns old_exposed_ns "
    "new_exposed_ns",
    "memory": "old_bytes new_bytes delta_bytes confirmed rows remainder_bytes",
    "findings": "kind title change recoverable_ns",
    "gates": "name limit status unconfirmed kind",
}
COMPARE_WORDS = {
    "change": "new gone more_calls fewer_calls other_shapes other_kernel slower faster waiting",
    "reason": "noise machine stalls few_steps no_steps incomplete unrelated no_time "
    "other_kinds other_batches old_baseline",
    "part": "compute communication copy host input late_rank queue sync",
}
COMPARISON = (
    "verdict reason failed unconfirmed delta_ns low_ns high_ns remainder_ns delta_bytes "
    "rows settings comm kind kinds batches "
    "memory findings notes markdown figure old_step_ns new_step_ns old_pause_ns new_pause_ns"
)
CAUSES = "slow_device more_work expert_imbalance input host_pause slow_host link unknown"


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def flags_by_command():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: {flag for action in parser._actions for flag in action.option_strings}
        for name, parser in commands.choices.items()
    }


def test_python_names():
    names = {"open", "Run", "Summary", "Diagnosis", "Note", "SteplensError", "SteplensWarning"}
    names |= {"compare", "baseline", "Comparison", "create_profiler_api_call"}
    assert public(steplens) == set(steplens.__all__) == names
    assert all(getattr(steplens, name).__name__ == name for name in names)
    assert list(inspect.signature(steplens.open).parameters) == [
        "path",
        "rules",
        "step_marker",
        "rank",
        "storage_options",
        "scheduler",
    ]
    assert public(steplens.Run) == {*METHODS, "notes"}
    for name, parameters in METHODS.items():
        assert list(inspect.signature(getattr(steplens.Run, name)).parameters)[1:] == parameters
    assert public(steplens.Summary) == {
        "ranks",
        "kinds",
        "categories",
        "top",
        "findings",
        "notes",
        "figure",
    }
    assert public(steplens.Diagnosis) == {"findings", "notes", "figure"}
    assert [f.name for f in dataclasses.fields(steplens.Note)] == [
        "kind",
        "message",
        "count",
        "level",
    ]


def test_the_recorder():
    assert steplens.record.__all__ == ["Recorder"]
    assert public(steplens.record.Recorder) == {"step"}
    parameters = " ".join(inspect.signature(steplens.record.Recorder).parameters)
    assert parameters == "output steps warmup rank shapes stacks memory framework"


def test_commands_and_flags():
    expected = {name: set(f"{SHARED_FLAGS} {own}".split()) for name, own in FLAGS.items()}
    expected["record"] = set(RECORD_FLAGS.split())
    expected["monitor"] = set(MONITOR_FLAGS.split())
    expected |= {
        name: set(f"--help -h --json --csv {own}".split()) for name, own in TOOL_FLAGS.items()
    }
    expected["checkpoint"] = {"--help", "-h"}
    expected["mcp"] = {"--help", "-h", "--rules", "--step-marker"}
    expected["serve"] = set(SERVE_FLAGS.split())
    assert flags_by_command() == expected


def test_json_fields(tmp_path, cli):
    training_file = write(tmp_path / "t.json", [*training(), allocation(23, 1, 8, 8)])
    for command, fields in FIELDS.items():
        answer = cli(command, training_file, "--json").json
        rows_key = ROWS_KEYS.get(command, "rows")
        assert answer.keys() == {"version", rows_key, "notes", *MORE_KEYS.get(command, ())}
        assert list(answer[rows_key][0]) == fields.split()
    assert list(cli(training_file, "--json").json["top"][0]) == [
        "name",
        "per_step_ns",
        "short_name",
    ]
    note = cli("kernels", training_file, "--json").json["notes"][0]
    assert list(note) == ["kind", "message", "count", "level"]


def test_nested_json_fields(cli):
    found = {
        "evidence": cli("diagnose", DEMO, "--json").json["findings"][0]["evidence"],
        "steps": cli("path", DEMO, "--json").json["steps"],
        "stragglers": cli("ranks", DEMO, "--json").json["stragglers"],
    }
    assert {key: " ".join(rows[0]) for key, rows in found.items()} == NESTED_FIELDS


def test_comparing(tmp_path, cli):
    def run(name, events, size, **header):
        return write(tmp_path / name, [*events, allocation(23, 1, size, size)], **header)

    old = run("old.json", training(), 8, cupti_version=1)
    new = run("new.json", [e for e in training(1) if e["name"] != LOADER], 16, cupti_version=2)
    answer = cli("compare", old, new, "--json", "--fail-above", "1%").json
    for key, fields in COMPARE.items():
        value = answer[key] if key else answer
        assert " ".join(value[0] if isinstance(value, list) else value) == fields
    assert " ".join(answer["memory"]["rows"][0]) == "role op delta_bytes old_bytes new_bytes"
    assert public(steplens.compare(old, new)) == set(COMPARISON.split())
    for function, parameters in (
        (steplens.compare, "old new by fail_above fail_memory_above rank steps"),
        (steplens.baseline, "runs output overwrite rank steps"),
    ):
        assert " ".join(inspect.signature(function).parameters) == parameters
    saved = cli("baseline", old, "-o", tmp_path / "b.json", "--json").json
    assert " ".join(saved["rows"][0]) == "output runs steps bytes"


def test_routes():
    endpoints = {each.path: [p.name for p in each.parameters] for each in public_endpoints()}
    assert set(endpoints) == set(ROUTES.split())
    assert endpoints["ops"] == ["run", "rank", "steps", "format", "limit", "by"]
    assert endpoints["compare"][4:] == ["old", "new", "by", "fail_above", "fail_memory_above"]


def test_kinds_of_finding_and_causes():
    assert sorted([*(rule.__name__ for rule in RULES), *KINDS]) == sorted(FINDINGS.split())
    assert list(StragglerCause) == CAUSES.split()
