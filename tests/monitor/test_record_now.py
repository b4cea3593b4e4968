"""`steplens record --now`, beside jobs that are being monitored."""

import signal
import sys
import threading
import time
from contextlib import contextmanager
from itertools import chain, repeat

import pytest

import steplens
from steplens.monitor import Monitor
from steplens.monitor._stacks import ask_for_stacks
from steplens.monitor.folder import MonitorFolder
from steplens.monitor.job import request_capture
from tests.monitor.jobs import TRAINING, launcher, needs_torch, running, seen, torchrun
from tests.servers import eventually

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")


@contextmanager
def training(folder, is_over=lambda: False, **settings):
    """A monitored loop in another thread."""
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(64, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    is_ending = threading.Event()

    def loop():
        with Monitor(folder, framework="torch", **{"interval_seconds": 0.05} | settings):
            while not (is_ending.wait(0.01) or is_over()):
                model(torch.ones(8, 64)).sum().backward()
                optimizer.step()

    (thread := threading.Thread(target=loop)).start()
    try:
        seen(folder, bool)
        yield
    finally:
        is_ending.set()
        thread.join()


def test_it_takes_records_flags_and_none_of_the_monitors_budget(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with training(tmp_path / "monitoring", captures=1):
        request_capture(tmp_path / "monitoring")
        done = cli("record", "--now", "--steps", "3", "--memory")
        assert "budget of captures is spent" in cli("watch", "--capture").err
        assert "has no rank 4" in cli("record", "--now", "--rank", "4", "monitoring").refusal
    assert done.code == 0 and done.out.startswith("Typical step"), done.err
    run = steplens.open(tmp_path / "monitoring/captures/2-request")
    assert run.ops().filter(name="aten::linear")["calls"].item() == 3 and len(run.memory())


def test_a_job_that_ends_first_is_not_waited_for(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("steplens.monitor.attach._END_TIMEOUT_SECONDS", 0)
    with training(tmp_path, (tmp_path / ".live/request1.json").exists):
        done = cli("record", "--now", "-o", tmp_path)
    assert done.code == 2 and "rank 0 ended or stopped first" in done.err
    assert "rank 0 is finished" in cli("record", "--now", tmp_path).refusal


def test_bad_usage_gets_one_line(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "started with steplens monitor" in cli("record", "--now").refusal
    assert "no command" in cli("record", "--now", "--", "python", "train.py").refusal
    assert "no rank has reported" in cli("record", "--now", tmp_path).refusal
    with training(tmp_path, captures=0):
        assert "switched off" in cli("record", "--now", tmp_path).refusal


@needs_torch
@pytest.mark.slow
def test_all_ranks_record_the_same_steps(tmp_path, cli):
    folder = tmp_path / "monitoring"
    command = [*launcher(patience_seconds=1000, hang_seconds=100), *torchrun(ranks=2)]
    with running(tmp_path, TRAINING, command):
        seen(folder, lambda job: len(job.rows) == 2)
        assert cli("record", "--now", folder, "--steps", "2").code == 0
        assert cli("record", "--now", "--rank", "1", folder).code == 0
    both, one = (steplens.open(folder / f"captures/{n}-request").steps() for n in (1, 2))
    first = both["step"][0]
    assert both["rank", "step"].rows() == [(r, first + n) for r in (0, 1) for n in (0, 1)]
    assert one["rank"].to_list() == [1] * 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGURG")
def test_a_job_that_handles_sigurg_is_not_sent_it(tmp_path):
    received = []
    folder = MonitorFolder(tmp_path)
    with Monitor(tmp_path, interval_seconds=0.02, captures=0) as monitor:
        monitor.step()
        seen(tmp_path, bool)
        before = signal.signal(signal.SIGURG, lambda *_: received.append(1))
        try:
            since_ns = time.time_ns()
            eventually(lambda: folder.status(0).time_ns > since_ns)
            ask_for_stacks(folder, [folder.status(0)])
        finally:
            signal.signal(signal.SIGURG, before)
    assert not received


def test_a_job_that_has_just_begun_first_shows_its_pace(tmp_path, cli):
    torch = pytest.importorskip("torch")
    is_ending = threading.Event()

    def loop():
        with Monitor(tmp_path, framework="torch", interval_seconds=0.05) as monitor:
            for pause in chain([0.5] * 3, repeat(0.01)):
                if is_ending.wait(pause):
                    return
                torch.ones(8).sum()
                monitor.step()

    (thread := threading.Thread(target=loop)).start()
    try:
        seen(tmp_path, bool)
        assert cli("record", "--now", tmp_path, "--steps", "2").code == 0
    finally:
        is_ending.set()
        thread.join()
    # Three intervals of notice are about 15 of its usual steps, and one of the first.
    assert MonitorFolder(tmp_path).requests()[0].first_step > 10
