"""What must not pass for a hang or a slowdown, and who is named when there is one."""

import threading
import time

import pytest

import steplens
from steplens.monitor import Monitor
from steplens.monitor._stacks import collective_counts, is_in_sync
from steplens.monitor.job import read_job
from tests.monitor.folders import MS, SECOND, hung, write_rank
from tests.monitor.jobs import logged, seen
from tests.servers import eventually

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")


@pytest.fixture
def training():
    torch = pytest.importorskip("torch")
    # The monitor hooks no module in a process that has compiled, as an earlier test may have.
    torch.compiler.reset()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def update():
        model(torch.ones(4)).backward()
        optimizer.step()

    return torch, model, update


def test_forward_passes_are_an_evaluation_until_they_stop(tmp_path, training, cli):
    torch, model, update = training
    with Monitor(tmp_path, framework="torch", captures=0, interval_seconds=0.03, hang_seconds=1):
        for _ in range(6):
            update()
        until = time.monotonic() + 2
        states = []
        while time.monotonic() < until or states[-1] != "evaluating":
            assert time.monotonic() < until + 60
            model(torch.ones(4))
            time.sleep(0.02)
            states.append(seen(tmp_path, lambda job: True).state)
        assert "hung" not in states
        assert seen(tmp_path, lambda job: job.trouble).state == "hung"
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_jax_evaluates_too(tmp_path):
    jax = pytest.importorskip("jax")
    double = jax.jit(lambda x: 2 * x)
    results = [double(1.0)]
    with Monitor(tmp_path, framework="jax", captures=0, interval_seconds=0.03) as monitor:
        monitor.step()
        seen(tmp_path, lambda job: results.append(double(1.0)) or job.state == "evaluating")


def test_ranks_that_wait_for_an_evaluation_are_not_hung(tmp_path, cli):
    now = time.time_ns()
    write_rank(tmp_path, 0, 2, is_evaluating=True, progress_ns=now - SECOND)
    write_rank(tmp_path, 1, 2, **hung("train.py:9 main"))
    assert cli("watch", tmp_path, "--check", "--json").json["state"] == "evaluating"
    assert cli("watch", tmp_path).out.startswith("Evaluating after 40 steps")
    write_rank(tmp_path, 0, 2, progress_ns=now - 200 * SECOND, **hung("train.py:5 evaluate"))
    assert read_job(tmp_path).state == "hung"


@pytest.mark.parametrize("sign", ["eval", "loader", "phase"])
def test_an_evaluation_is_a_pause_and_no_slowdown(tmp_path, training, tick, sign):
    torch, model, update = training
    with Monitor(tmp_path, framework="torch", patience_seconds=2.5, captures=0) as monitor:
        for step in range(150):
            tick(100)
            update()
            if step < 70 or step % 4:
                continue
            if sign == "eval":
                model.eval()
            elif sign == "loader":
                with torch.no_grad():
                    list(torch.utils.data.DataLoader([0, 1]))
            with monitor.phase("validation" if sign == "phase" else "work"):
                tick(900)
    assert read_job(tmp_path).slowdown == 1
    steps = steplens.open(tmp_path).steps()
    pauses = steps.filter(kind="pause")["duration_ns"]
    assert pauses.to_list() == [900 * MS] * 20
    assert steps.drop_nulls("step")["duration_ns"].to_list() == [100 * MS] * 148


def test_steps_that_stay_slow_are_no_evaluation(tmp_path, training, tick):
    _, model, update = training
    with Monitor(tmp_path, framework="torch", patience_seconds=2.5, captures=0):
        for step in range(100):
            if step >= 70:
                model.eval()
            tick(100 if step < 70 else 1000)
            update()
    assert read_job(tmp_path).slowdown == 10


def test_the_users_steps_replace_the_optimizers(tmp_path, training, tick):
    _, _, update = training
    options = {"patience_seconds": 0.5, "interval_seconds": 0.02, "captures": 0}
    with Monitor(tmp_path, framework="torch", **options) as monitor:
        for _ in range(30):
            for _ in range(40):
                tick(10)
                update()
            monitor.step()
        # One round's updates are enough to learn a usual step from.
        job = seen(tmp_path, lambda job: job.step == 30 and job.usual_ns)
    assert (job.usual_ns, job.slowdown, job.incidents) == (400 * MS, 1, [])
    assert [step for step, _, _ in read_job(tmp_path).history] == list(range(1, 30))
    assert sum(ns for _, ns in logged(tmp_path)[-1]["phases"]) == 400 * MS


@pytest.mark.parametrize("world", [2, 8])
def test_the_rank_that_has_not_launched_the_collective_is_named(tmp_path, world):
    for rank in range(world):
        # The others stand on lines that say nothing, and not all on the same.
        place = "train.py:10 sleep" if rank == 1 else f"train.py:{20 + rank} log"
        write_rank(tmp_path, rank, world, collectives={"0@0": 41 - (rank == 1)}, **hung(place))
    assert read_job(tmp_path).trouble.ranks == [1]


def test_a_rank_that_is_late_because_it_waits_is_not_named(tmp_path):
    # Rank 1 holds up rank 0 in their pair, and so both hold up the other pair.
    counts = [{"tp@0": 9, "dp@0": 4}, {"tp@0": 8, "dp@1": 4}]
    counts += [{"tp@2": 9, "dp@0": 5}, {"tp@2": 9, "dp@1": 5}]
    for rank, own in enumerate(counts):
        write_rank(tmp_path, rank, 4, collectives=own, **hung(f"train.py:{rank} main"))
    assert read_job(tmp_path).trouble.ranks == [1]


def test_ranks_in_a_sync_wait_for_the_one_that_is_not(tmp_path):
    for rank in range(8):
        place = f"train.py:{10 + rank} main"
        write_rank(tmp_path, rank, 8, is_in_sync=rank != 3, **hung(place))
    assert read_job(tmp_path).trouble.ranks == [3]


def test_a_rank_knows_its_sync_and_its_collectives(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    lock = threading.Lock()
    loss = type("Loss", (), {"item": lock.acquire})()

    def log():
        loss.item()

    with lock:
        (thread := threading.Thread(target=log)).start()
        eventually(lambda: is_in_sync(thread.ident))
    thread.join()
    assert not is_in_sync(threading.get_ident())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (before,) = collective_counts().values()
        torch.distributed.all_reduce(torch.ones(1))
        assert list(collective_counts().values()) == [before + 1]
    finally:
        torch.distributed.destroy_process_group()
