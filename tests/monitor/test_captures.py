"""Captures of a small PyTorch loop in this process."""

import json
import re
import shutil
import time

import pytest

import steplens
from steplens import SteplensError
from steplens.monitor import Monitor
from steplens.monitor._report import write_report
from steplens.monitor.folder import CaptureReport, CaptureRequest, MonitorFolder
from steplens.monitor.job import read_job, request_capture
from tests.monitor.jobs import needs_jax, script
from tests.servers import eventually
from tests.traces import DEMO, kinds_of

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")


@pytest.fixture
def train():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(64, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(torch.ones(8, 64)).sum().backward()
        optimizer.step()
        time.sleep(0.005)

    return step


def until(train, folder, holds):
    return eventually(
        lambda: (
            [train() for _ in range(8)]
            and any(folder.glob(".live/*.status"))
            and holds(job := read_job(folder))
            and job
        )
    )


def test_requests_keep_to_the_budget_and_flops_come_from_the_healthy_capture(tmp_path, train, cli):
    quick = {"interval_seconds": 0.05, "patience_seconds": 0.1, "slowdown": 1000}
    with Monitor(tmp_path, captures=1, capture_steps=3, framework="torch", **quick):
        job = until(
            train,
            tmp_path,
            lambda job: job.rows[0].tflops and job.captures[0].change_after is not None,
        )
        assert (
            cli("watch", tmp_path, "--capture", "--json").json["captures"][1]["state"] == "pending"
        )
        assert re.search("under way|budget of captures", cli("watch", tmp_path, "--capture").err)
        job = until(train, tmp_path, lambda job: job.captures[1].report)
        assert "budget of captures is spent" in cli("watch", tmp_path, "--capture").err
    # One product forward, and one for the weight's gradient.
    status = json.loads((tmp_path / ".live/rank0.status").read_text())
    assert status["flops_per_step"] == 2 * (2 * 8 * 64 * 32)
    first = job.captures[1].first_step
    assert steplens.open(job.captures[1].folder).steps()["step"].to_list() == [
        first,
        first + 1,
        first + 2,
    ]
    assert "captures" in kinds_of(steplens.open(tmp_path).notes)


def test_a_trace_that_is_too_large_is_dropped_and_the_report_says_so(tmp_path, train):
    with Monitor(tmp_path, interval_seconds=0.05, capture_mb=0.0001, framework="torch"):
        until(train, tmp_path, bool)
        request_capture(tmp_path)
        job = until(train, tmp_path, lambda job: job.captures[0].report)
        with pytest.raises(SteplensError, match="disk budget"):
            request_capture(tmp_path)
    assert "larger than capture_mb" in job.captures[0].headline and not list(tmp_path.rglob("*.gz"))


@pytest.mark.parametrize("kind", ["made now", "made earlier", "older"])
def test_the_jobs_own_profiler_comes_first(tmp_path, train, kind):
    torch = pytest.importorskip("torch")
    earlier = torch.profiler.profile()
    with Monitor(tmp_path, interval_seconds=0.05, capture_steps=500, framework="torch"):
        capturing(tmp_path, train)
        new = torch.autograd.profiler.profile if kind == "older" else torch.profiler.profile
        with earlier if kind == "made earlier" else new() as own:
            train()
        until(train, tmp_path, lambda job: "profiler of its own" in str(job.notes.formatted()))
    assert [each.count for each in own.key_averages() if each.key == "aten::linear"] == [1]


def capturing(folder, train):
    torch = pytest.importorskip("torch")
    until(train, folder, bool)
    request_capture(folder)
    until(train, folder, lambda _: torch.autograd._profiler_enabled())
    return torch


def test_a_capture_that_meets_an_evaluation_is_given_up(tmp_path, train):
    with Monitor(tmp_path, interval_seconds=0.05, capture_steps=500, framework="torch"):
        torch = capturing(tmp_path, train)
        model = torch.nn.Linear(1, 1)
        eventually(lambda: model(torch.ones(1)) is None or not torch.autograd._profiler_enabled())
        job = until(train, tmp_path, lambda job: job.captures[0].report)
    assert "as one with an evaluation" in job.captures[0].headline
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_healthy_capture_that_was_slow_already_is_not_believed(tmp_path):
    healthy, slow = (
        CaptureRequest(1, "healthy", 0, 4, 4, 0),
        CaptureRequest(2, "slowdown", 0, 4, 4, 0, 2.0, 66_000_000),
    )
    folder = MonitorFolder(tmp_path)
    for request in (healthy, slow):
        traces = shutil.copytree(DEMO, folder.captures / request.name)
        for path in traces.glob("*.json.gz"):
            path.rename(traces / path.name.replace(".json", ".pt.trace.json"))
    write_report(folder, slow, healthy, 4)
    report = CaptureReport.read(folder.report(slow))
    assert "33.0 ms more. The captures do not show that" in report.headline
    assert (report.rank, report.cause, report.delta_ns) == (2, "input", 0)


@needs_jax
def test_jaxs_own_profiler_comes_first_and_a_long_step_ends_a_capture(tmp_path):
    done = script(
        tmp_path,
        """
import os, time, jax
from jax.profiler import start_trace, stop_trace
from steplens.monitor import Monitor
from steplens.monitor.job import read_job, request_capture
monitor = Monitor("out", interval_seconds=0.05, capture_steps=10**6)
state = jax._src.profiler._profile_state
is_profiling = lambda: getattr(state, "profile_session", None) or getattr(state, "session", None)
def step_until(holds):
    while not holds():
        monitor.step()
        time.sleep(0.01)
def capture():
    request_capture(folder)
    step_until(is_profiling)
folder = __import__("pathlib").Path("out")
step_until(lambda: os.path.exists("out/.live/rank0.status"))
capture()
while is_profiling():
    time.sleep(0.05)
step_until(lambda: read_job(folder).captures[0].report)
capture()
start_trace("own")
jax.numpy.ones(3).block_until_ready()
stop_trace()
print(read_job(folder).captures[0].headline)
""",
    )
    assert "evaluation" in done.stdout and list(tmp_path.glob("own/**/*.xplane.pb")), done.stderr
