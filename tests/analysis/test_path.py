"""The critical path and the replay, against a simulation that really runs the change."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steplens
from steplens.analysis.sampling import ReplayBudget
from tests.machine import COMPUTE, Rank, collective, repeated, repeated_on
from tests.traces import US, by_name, kernel, launch, op, step, write

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
SIDE = 9


def replayed(run, **how):
    return run.path(by="step", **how)["replayed_ns"].mean()


def two_streams(rank, main=1000, side=300):
    rank.op(side, "side", stream=SIDE)
    rank.op(main, "main")
    rank.wait_stream(COMPUTE, SIDE)
    rank.op(100, "last")
    rank.sync()


@pytest.mark.parametrize("sync_records", [False, True])
def test_halving_a_critical_kernel_helps_and_halving_a_hidden_one_does_not(
    open_ranks, sync_records
):
    run = open_ranks(repeated(two_streams, sync_records=sync_records))
    assert len(run.table("waits")) == 4 * sync_records
    whole = replayed(run)
    assert whole == run.steps()["duration_ns"].mean()
    assert replayed(run, what_if="side", speedup=2) == pytest.approx(whole, abs=5 * US)
    assert replayed(run, what_if="main", speedup=2) == pytest.approx(whole - 500 * US, abs=5 * US)
    assert "side" not in run.path().filter(kind="compute")["name"]


@pytest.mark.parametrize("sync_records", [False, True])
def test_a_wait_that_cost_nothing_limits_the_gain(open_ranks, sync_records):
    run = open_ranks(repeated(two_streams, sync_records=sync_records))
    truth = repeated(lambda rank: two_streams(rank, main=0)).mean_step_ns
    assert replayed(run, what_if="main") == pytest.approx(truth, rel=0.02)
    assert "side" in run.path(what_if="main").filter(kind="compute")["name"]


def test_slowing_a_hidden_kernel_uses_up_its_slack_first(open_ranks):
    truth = repeated(lambda rank: two_streams(rank, side=1500)).mean_step_ns
    run = open_ranks(repeated(two_streams))
    assert replayed(run, what_if="side", speedup=0.2) == pytest.approx(truth, rel=0.02)


instructions = st.lists(
    st.tuples(
        st.sampled_from(["a", "a", "b", "b", "host", "wait", "item", "sync"]),
        st.sampled_from([COMPUTE, SIDE]),
        st.integers(60, 400),
    ),
    min_size=3,
    max_size=14,
)


@settings(max_examples=60)
@given(instructions, st.sampled_from([0.5, 2, 4]))
def test_any_program_replays_as_it_would_run(open_ranks, program, speedup):
    def run(rank, factor):
        for what, stream, time in [("a", COMPUTE, 100), ("b", SIDE, 100), *program]:
            if what in "ab":
                rank.launch(f"kernel_{what}", time / factor if what == "a" else time, stream)
            elif what == "host":
                with rank.span("aten::view"):
                    rank.idle(time)
            elif what == "wait":
                rank.wait_stream(stream, COMPUTE + SIDE - stream)
            else:
                rank.item() if what == "item" else rank.sync()
        rank.sync()

    recorded = repeated(lambda rank: run(rank, 1), steps=2, sync_records=True)
    truth = repeated(lambda rank: run(rank, speedup), steps=2).mean_step_ns
    opened = open_ranks(recorded)
    assert replayed(opened) == recorded.mean_step_ns
    predicted = replayed(opened, what_if="kernel_a", speedup=speedup)
    assert predicted == pytest.approx(truth, rel=0.03, abs=10 * US)
    path = opened.path(what_if="kernel_a", speedup=speedup)
    assert path["per_step_ns"].sum() == pytest.approx(predicted, abs=len(path))


def test_a_host_that_is_ahead_sets_the_pace_once_the_gpu_is_fast(open_ranks):
    def program(rank, time=100):
        for _ in range(20):
            rank.op(time, host=40)

    truth = repeated(lambda rank: program(rank, 10), steps=8).mean_step_ns
    run = open_ranks(repeated(program, steps=8))
    faster = replayed(run, what_if="matmul", speedup=10, steps="10-11")
    assert faster == pytest.approx(truth, rel=0.03)


def test_a_full_launch_queue_is_no_host_time(open_ranks):
    def program(rank, time=50):
        for _ in range(400):
            rank.op(time)

    run = open_ranks(repeated(program, steps=5, queue_depth=600))
    truth = repeated(lambda rank: program(rank, 25), steps=5, queue_depth=600).mean_step_ns
    assert replayed(run, what_if="matmul", speedup=2) == pytest.approx(truth, rel=0.02)
    assert run.path(by="kind").row(0, named=True)["kind"] == "compute"


def test_the_path_of_a_host_bound_step_is_the_hosts_ops(open_ranks):
    def program(rank):
        rank.load(2000)
        rank.op(5, "aten::add", host=300)
        with rank.backward():
            rank.op(5, "aten::mul", host=700)

    rows = open_ranks(repeated(program)).path()
    assert rows["kind"].to_list()[:3] == ["input", "host", "host"]
    assert rows["name"].to_list()[1:3] == ["aten::mul", "aten::add"]
    assert rows["per_step_ns"].to_list()[:3] == pytest.approx([2e6, 706e3, 306e3], rel=0.005)


def test_every_kernel_of_a_graph_is_on_the_path_with_no_op(open_events):
    events = [step(1, 0, 20), op("replay", 1, 10), launch(1, 2, 5, "cudaGraphLaunch")]
    events += [kernel(name, 10 + 30 * at, 30, 1) for at, name in enumerate("abc")]
    rows = open_events(events).path().filter(kind="compute")
    assert rows.select("name", "op", "per_step_ns").rows() == [(n, None, 30 * US) for n in "abc"]


def test_the_longer_branch_of_a_graph_is_the_critical_one(open_events):
    events = [step(1, 0, 20), launch(1, 2, 5, "cudaGraphLaunch"), kernel("fork", 10, 100, 1)]
    events += [kernel("short", 111, 50, 1), kernel("long", 111, 200, 1, stream=8)]
    events += [kernel("join", 312, 100, 1)]
    run = open_events(events)
    assert set(run.path().filter(kind="compute")["name"]) == {"fork", "long", "join"}
    assert replayed(run, what_if="long") == pytest.approx(262 * US, abs=3 * US)


def test_the_path_crosses_to_the_rank_that_came_last(open_ranks):
    def program(ranks, slow=3000):
        for rank in ranks:
            rank.op(*((slow, "slow") if rank.number == 2 else (1000, "usual")))
        collective(ranks, 500)

    run = open_ranks(repeated_on(4, program), skews=[0, 7000, -90_000, 15])
    times = by_name(run.path().filter(pl.col("kind") != "host"), "per_step_ns")
    assert "usual" not in times
    assert (times["slow"], times["nccl:allreduce"]) == pytest.approx((3e6, 5e5), rel=0.01)
    assert run.path(by="rank")["rank"].to_list() == [2, 0]
    truth = repeated_on(4, lambda ranks: program(ranks, 0))[0].mean_step_ns
    assert replayed(run, what_if="slow") == pytest.approx(truth, rel=0.01)
    free = repeated_on(4, program)[0].mean_step_ns - 500 * US
    assert replayed(run, what_if="communication") == pytest.approx(free, rel=0.01)


def test_a_wait_that_no_call_shows(open_events):
    events = [step(1, 0, 5000), op("aten::mm", 1, 10), launch(1, 2, 5), kernel("gemm", 10, 4980, 1)]
    assert replayed(open_events(events), what_if="gemm", speedup=2) == (5000 - 2490) * US


def test_a_delay_with_no_cause_is_unknown_and_stays(open_events):
    events = [step(1, 0, 30), launch(1, 2), launch(2, 4), kernel("a", 5, 100, 1)]
    run = open_events([*events, kernel("b", 905, 100, 2)])
    with pytest.warns(steplens.SteplensWarning, match="does not show"):
        kinds = dict(run.path(by="kind").select("kind", "per_step_ns").rows())
    assert kinds["unknown"] == 800 * US
    assert replayed(run, what_if="a") == 905 * US


def test_a_module_speeds_up_with_its_kernels(open_ranks):
    def program(rank):
        for name, time in (("Attention_0", 1000), ("Mlp_0", 400)):
            with rank.frame(f"nn.Module: {name}"):
                rank.op(time)
        rank.sync()

    run = open_ranks(repeated(program))
    assert replayed(run) - replayed(run, what_if="Mlp*") == pytest.approx(400 * US, abs=3 * US)


def test_a_long_run_is_sampled_and_its_path_is_of_a_typical_step(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("steplens.analysis.path.THOROUGH", ReplayBudget(40, 2, 1))
    rank = Rank()
    for number in range(40):
        with rank.step():
            rank.load(40_000 if number in (11, 29) else 0)
            rank.op(1000)
            rank.sync()
    answer = cli("path", write(tmp_path / "t.json", rank.events), "--json").json
    assert len(answer["steps"]) < 10 and "sampled" in {note["kind"] for note in answer["notes"]}
    assert answer["step_ns"] == (rank.step_ends[2] - rank.step_ends[1]) * US
    assert answer["rows"][0]["per_step_ns"] == pytest.approx(1000 * US, rel=0.01)
    assert max(row["measured_ns"] for row in answer["steps"]) > 40_000 * US


def test_bad_requests_get_one_line(training_file, cli):
    assert "nothing in the replayed steps" in cli("path", training_file, "--what-if", "zzz").refusal
    assert "--what-if" in cli("path", training_file, "--speedup", "2").refusal
    for speedup in ("0", "-1", "nan", "1e-30"):
        refusal = cli("path", training_file, "--what-if", "host", f"--speedup={speedup}").refusal
        assert "speed-up" in refusal


def test_what_if_reads_as_a_sentence(tmp_path, cli):
    path = tmp_path / "t.json"
    path.write_text(repeated(two_streams).text())
    first = cli("path", path, "--what-if", "main", "--speedup", "2").out.splitlines()[0]
    assert first.startswith("If main were 2× as fast: 1.12 ms becomes about 6")


def poll(rank, until, name="cudaEventQuery", every=0):
    """Asks until the answer is yes."""
    while rank.now < until:
        rank.call(name, 3)
        rank.idle(every + 1)
    rank.call(name, 3)


def polling(where, kernel_us=2400, ahead=False, **how):
    """The device computes 96% of each step. `ahead` leaves a short kernel behind the event."""

    def program(rank):
        rank.thread = 3 if where == "marker's thread" else 1
        for _ in range(4):
            rank.op(kernel_us)
        done = rank.free_at[COMPUTE]
        if ahead:
            rank.launch("behind", 150, stream=COMPUTE)
        rank.thread = 2 if where == "other thread" else 1
        poll(rank, done, **how)
        rank.thread = 1
        with rank.span("aten::argmax"):
            rank.idle(350)

    return repeated(program, steps=3)


@pytest.mark.parametrize("where", ["same thread", "other thread", "marker's thread"])
@pytest.mark.parametrize(
    "how", [{}, {"name": "hipStreamQuery", "every": 90}, {"ahead": True, "every": 10}]
)
def test_polling_is_waiting_for_the_device(open_ranks, where, how):
    run = open_ranks(polling(where, **how))
    assert dict(run.path(by="kind")["kind", "share"].rows())["compute"] > 0.93
    truth = polling(where, kernel_us=1200, **how).mean_step_ns
    assert replayed(run, what_if="aten::mm", speedup=2) == pytest.approx(truth, rel=0.03)
    assert "host_pause" not in run.diagnose().findings["kind"]


def test_queries_between_ops_are_no_wait(open_ranks):
    def program(rank):
        for _ in range(10):
            rank.call("cudaEventQuery")
            rank.op(100, host=200)
            rank.call("cudaEventQuery")
            with rank.span("aten::view"):
                rank.idle(150)

    assert dict(open_ranks(repeated(program)).path(by="kind")["kind", "share"].rows())["host"] > 0.9


def test_the_path_leads_through_work_of_no_length(tmp_path):
    events = [kernel("first", 0, 1000), kernel("last", 1001, 1000)]
    events += [kernel(f"empty{number}", 1000, 0) for number in range(3)]
    write(tmp_path / "trace.json", events)
    rows = steplens.open(tmp_path).path(by="kind")
    assert dict(rows["kind", "per_step_ns"].rows())["compute"] == 2000 * US


def test_speeding_up_work_from_before_the_capture_wins_no_step_time(tmp_path):
    """460 ms with no launch, then a step of 10 ms that was launched at once."""
    events = [kernel("gemm", 100, 460_000, 999), step(1, 200, 100), launch(1, 210, 5)]
    write(tmp_path / "trace.json", [*events, kernel("gemm", 460_100, 10_000, 1)])
    run = steplens.open(tmp_path)
    assert replayed(run) == 10_000 * US
    assert replayed(run, what_if="compute", speedup=2) == pytest.approx(5_000 * US, rel=0.01)


def test_a_host_that_spins_on_a_collectives_result_is_not_on_the_path(open_ranks):
    def program(rank):
        for _ in range(4):
            rank.op(5000)
            with rank.annotation("dispatch"):
                rank.wait_stream(20, 7)
                rank.launch("deep_ep::internode::notify_dispatch", 200, stream=20)
                rank.idle(rank.free_at[20] - 30 - rank.now)
        rank.sync()

    kinds = open_ranks(repeated(program)).path(by="kind")
    assert kinds.filter(kind="compute")["share"].item() > 0.9
