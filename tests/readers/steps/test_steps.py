"""What a step is. Times are microseconds, and each answer can be worked out from the events."""

import itertools
from pathlib import Path

import polars as pl
import pytest

import steplens
from tests import traces
from tests.traces import ALL_REDUCE, LOADER, US, annotation, frame, kernel, kinds_of, op, step

MS = 1000
BACKWARD = "autograd::engine::evaluate_function: MmBackward0"
OPTIMIZER = "Optimizer.step#SGD.step"
_ids = itertools.count(1000)


def work(name, at, length, runs_at=None, call="cudaLaunchKernel", **more):
    """A launch, and its kernel."""
    number = next(_ids)
    start = at if runs_at is None else runs_at
    return [traces.launch(number, at, 1, call), kernel(name, start, length, number, **more)]


def one_by_one(names, at=0, length=100):
    return [e for place, name in enumerate(names) for e in work(name, at + place * length, length)]


def lengths(run):
    return [duration / US for duration in run.steps()["duration_ns"]]


def headline(run):
    return repr(run.summary()).splitlines()[0]


def model_calls(name=lambda n: f"step {n}", starts=range(0, 100 * MS, 10 * MS)):
    """Markers of 2 ms that launch 1.8 ms of kernels."""
    return [
        event
        for number, at in enumerate(starts)
        for event in [annotation(name(number), at, 2 * MS), *work("gemm", at + 100, 1800)]
    ]


def test_the_time_between_markers_is_in_the_steps(open_events):
    run = open_events(model_calls())
    assert lengths(run) == [10 * MS] * 9 + [2 * MS]
    assert run.steps()["host_ns"].to_list() == [2 * MS * US] * 10
    assert headline(run) == "Typical step 10.0 ms: 82% idle, 18% compute."


@pytest.mark.parametrize(("sampled", "last"), [(5, (12 * MS, True)), (4, (11 * MS, False))])
def test_an_engine_samples_between_its_markers(open_events, sampled, last):
    events = []
    for number, at in enumerate(range(0, 60 * MS, 12 * MS)):
        events += [annotation("step[DECODE bs=4]", at, 11 * MS), *work("gemm", at, 11 * MS)]
        events += work("sample", at + 11 * MS, MS) if number < sampled else []
    run = open_events(events)
    rows = run.steps().select("duration_ns", "compute_ns", "complete").rows()
    assert rows[:4] == [(12 * MS * US, 12 * MS * US, True)] * 4
    assert (rows[4][0] / US, rows[4][2]) == last
    assert "sample" in run.kernels(steps=0)["name"]


@pytest.mark.parametrize("older", ["same stream", "other stream", "not recorded"])
def test_older_work_is_in_no_step(open_events, older):
    stream = 8 if older == "other stream" else 7
    events = [kernel("old", at, 10 * MS, stream=stream) for at in range(0, 460 * MS, 10 * MS)]
    events = [] if older == "not recorded" else events
    run = open_events([*events, step(1, 0, 500), *work("gemm", 100, 10 * MS, runs_at=460 * MS)])
    assert run.steps().select("start_ns", "duration_ns").rows() == [(460 * MS * US, 10 * MS * US)]
    assert run.kernels(steps=1)["name"].to_list() == ["gemm"]
    assert headline(run) == "Typical step 10.0 ms: 100% compute."


def test_work_whose_launch_went_unrecorded_is_not_older(open_events):
    calls = [traces.launch(5, 1, 1, "cudaGetDevice"), traces.launch(9, 50)]
    run = open_events([step(1, 0, 100), *calls, kernel("triton", 10, 30, 7), kernel("k", 60, 5, 9)])
    assert run.steps().select("duration_ns", "compute_ns").rows() == [(100 * US, 35 * US)]


def test_a_trace_with_no_launches_has_no_older_work(open_events):
    run = open_events([step(1, 0, 100), kernel("k", 10, 80)])
    assert run.steps().select("duration_ns", "compute_ns").rows() == [(100 * US, 80 * US)]


def test_the_headline_is_of_the_typical_step_and_the_next_line_of_the_slow_one(open_events):
    events, at = [], 0
    for number in range(10):
        wait = 900 * MS if number == 6 else 0
        events += [step(number, at, wait + 10 * MS), annotation(LOADER, at, wait)]
        events += work("gemm", at + wait, 10 * MS)
        at += wait + 10 * MS
    run = open_events(events)
    assert repr(run.summary()).splitlines()[:2] == [
        "Typical step 10.0 ms: 100% compute.",
        "Step 6 takes 91% of the time, 910 ms: 900 ms more input wait.",
    ]
    (row,) = run.summary().ranks.to_dicts()
    assert (row["typical_step_ns"], row["mean_step_ns"]) == (10 * MS * US, 100 * MS * US)
    for findings in (run.summary().findings, run.diagnose().findings):
        assert findings["kind"][0] == "loader_stall"
        assert findings["recoverable_ns"].max() <= 10 * MS * US


def test_the_wait_for_a_profiler_that_starts_late_is_not_the_jobs(tmp_path):
    for rank in range(2):
        late = 2000 * MS if rank else 0
        events = [step(0, late, 2020 * MS - late), *work("gemm", late, 19_800)]
        events += work(ALL_REDUCE, late + 19_800, 2000 * MS + 200 - late, stream=20)
        for number, at in enumerate(range(2020 * MS, 2200 * MS, 20 * MS), 1):
            events += [step(number, at, 20 * MS), *work("gemm", at, 19_800)]
            events += work(ALL_REDUCE, at + 19_800, 200, stream=20)
        traces.write(tmp_path / f"rank{rank}.json", events, rank=rank, world_size=2)
    run = steplens.open(tmp_path)
    assert headline(run) == "Typical step 20.0 ms: 99% compute."
    assert run.summary().ranks["typical_exposed_comm_ns"].to_list() == [200 * US] * 2
    assert run.diagnose().findings.filter(pl.col("share") > 0.05)["kind"].to_list() in (
        [],
        ["dominant_op"],
    )
    assert run.path(by="kind").filter(kind="compute")["share"].item() > 0.95


BLOCK = ["layer_norm", "gemm_qkv", "attention", "gemm_out", "add", "gemm_up", "gelu", "gemm_down"]


@pytest.mark.parametrize("passes", [2, 3, 10])
@pytest.mark.parametrize("ends", [("embedding", "loss"), ("first", "last"), ("gemm_up", "add")])
def test_a_step_is_the_outermost_cycle(open_events, passes, ends):
    one = [ends[0], *BLOCK * 16, ends[1]]
    run = open_events(one_by_one(one * passes))
    assert lengths(run) == [100 * len(one)] * passes
    assert run.steps().select("complete", "inferred").unique().rows() == [(True, True)]


def test_ops_show_the_cycle_after_the_model_is_built(open_events):
    building = ["aten::empty", "aten::normal_", "aten::zero_"] * 40
    one = ["aten::embedding", *["aten::linear", "aten::relu"] * 16, "aten::cross_entropy_loss"]
    names = [*building, *one * 4, "aten::mean", "aten::stack"]
    run = open_events([op(name, 100 * place, 100) for place, name in enumerate(names)])
    assert lengths(run) == [100 * len(one)] * 4
    assert run.steps()["start_ns"][0] == 100 * len(building) * US


def test_micro_batches_are_no_steps_and_logging_makes_no_longer_step(open_events):
    micro = ["embedding", *BLOCK * 3, "loss", *["gemm_backward", "norm_backward"] * 3]
    one = [*micro * 4, "fused_adam"]
    names = [name for number in range(12) for name in one + ["reduce"] * (number % 3 == 2)]
    run = open_events(one_by_one(names))
    assert run.summary().ranks.select("steps", "step_kind").row(0) == (12, "train")


FORWARD_BLOCKS = [ALL_REDUCE, *BLOCK] * 12
BACKWARD_BLOCKS = [ALL_REDUCE, *(f"{name}_grad" for name in BLOCK)] * 12
ONE_STEP = ["embedding", *FORWARD_BLOCKS, "loss", *BACKWARD_BLOCKS, "update"]


@pytest.mark.parametrize(
    "names",
    [ONE_STEP, ONE_STEP + ONE_STEP[:120], ONE_STEP[60:], FORWARD_BLOCKS + BACKWARD_BLOCKS],
    ids=["one", "one and a half", "most of one", "no ends"],
)
def test_under_two_steps_of_blocks_are_one_window(open_events, names):
    assert open_events(one_by_one(names)).steps()["source"].to_list() == ["window"]


def test_numbered_blocks_are_no_steps_however_well_they_repeat(open_events):
    ranges = [annotation(f"FSDP::pre_forward (blocks.{n})", 900 * n, 50) for n in range(12)]
    run = open_events([*one_by_one(FORWARD_BLOCKS), *ranges])
    assert run.steps()["source"].to_list() == ["window"]


def test_modules_tell_passes_apart_where_all_layers_run_the_same_ops(open_events):
    ops = [op(("aten::linear", "aten::relu")[n % 2], 10 * n, 10) for n in range(60)]
    modules = [frame(f"nn.Module: Block_{n % 6}", 20 * n, 20) for n in range(30)]
    assert lengths(open_events(ops + modules)) == [120] * 5
    assert open_events(ops).steps()["source"].to_list() == ["window"]


def test_blocks_after_a_stem_are_one_window_and_a_solvers_short_loop_is_not(open_events):
    assert len(open_events(one_by_one(["conv", "permute", *BLOCK * 12])).steps()) == 1
    assert lengths(open_events(one_by_one(["fan1", "fan2"] * 300, length=5))) == [10] * 300


def test_a_lone_marker_after_all_the_work_is_no_step(open_events):
    assert lengths(open_events([*update(0), step(0, MS + 5, 14)])) == [MS]


def test_an_early_kineto_trace_files_a_users_range_as_an_op(open_events):
    named = {"Trace name": "PyTorch Profiler", "Trace iteration": 0}
    function = op("MyFunction", 50, 10, named | {"Sequence number": 3})
    run = open_events([op("inference", 0, 100, named), op("aten::mm", 10, 30, named), function])
    assert run.steps()["compute_ns"].item() == 40 * US


def test_two_engines_at_once_are_never_averaged(tmp_path):
    for pid, period in ((100, 10 * MS), (200, 11 * MS)):
        events = model_calls(starts=range(10**9, 10**9 + 10 * period, period))
        events = [event | {"pid": pid} if event["pid"] else event for event in events]
        traces.write(tmp_path / f"engine_{pid}.json", events, rank=0, world_size=1)
    run = steplens.open(tmp_path)
    assert run.summary().ranks["step_ns"].to_list() == [10 * MS * US, 11 * MS * US]
    assert headline(run).startswith("Typical step 10.0 ms") and "other jobs" in repr(run.summary())
    assert steplens.compare(run, run).old_step_ns == 10 * MS * US


@pytest.mark.parametrize(
    ("name", "steps", "source"),
    [
        ("one-pass", 1, "window"),
        ("two-passes", 2, "repetition"),
        ("kernels-only", 7, "repetition"),
        ("graph", 10, "graph"),
    ],
)
def test_unmarked_passes_of_a_six_layer_transformer_on_an_h100(name, steps, source):
    """Without the profiler, the loop's own clock gave 23.4 ms a pass."""
    rows = steplens.open(Path(__file__).parents[1] / "h100" / f"{name}.json.gz").steps()
    assert rows.select("source", "complete").rows() == [(source, True)] * steps
    assert steps == 1 or rows["duration_ns"].min() == pytest.approx(23.4e6, rel=0.04)


def test_a_jax_trace_that_stops_inside_its_first_program_has_no_whole_step_or_pause(open_events):
    def span(name, at, length, thread=1, **args):
        return {
            "ph": "X",
            "pid": 1,
            "tid": thread,
            "name": name,
            "ts": at,
            "dur": length,
            "args": args,
        }

    events = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "/host:CPU"}}]
    events += [span("dot.1", 20, 2330, 2, hlo_module="jit_update", hlo_op="dot.1", run_id="7")]
    for number, at in enumerate([*range(0, 200, 10), *range(3000, 3100, 10)]):
        events += [span("train", at, 9, step_num=str(number))]
        events += [span("PjitFunction(update)", at + 1, 7)]
        events += [span("CommonPjRtLoadedExecutable::ExecuteHelperOnSingleDevice", at + 2, 5)]
    rows = open_events(events).steps()
    assert rows.select("step", "complete").rows() == [(number, False) for number in range(30)]


def replay(at, runs_at, names=("a", "b", "c"), length=MS):
    number = next(_ids)
    nodes = [kernel(name, runs_at + length * n, length, number) for n, name in enumerate(names)]
    return [traces.launch(number, at, 5, "cudaGraphLaunch"), *nodes]


def test_replays_of_a_graph_are_steps_and_its_capture_loses_nothing(open_events):
    capture = [traces.launch(1, -90, 1, "cudaStreamBeginCapture"), traces.launch(2, -80)]
    capture += [traces.launch(3, -70), traces.launch(4, -60, 1, "cudaStreamEndCapture")]
    replays = [event for n in range(10) for event in replay(10 * n, 3 * MS * n)]
    run = open_events([*capture, *replays])
    assert lengths(run) == [3 * MS] * 10
    assert run.steps().select("source", "complete").unique().rows() == [("graph", True)]
    assert "lost_kernels" not in kinds_of(run.notes)


def test_training_steps_that_are_replayed_are_no_evaluation(open_events):
    events = [step(n, MS * n, MS) for n in range(4)] + update(0)
    events += [e for at in (MS, 2 * MS, 3 * MS) for e in replay(at, at, ["a", "a_backward"], 400)]
    assert open_events(events).steps()["kind"].to_list() == ["train"] * 4


def test_graphs_that_take_turns_make_one_step(open_events):
    graphs = [("embedding", "a"), *[("b", "a")] * 4, ("b", "lm_head")] * 5
    events = [e for n, names in enumerate(graphs) for e in replay(10 * n, 2 * MS * n, names)]
    assert lengths(open_events(events)) == [12 * MS] * 5


@pytest.mark.parametrize(
    "name",
    [
        "[Executor] _forward_step {}: 0 ctx reqs, 8 gen reqs",
        "step[DECODE bs={}]",
        "execute_context_0(0)_generation_{}(32)",
        "execute_model: {} reqs, 8 toks",
        "scheduler.run_batch",
        "[pl][profile]run_training_batch",
        "train_step",
        "Warm-up Step {}",
        "iteration{}",
        "## batch {} ##",
        "epoch_0_step_{}",
    ],
)
def test_names_of_steps_and_a_range_written_twice(open_events, name):
    starts = [0, 9 * MS, 21 * MS, 29 * MS, 40 * MS]
    events = model_calls(name.format, starts)
    events += [annotation(name.format(n), at + 10, MS) for n, at in enumerate(starts)]
    run = open_events(events)
    assert lengths(run) == [9 * MS, 12 * MS, 8 * MS, 11 * MS, 2 * MS]
    assert run.steps()["name"][1] == name.format(1)


@pytest.mark.parametrize(
    "name", ["Step 1: load", "scheduler_step", "forward_step", "micro_batch3", "step[DRAFT bs=1]"]
)
def test_names_of_parts_of_steps_mark_none(open_events, name):
    events = [annotation(name, at, 20) for at in (10, 50, 700)] + work("gemm", 0, MS)
    assert open_events(events).steps()["source"].to_list() == ["window"]


def test_an_engines_function_marks_steps_only_when_it_has_work(open_events):
    name = "vllm/v1/worker/gpu_model_runner.py(2000): execute_model"
    events = [frame(name, at, 900) for at in range(0, 6 * MS, MS)]
    events += [event for at in (0, 2 * MS, 4 * MS) for event in work("gemm", at + 5, 800)]
    assert lengths(open_events(events)) == [2 * MS, 2 * MS, 900]


def update(at):
    """A step of 1 ms that has a forward pass, a backward pass and an optimizer."""
    events = [op("aten::embedding", at, 100), op("aten::linear", at + 100, 100)]
    events += [op("aten::relu", at + 200, 100), op("aten::mse_loss", at + 300, 100)]
    return [*events, op(BACKWARD, at + 400, 400), annotation(OPTIMIZER, at + 800, 200)]


def evaluation(at):
    """The forward pass alone, in 400 µs."""
    return update(at)[:4]


@pytest.mark.parametrize("name", ["ProfilerStep#{}", "iteration {}"])
def test_the_users_marker_wins_over_the_optimizers(open_events, name):
    events = [event for at in range(0, 12 * MS, MS) for event in update(at)]
    events += [annotation(name.format(n), 4 * MS * n, 4 * MS) for n in range(3)]
    run = open_events(events)
    assert lengths(run) == [4 * MS] * 3 and not run.steps()["inferred"].any()


def test_of_nested_markers_the_outer_wins(open_events):
    events = [event for at in range(0, 4 * MS, MS) for event in update(at)]
    events += [annotation("train_step", at, MS) for at in range(0, 4 * MS, MS)]
    events += [annotation(f"iteration {n}", 2 * MS * n, 2 * MS) for n in (0, 1)]
    assert lengths(open_events(events)) == [2 * MS] * 2


def test_a_range_called_step_around_the_optimizer_closes_the_step(open_events):
    events = [event for at in range(0, 4 * MS, MS) for event in update(at)[:-1]]
    events += [annotation("step", at + 800, 200) for at in range(0, 4 * MS, MS)]
    run = open_events(events)
    assert lengths(run) == [MS] * 4 and run.steps()["start_ns"][0] == 0


def test_an_optimizer_that_steps_group_by_group_closes_one_step(open_events):
    events = [event for at in range(0, 4 * MS, MS) for event in update(at)[:-1]]
    events += [
        annotation(OPTIMIZER, at + 800 + 20 * group, 20)
        for at in range(0, 4 * MS, MS)
        for group in range(10)
    ]
    assert lengths(open_events(events)) == [MS] * 4


def interrupted(marked, what):
    """Six steps, with 4 ms of something else after the third."""
    starts = [0, MS, 2 * MS, 7 * MS, 8 * MS, 9 * MS]
    events = [event for at in starts for event in update(at)]
    events += [annotation("train_step", at, MS) for at in starts if marked]
    if what == "evaluation":
        return events + [event for at in range(3 * MS, 7 * MS, 400) for event in evaluation(at)]
    return [*events, annotation(LOADER if what == "loading" else "save", 3 * MS, 4 * MS)]


@pytest.mark.parametrize("marked", [True, False])
def test_a_pause_has_a_row_of_its_own(open_events, marked):
    run = open_events(interrupted(marked, "checkpoint"))
    assert run.steps().select("step", "kind", "duration_ns").rows() == [
        *((number, "train", MS * US) for number in range(3)),
        (None, "pause", 4 * MS * US),
        *((number, "train", MS * US) for number in range(3, 6)),
    ]
    assert run.summary().ranks.select("steps", "mean_step_ns").row(0) == (6, MS * US)
    assert "1 pause of 4.00 ms (40% of the time)" in repr(run.summary())
    assert "pauses" in kinds_of(run.diagnose().notes)


def test_every_command_and_page_takes_pauses_on_many_ranks(tmp_path, cli):
    events = interrupted(True, "checkpoint")
    events += [op("gloo:all_reduce", at + 700, 50, tid=2) for at in (0, MS, 2 * MS, 5 * MS, 7 * MS)]
    for rank in range(12):
        traces.write(tmp_path / "job" / f"rank{rank}.json", events, rank=rank, world_size=12)
    for command in ("summary", "diagnose", "path", "idle", "comm", "ranks", "ops", "roofline"):
        assert cli(command, tmp_path / "job").code == 0
    lines = cli("steps", tmp_path / "job").out.splitlines()
    assert ["pause" in line for line in lines[1:8]] == [False] * 3 + [True] + [False] * 3
    assert cli("report", tmp_path / "job", "-o", tmp_path / "report.html").code == 0


@pytest.mark.parametrize("marked", [True, False])
def test_evaluation_has_steps_of_its_own_kind(open_events, marked):
    run = open_events(interrupted(marked, "evaluation"))
    assert run.steps()["kind"].to_list() == ["train"] * 3 + ["eval"] * 10 + ["train"] * 3
    kinds = run.summary().kinds.select("kind", "steps", "step_ns")
    assert kinds.rows() == [("train", 6, MS * US), ("eval", 10, 400 * US)]
    assert run.summary().ranks["mean_step_ns"].item() == MS * US
    assert steplens.compare(run, run).old_step_ns == MS * US


@pytest.mark.parametrize("marked", [True, False])
def test_waiting_for_a_loader_is_never_a_pause(open_events, marked):
    steps = open_events(interrupted(marked, "loading")).steps()
    assert steps["kind"].to_list() == ["train"] * 6
    assert steps["input_wait_ns"].sum() == 4 * MS * US


def test_a_host_that_waits_for_its_own_steps_makes_no_pause(open_events):
    events = []
    for number in range(12):
        at = number // 4 * 40 * MS + number % 4 * 200
        events += [annotation("train_step", at, 150), *work("k", at, 10 * MS, 10 * MS * number)]
    assert lengths(open_events(events)) == [10 * MS] * 12


def test_compare_reports_pauses_apart_from_the_step(open_events):
    steady = open_events([event for at in range(0, 6 * MS, MS) for event in update(at)])
    found = steplens.compare(steady, open_events(interrupted(False, "checkpoint")))
    assert (found.delta_ns, found.old_pause_ns, found.new_pause_ns) == (0, 0, 4 * MS * US // 6)
    assert "Pauses, which are in no step, went from 0 to 667 µs" in repr(found)


@pytest.mark.parametrize("name", ["run.json", "saved"])
@pytest.mark.parametrize("steps", [None, "0-5"])
def test_kinds_and_pauses_survive_an_export(open_events, tmp_path, name, steps):
    run = open_events(interrupted(True, "checkpoint"))
    again = steplens.open(run.export(tmp_path / name, steps=steps))
    assert again.steps().equals(run.steps(steps=steps))


def test_a_half_written_file_is_shown_first_and_is_in_no_figure(tmp_path):
    for rank in range(4):
        text = traces.text(traces.training(), rank=rank, world_size=4)
        whole = text if rank < 3 else text[: text.index('"ts": 55')]
        (tmp_path / f"rank{rank}.json").write_text(whole)
    run = steplens.open(tmp_path)
    assert repr(run.summary()).splitlines()[:2] == [
        "Typical step 100 µs: 44% compute, 21% idle, 20% input wait.",
        "Rank 3 is incomplete, and in no figure: it has no whole step.",
    ]
    assert run.summary().ranks["step_ns"].to_list() == [100 * US] * 3 + [None]
    assert run.idle()["rank"].to_list() == [0, 1, 2]
    assert run.stragglers().is_empty() and run.ranks()["rank"].to_list() == [0, 1, 2, 3]
    assert steplens.compare(run, run).old_step_ns == 100 * US
    assert run.diagnose().findings["recoverable_ns"].max() < 100 * US


@pytest.fixture
def requests(tmp_path):
    """Nothing repeats in them but their range."""
    starts = [0, 3 * MS, 5 * MS, 9 * MS]
    events = [annotation(f"serve(user={n})", at, MS) for n, at in enumerate(starts)]
    events += [e for n, at in enumerate(starts) for e in work(f"k{n}", at, MS)]
    return traces.write(tmp_path / "requests.json", [*events, annotation("main", 0, 10 * MS)])


def test_with_no_steps_the_ranges_that_could_mark_them_are_named(requests, cli):
    notes = {note["kind"]: note["message"] for note in cli(requests, "--json").json["notes"]}
    assert notes["no_steps"].endswith(r"--step-marker could take 'serve\(user=\d+\)', 'main'")


@pytest.mark.parametrize("marker", [r"serve\(user=\d+\)", "serve(user=", "^k"])
def test_a_chosen_marker_wins(requests, tmp_path, cli, marker):
    expected = [3 * MS * US, 2 * MS * US, 4 * MS * US, MS * US]
    saved = steplens.open(requests).export(tmp_path / "saved")
    for path in (requests, saved):
        rows = cli("steps", path, "--step-marker", marker, "--json").json["rows"]
        assert [row["duration_ns"] for row in rows] == expected
    assert len(steplens.open(requests).steps()) == 1
    for name in ("marked.json", "marked"):
        kept = steplens.open(requests, step_marker=marker).export(tmp_path / name)
        assert steplens.open(kept).steps()["duration_ns"].to_list() == expected


def test_a_marker_that_matches_nothing_is_refused(requests, cli):
    refusal = cli(requests, "--step-marker", "trian").refusal
    assert "requests.json" in refusal and "'trian'" in refusal and "could take 'serve" in refusal


def test_at_most_three_notes_stand_under_a_result(tmp_path, cli):
    events = [op("aten::mm", 0, 5), traces.launch(1, 1), traces.launch(2, 2), op("bad", 3, -1)]
    events += [kernel("k", 9, 1, 1), kernel("k", 19, 1), {"ph": "P", "name": "x", "ts": 1}]
    path = traces.write(tmp_path / "t.json", events)
    said = [line for line in cli(path).out.splitlines() if line.startswith(("note:", "warning:"))]
    more = len(cli(path, "--json").json["notes"]) - 3
    assert [line.split(":")[0] for line in said] == ["warning"] * 3
    assert cli(path).out.endswith(f"and {more} more notes; --json lists all\n")
