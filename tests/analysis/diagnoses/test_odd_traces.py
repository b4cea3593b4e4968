"""The summary runs every rule, so no trace may trip one. And the sums must hold on any."""

import copy
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steplens
from tests.analysis.test_distributed import pipelines
from tests.machine import ELEMENTWISE, Rank, collective, repeated_on, shapes, together
from tests.traces import span

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
ODD_VALUES = [None, -1, 0, 2**70, 1.5, "x", "", [], [[]], [None], ["a"], [[1, "b"]], [[[2]]], {}]


def a_bit_of_everything(ranks):
    for rank in ranks:
        with rank.frame("train.py(1): step"):
            rank.load(3000 * rank.number)
            rank.copy("HtoD (Pageable -> Device)", 10**7, 900)
        with rank.annotation("DistributedDataParallel.forward"):
            for number in range(3):
                with rank.span(f"Torch-Compiled Region: {number}/1"):
                    rank.op(200, "aten::mul", ELEMENTWISE, shapes([2, 256, 256]), host=60)
        rank.op(300, "aten::_softmax", "softmax", shapes([2, 256, 256]), grid=4)
        rank.op(900, args=shapes([4096, 4096], [4096, 1001]))
        rank.op(500, kernel="sgemm", args=shapes([8, 8], [8, 8], dtype="float"))
        rank.memory(rank.steps, 10**8, rank.steps * 10**8, rank.steps * 10**9)
        rank.item()
        with rank.span("aten::empty"), rank.span("compile (dynamo_timed)"):
            rank.sync("cudaFree")
            rank.call("cudaMalloc", 6000)
        rank.graph([20, 30])
        rank.copy("DtoH (Device -> Pageable)", 10**8 * (rank.steps == 2), 100)
        rank.events.append(span("gloo:all_reduce", rank.now, 2500, "user_annotation", tid=5))
        with rank.frame("Python GC"):
            rank.idle(3000)
    with together(ranks, Rank.backward):
        for rank in ranks:
            rank.op(100, "aten::linear")
        collective(ranks, 9000, 10**7)
    with together(ranks, lambda rank: rank.annotation("Optimizer.step#SGD.step")):
        ranks[0].op(5, "aten::add_")


JOBS = [repeated_on(2, a_bit_of_everything, 3), repeated_on(4, pipelines(lambda r: 100, 1), 2)]


def damage(events, chance):
    victim = chance.choice(events)
    like = [e for e in events if e.get("cat") == victim.get("cat")]
    named = [e for e in events if e["name"][:5] == victim["name"][:5]]
    chosen = chance.choice([[victim], like, named, events[events.index(victim) :]])
    what, shift, value = chance.randrange(8), chance.randint(-9000, 9000), chance.choice(ODD_VALUES)
    key = chance.choice([*victim.get("args", {"x": 0}), "Seq", "Group size"])
    for event in chosen:
        if what < 2 and len(events) > 1:
            events.remove(event)
        elif what == 2:
            event["ts"] += shift
        elif what == 3:
            event["dur"] = max(shift, 0)
        elif what == 4:
            event["args"] = event.get("args", {}) | {key: value}
        elif what == 5:
            event["tid"] = abs(shift) % 4
        elif what == 6:
            events.append(copy.deepcopy(event))
        elif event.get("cat") == "kernel":
            event["pid"] = event["args"]["device"] = 1


def damaged_job(seed):
    chance = random.Random(seed)
    ranks = copy.deepcopy(chance.choice(JOBS))
    for _ in range(chance.randint(1, 4)):
        same = chance.random()
        for rank in chance.choice([ranks, ranks[:1], ranks[1:]]):
            damage(rank.events, random.Random(same))
    return ranks[: chance.choice([1, 4, 4])]


def check(run):
    assert repr(run.summary()) and repr(run.diagnose())
    assert (run.diagnose().findings["recoverable_ns"] >= 0).all()
    steps = run.path(by="step")
    assert (steps["replayed_ns"] == steps["measured_ns"]).all()
    for what_if in ("compute", "host", "communication"):
        faster = run.path(by="step", what_if=what_if, speedup=2)
        assert (faster["replayed_ns"].sum() or 0) >= 0
    for row in run.idle().to_dicts():
        assert 0 <= row["idle_ns"] <= row["step_ns"]
    assert (run.comm(by="size")["wait_ns"].fill_null(0) >= 0).all()
    assert len(run.stragglers()) <= len(run.ranks())


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_damaged_jobs(open_ranks, seed):
    try:
        run = open_ranks(damaged_job(seed))
    except steplens.SteplensError:
        return
    check(run)


def test_a_sampled_run_with_a_stall_has_json_and_a_baseline(cli, tmp_path, monkeypatch):
    from steplens.analysis.sampling import QUICK
    from tests.machine import repeated, write_job

    monkeypatch.setitem(vars(QUICK), "entries", 30)
    rank = repeated(lambda r: (r.load(9000 if r.steps == 9 else 500), r.op(1000), r.sync()), 20)
    folder = write_job(tmp_path / "run", [rank])
    answer = cli(folder, "--json").json
    assert (
        answer["findings"][0]["kind"] == "loader_stall" and 0 < answer["findings"][0]["share"] < 1
    )
    assert "sampled" in {note["kind"] for note in answer["notes"]}
    assert cli("baseline", folder, "-o", tmp_path / "b.json").code == 0
