"""Real traces against figures that were worked out without steplens."""

import json
import statistics

import polars as pl
import pytest

import steplens
from tests.conftest import SHARED
from tests.traces import assert_same_tables, kinds_of


def reference(name):
    return json.loads((SHARED / name).read_text())["sets"] if (SHARED / name).exists() else {}


def cases(pairs):
    found = [pytest.param(name, facts, id=name) for name, facts in pairs]
    if not (SHARED / "corpus").is_dir():
        return [pytest.param(None, None, marks=pytest.mark.skip("the real traces are absent"))]
    assert found
    return found


CORPUS = [
    (f"{group}/{name}", facts)
    for group, files in reference("corpus/expected.json").items()
    for name, facts in files.items()
    if name.endswith(".json.gz")
]
RECORDED = [(n, facts) for n, facts in reference("recorded/truth.json").items() if "jax" not in n]


def with_peer(key, leave_out=()):
    return cases(
        (name, peer | peer["values"])
        for name, facts in CORPUS
        for peer in facts.get("peer", [])
        if key in peer | peer["values"] and not name.startswith(leave_out)
    )


@pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
@pytest.mark.parametrize(("name", "facts"), cases(CORPUS))
def test_figures_equal_the_reference(corpus, tmp_path, name, facts):
    expected, run = facts["computed"], corpus(name)
    if "custom_collectives" in kinds_of(run.notes):
        # The reference calls only NCCL and RCCL kernels communication.
        rules = tmp_path / "rules.toml"
        rules.write_text('[[kernel]]\npattern = "^(?!.*[nr]ccl)"\nkind = "compute"')
        run = corpus(name, rules=rules)
    ranks, events, kernels = run.summary().ranks, run.table("events"), run.kernels()
    assert ranks["events"].to_list() == [expected["event_count"]]
    assert ranks["kernels"].sum() == kernels["calls"].sum() == expected["kernel_count"]
    assert kernels["total_ns"].sum() == expected["kernel_sum_ns"]
    for kind, key in (("copy", "memcpy"), ("memset", "memset"), ("collective", "comm_kernel")):
        assert (events["kind"] == kind).sum() == expected[f"{key}_count"]
    top = [(row["name"], row["count"], row["sum_ns"]) for row in expected["top_kernels"]]
    assert kernels.select("name", "calls", "total_ns").head(3).rows() == top
    for category, count in events.drop_nulls("category")["category"].value_counts().rows():
        assert count == expected["events_by_category"][category]

    steps = run.steps()
    marked = steps.filter(~pl.col("inferred")).select("name", "host_ns").rows()
    assert marked == [(step["name"], step["dur_ns"]) for step in expected["steps"]]
    if expected["devices"]:
        assert ranks["device"].to_list() == expected["devices"]
        figures = ranks.select("device_busy_ns", "comm_ns", "exposed_comm_ns").row(0)
        assert figures == tuple(
            expected[f"{k}_ns"] for k in ("gpu_busy", "comm_union", "exposed_comm")
        )
        parts = pl.sum_horizontal("compute_ns", "exposed_comm_ns", "exposed_copy_ns", "idle_ns")
        assert steps.select(parts == pl.col("duration_ns")).to_series().all()


def test_a_custom_all_reduce_counts_as_communication(corpus):
    run = corpus("b200-eager")
    query = "select sum(duration_ns) from events where category = 'kernel' and name ~ '{}'"
    library, custom = (run.sql(query.format(p)).item() for p in (".*nccl.*", ".*all_reduce.*"))
    assert run.summary().ranks["comm_ns"].item() == pytest.approx(library + custom, rel=0.01)


@pytest.mark.parametrize(("name", "values"), with_peer("step_breakdown_us"))
def test_steps_equal_the_tensorboard_plugins(corpus, name, values):
    steps = corpus(name).steps().to_dicts()
    for row, peer in zip(steps, values["step_breakdown_us"], strict=True):
        # The plugin leaves out the moment between two markers.
        between = row["duration_ns"] - 1000 * sum(v for k, v in peer.items() if k != "Step")
        assert 0 <= between < 100_000
        assert row["compute_ns"] == 1000 * peer["Kernel"]
        assert row["exposed_copy_ns"] == 1000 * (peer["Memcpy"] + peer["Memset"])
        assert row["input_wait_ns"] == 1000 * peer["DataLoader"]


TOP_OPS = "top_operators_from_ops_summary_csv"


# For vLLM, TraceLens names the ops inside graphs from a second trace, which is not here.
@pytest.mark.parametrize(("name", "values"), with_peer(TOP_OPS, leave_out="vllm"))
def test_device_time_per_op_equals_tracelens(corpus, name, values):
    # Its report on SGLang splits each op further, which for the largest row means by shape.
    is_split = "sglang" in name
    rows = corpus(name).ops(by="shape" if is_split else "name")
    for op in values[TOP_OPS][: 1 if is_split else None]:
        ours = rows.filter(name=op["name"])["self_device_ns"].max()
        assert ours / 1e6 == pytest.approx(op["direct_kernel_ms"], rel=1e-3)


@pytest.mark.parametrize(("name", "values"), with_peer("longest_nccl_kernel"))
def test_collective_metadata_equals_htas(corpus, name, values):
    rows = corpus(name).sql(
        "select operation, in_bytes, out_bytes, group_name, group_ranks from collectives c "
        "join events e on e.id = c.event order by duration_ns desc"
    )
    peer = values["longest_nccl_kernel"]
    assert len(rows) == values["nccl_kernels"]
    assert rows.row(0) == (
        "all_reduce",
        4 * peer["in_elements"],
        4 * peer["out_elements"],
        "0",
        "[0,1]",
    )


def test_folders_of_real_files(corpus):
    def layout(name):
        return corpus(name).summary().ranks.select("rank", "captures", "steps").rows()

    assert layout("dlrm-8rank") == [(rank, 1, 1) for rank in range(8)]
    assert layout("resnet50-dataloader-2021/workers0") == [(0, 2, 12)]
    assert layout("resnet18-memory-mi300x") == [(0, 1, 5)]
    # One process, but two workloads under different names.
    assert layout("vllm-graphs") == [(0, 1, 1)]
    assert corpus("resnet50-dataloader-2021").table("captures")["source"][0].startswith("workers4/")
    assert corpus("rocm-mi250-toy").steps()["complete"].to_list() == [True, False]


@pytest.mark.parametrize(("name", "facts"), cases(CORPUS))
@pytest.mark.slow
def test_export_then_open_gives_the_same_tables(corpus, tmp_path, name, facts):
    run = corpus(name)
    for output in ("out.json", "saved"):
        assert_same_tables(run, steplens.open(run.export(tmp_path / output)))


@pytest.mark.parametrize("name", ["ddp-nccl-metadata-a100", "b200-eager", "resnet18-memory-mi300x"])
def test_the_python_scanner_gives_the_same_tables(corpus, native, cache, monkeypatch, name):
    fast = corpus(name)
    monkeypatch.setenv("STEPLENS_CACHE", str(cache))
    monkeypatch.setenv("STEPLENS_SCANNER", "python")
    assert_same_tables(fast, corpus(name))


@pytest.mark.parametrize(("name", "truth"), cases(RECORDED))
def test_recordings_equal_what_the_training_loop_measured(shared, name, truth):
    run = steplens.open(shared / "recorded" / name)
    assert run.summary().ranks["rank"].to_list() == list(range(truth["world_size"]))
    for rank, facts in truth["ranks"].items():
        steps, ops = run.steps(rank=rank), run.ops(rank=rank)
        assert steps["step"].to_list() == list(range(4, 14)) and steps["complete"].all()
        measured = statistics.mean(facts["step_ms"])
        assert steps["duration_ns"].mean() / 1e6 == pytest.approx(measured, rel=0.05)
        for prefix, mean_ms in facts["mean_ms_per_step_in_trace"].items():
            named = ops["name"] == prefix if "::" in prefix else ops["name"].str.starts_with(prefix)
            rows = steps if prefix == "ProfilerStep" else ops.filter(named)
            assert rows["host_ns"].sum() / 1e7 == pytest.approx(mean_ms, abs=0.006)


def test_the_planted_slow_loader_is_input_wait(shared):
    waits = steplens.open(shared / "recorded/slow_loader").steps()["input_wait_ns"]
    assert waits.min() >= 30e6 and waits.mean() < 32e6


def test_a_jax_chrome_trace_loses_no_slice(shared):
    run = steplens.open(shared / "recorded/jax8/h0.trace.json.gz")
    assert run.sql("select count(*) from events where kind != 'step'").item() == 43695


@pytest.mark.parametrize(
    ("name", "ranks", "steps", "median_ms"),
    [
        ("two-runs-one-folder", 1, 6, 0.865),
        ("vllm-engine-loop", 1, 18, 12.47),
        ("nsys-slow-first-step", 1, 13, 31.4),
        ("nsys-layers-as-steps", 1, 10, 217),
        ("nsys-named-steps", 1, 15, 224),
        ("nsys-graph-replays", 1, 10, 781),
        ("merged-4-ranks", 4, 3, 47.2),
        ("ascend-npu", 1, 1, 14.09),
    ],
)
def test_steps_of_files_from_the_field(shared, name, ranks, steps, median_ms):
    rows = steplens.open(shared / "field" / name).summary().ranks
    assert rows["steps"].to_list() == [steps] * ranks
    assert rows["step_ns"][0] / 1e6 == pytest.approx(median_ms, rel=0.03)


def test_forward_passes_after_marked_training_steps(shared):
    kinds = steplens.open(shared / "field/nsys-named-steps").summary().kinds
    assert kinds.select("kind", "steps").rows() == [("train", 5), ("eval", 10)]
    assert kinds["step_ns"][1] / 1e6 == pytest.approx(67, rel=0.03)
