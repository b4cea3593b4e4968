"""Flight records of a hung job: who stopped it."""

import json
import pickle
import random
import re

import pytest

import steplens
from tests import hung_jobs
from tests.formats import EPOCH_NS, call, flight_record
from tests.traces import findings_of

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
SEEDS = range(12)
PAIRS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3]}


def opened(folder, dumps):
    for rank, dump in dumps.items():
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump))
    return steplens.open(folder)


def culprits(folder, calls, groups=None):
    run = opened(folder, {rank: flight_record(own, groups) for rank, own in calls.items()})
    return dict(run.stragglers()["rank", "cause"].rows())


def transfer(name, number=1, state="scheduled", **more):
    return call(0, state, name, **more) | {"is_p2p": True, "p2p_seq_id": number}


@pytest.fixture(
    params=[pickle.dumps, lambda dump: json.dumps(dump).encode()], ids=["pickle", "json"]
)
def hangs(request, tmp_path):
    def diagnosed(calls_by_rank, groups=None):
        for rank, calls in calls_by_rank.items():
            (tmp_path / f"nccl_trace_{rank}").write_bytes(
                request.param(flight_record(calls, groups))
            )
        return steplens.open(tmp_path).diagnose().findings.to_dicts()

    return diagnosed


def test_the_rank_that_never_entered_and_where_it_stood(hangs):
    calls = {rank: [call(41, line=7), call(42, "started")] for rank in (0, 1, 3)}
    (found,) = hangs(calls | {2: [call(41, line=7)]})
    assert (found["kind"], found["ranks"]) == ("hung_collective", [2])
    assert found["title"] == "Rank 2 never entered all_reduce #42 of group 0"
    assert "Rank 2: last finished all_reduce #41 of group 0 at train.py(7): step" in found["detail"]


def test_a_rank_with_no_dump(hangs):
    (found,) = hangs({rank: [call(1, "scheduled")] for rank in (0, 1, 2)})
    assert found["ranks"] == [3] and "left no dump" in found["title"]


@pytest.mark.parametrize("odd", [{"size": 999}, {"name": "broadcast"}])
def test_the_rank_that_entered_with_other_sizes_or_another_call(hangs, odd):
    (found,) = hangs({r: [call(5, "started", **(odd if r == 0 else {}))] for r in range(4)})
    assert found["ranks"] == [0] and str(next(iter(odd.values()))) in found["detail"]


def test_a_hang_is_followed_to_the_group_where_it_began(hangs):
    calls = {rank: [call(3), call(4, "started")] for rank in (0, 1)}
    calls |= {2: [call(3), call(9, "started", group="1")], 3: [call(3), call(8, group="1")]}
    (found,) = hangs(calls, {"0": [0, 1, 2, 3], "1": [2, 3]})
    assert found["ranks"] == [3] and "3 other ranks wait behind" in found["detail"]


def test_a_healthy_dump_and_one_that_blames_nobody(hangs):
    assert hangs({rank: [call(1), call(2)] for rank in range(4)}) == []
    uneven = {rank: [call(1, "started", "all_to_all", size=rank)] for rank in range(4)}
    (found,) = hangs(uneven)
    assert found["ranks"] is None and found["title"].startswith("Every rank entered")


def test_the_calls_of_a_batch_are_over_when_its_last_entry_is(hangs):
    def batch(rank, state):
        names = ("send 0->1" if rank == 0 else "recv 1<-0", "coalesced")
        entries = [call(1, "scheduled", names[0]), call(1, state, names[1])]
        return [entry | {"is_p2p": True, "p2p_seq_id": 1} for entry in entries]

    assert hangs({r: [*batch(r, "completed"), call(2)] for r in range(4)}) == []
    assert hangs({r: batch(r, "started") for r in range(4)})


def test_a_flight_record_has_sizes_and_no_times(hangs, tmp_path):
    hangs({rank: [call(1), call(2)] for rank in range(4)})
    rows = steplens.open(tmp_path).comm()["calls", "bytes", "time_ns", "wait_ns"].rows()
    assert rows == [(2, 8192, None, None)]


def test_a_real_gloo_job_that_hangs(tmp_path):
    pytest.importorskip("torch")
    from benchmarks import faults

    faults.on_ranks(2, faults.dump_a_hang, tmp_path)
    found = findings_of(steplens.open(tmp_path))["hung_collective"]
    assert found["title"] == "Rank 1 never entered all_reduce #3 of group 0"
    assert "faults.py" in found["source"]


def test_a_dead_gpu_is_blamed_and_not_the_older_receive(tmp_path):
    calls = {
        0: [transfer("recv 0<-2"), call(7, "scheduled", group="1")],
        1: [transfer("recv 1<-3"), call(7, "scheduled", group="1")],
        2: [call(5, "scheduled", "all_gather", group="2")],
        3: [call(5, name="all_gather", group="2"), call(6, "scheduled", group="2")],
    }
    assert culprits(tmp_path, calls, PAIRS) == {2: "device_stopped"}


def test_calls_in_another_order_are_a_deadlock(tmp_path):
    groups = {"0": [0, 1, 2, 3], "1": [0, 1, 2, 3]}
    both = [call(1, "scheduled", group=name) | {"time_created_ns": None} for name in groups]
    calls = {rank: both[::-1] if rank == 2 else both for rank in range(4)}
    assert culprits(tmp_path, calls, groups) == {2: "deadlock"}


def test_two_ranks_that_both_receive_first(tmp_path):
    calls = {0: [transfer("recv 0<-1")], 1: [transfer("recv 1<-0")]}
    assert culprits(tmp_path, calls, {"0": [0, 1]}) == {0: "deadlock", 1: "deadlock"}


def test_a_send_and_its_receive_of_other_sizes(tmp_path):
    calls = {0: [transfer("send 0->1", size=8)], 1: [transfer("recv 1<-0", size=9)]}
    assert culprits(tmp_path, calls, {"0": [0, 1]}) == {0: "mismatch", 1: "mismatch"}


def test_other_shapes_of_the_same_size_are_no_mismatch(tmp_path):
    calls = {rank: [call(1, "started")] for rank in range(3)}
    assert not culprits(tmp_path, calls | {3: [call(1, "started") | {"input_sizes": [[32, 32]]}]})


def test_the_parts_of_a_split_group_share_a_name(tmp_path):
    calls = {0: [call(9, group="5")], 1: [call(9, group="5")], 3: [call(2, group="5")]}
    calls[2] = [call(2, group="5"), call(3, "started", group="5")]
    dumps = {r: flight_record(own, {"5": [0, 1] if r < 2 else [2, 3]}) for r, own in calls.items()}
    assert opened(tmp_path, dumps).stragglers()["rank"].to_list() == [3]


def test_dumps_of_a_running_job_taken_one_by_one_blame_nobody(tmp_path):
    calls = {r: [*map(call, range(1, 5 + 2 * r)), call(5 + 2 * r, "scheduled")] for r in range(4)}
    assert culprits(tmp_path, calls) == {}


def test_a_few_dumps_of_many_do_not_blame_the_rest(tmp_path):
    assert culprits(tmp_path, {0: [call(1, "started")]}) == {}
    (found,) = steplens.open(tmp_path).diagnose().findings.to_dicts()
    assert "Ranks 1-3" in found["detail"] and "all ranks" in found["fix"]


def test_calls_that_ended_by_the_abort_after_a_timeout_are_still_open(tmp_path):
    late = {"timeout_ms": 1000, "time_discovered_completed_ns": EPOCH_NS + 2 * 10**9}
    calls = {rank: [call(1), call(2) | late, call(3) | late] for rank in range(3)}
    assert culprits(tmp_path, calls | {3: [call(1)]}) == {3: "never_entered"}


def test_gloo_retires_the_calls_that_time_out(tmp_path):
    def gloo(*numbered):
        retired = {"profiling_name": "gloo:all_reduce", "retired": True, "time_created_ns": None}
        calls = [call(n, "scheduled", group=group) | retired for group, n in numbered]
        return {"version": "2.10", "pg_config": {"": {"ranks": "[]"}}, "entries": calls}

    dumps = {
        0: gloo(("0", 1), ("1", 1), ("1", 2)),
        1: gloo(("0", 1), ("1", 1), ("2", 1), ("2", 2)),
        2: gloo(("0", 1), ("2", 1)),
    }
    assert opened(tmp_path, dumps).stragglers()["rank"].to_list() == [2]


def test_a_list_that_is_cut_says_so(tmp_path):
    groups = {str(pair + 1): [2 * pair, 2 * pair + 1] for pair in range(7)}
    calls = {rank: [call(1, group=str(rank // 2 + 1))] for rank in range(14)}
    for rank in range(0, 14, 2):
        calls[rank].append(call(2, "started", group=str(rank // 2 + 1)))
    assert list(culprits(tmp_path, calls, groups)) == list(range(1, 14, 2))
    assert "And 3 more ranks" in findings_of(steplens.open(tmp_path))["hung_collective"]["detail"]


@pytest.mark.parametrize(
    ("name", "ranks", "cause"),
    [("hang-gpu-error", [12, 14], "device_stopped"), ("hang-locked-gil", [9, 14], "never_entered")],
)
def test_the_ranks_that_a_real_fault_injector_struck(shared, cli, name, ranks, cause):
    folder = shared / "field" / name
    found = cli("ranks", folder, "--json").json["stragglers"]
    assert [(s["rank"], s["cost_ns"], s["cause"]) for s in found] == [
        (r, None, cause) for r in ranks
    ]
    (finding,) = cli("diagnose", folder, "--json").json["findings"]
    assert finding["ranks"] == ranks
    assert all(0 <= each["start_ns"] < 10**9 for each in finding["evidence"])
    for command in ("summary", "ranks", "diagnose"):
        text = cli(command, folder).out
        assert "Ranks {} and {} ".format(*ranks) in text.splitlines()[0]
        assert not re.search(r"\d,\d{3},\d{3} s", text)


def blamed(folder, job):
    """The ranks named, from dumps in a form taken at random, and that form."""
    hung_jobs.run(job)
    form = {
        "timed": job.rng.random() < 0.4,
        "room": job.rng.choice([2000, 2000, 40]),
        **job.rng.choice([{}, {"only_open": True}, {"batched": True}, {"own_names": True}]),
    }
    dumps = {r: hung_jobs.dump(job, r, **form) for r in job.programs if r not in job.killed}
    return opened(folder, dumps).stragglers()["rank"].to_list(), form


@pytest.mark.parametrize("fault", hung_jobs.FAULTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_simulated_jobs_against_their_truth(tmp_path, fault, seed):
    rng = random.Random(f"{fault} {seed}")
    while True:
        job = hung_jobs.training_job(rng)
        victim = rng.choice(list(job.programs))
        if fault == "none" or hung_jobs.inject(job, fault, victim):
            break
    named, form = blamed(tmp_path, job)
    if fault == "gpu_stall" and not form["timed"]:
        # Without start events a device that never began a call looks like its partners.
        assert named in ([], [victim]), form
    elif len(named) == 2 and set(steplens.open(tmp_path).stragglers()["cause"]) == {"deadlock"}:
        # A host that stops after an early receive, beside a rank that has only come to its own.
        assert victim in named and fault == "host", form
    else:
        assert named == ([] if fault == "none" else [victim]), form


@pytest.mark.parametrize("seed", SEEDS)
def test_two_faults_at_once_never_blame_a_third_rank(tmp_path, seed):
    rng = random.Random(seed)
    job = hung_jobs.training_job(rng)
    victims = rng.sample(list(job.programs), 2)
    for victim in victims:
        assert hung_jobs.inject(job, rng.choice(["host", "gpu_error", "killed"]), victim)
    named, form = blamed(tmp_path, job)
    assert named and set(named) <= set(victims), form
