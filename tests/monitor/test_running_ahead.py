"""A step lasts as long as its work: with JAX on the CPU, and with a stand-in for CUDA's queue."""

import ctypes
import json
import statistics
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import steplens
from steplens.monitor import Monitor
from steplens.monitor._device_queue import DeviceQueue
from steplens.monitor.job import read_job
from steplens.record import Recorder
from tests.monitor.folders import MS
from tests.monitor.jobs import logged, seen

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")


def lengths(folder):
    return [sum(ns for _, ns in line["phases"]) for line in logged(folder)]


class Stream:
    """Runs what is launched in order, in real time."""

    def __init__(self):
        self.free_ns = 0
        self.syncs = 0
        self.events = 0
        self.relaxed = set()

    def launch(self, ms):
        self.free_ns = max(self.free_ns, time.perf_counter_ns()) + round(ms * MS)

    def synchronize(self, device=None):
        self.syncs += 1
        time.sleep(max(self.free_ns - time.perf_counter_ns(), 0) / 1e9)

    def relax(self, mode):
        assert mode.contents.value == 2
        self.relaxed.add(threading.current_thread())
        return 0

    def event(self, enable_timing):
        def record(stream):
            self.events += 1
            event.at = max(self.free_ns, time.perf_counter_ns())

        def query():
            # Any other thread's query would break the capture of a graph.
            assert threading.current_thread() in {threading.main_thread(), *self.relaxed}
            return event.at <= time.perf_counter_ns()

        event = SimpleNamespace(record=record, query=query)
        event.elapsed_time = lambda other: (other.at - event.at) / MS
        return event


@pytest.fixture
def stream(monkeypatch):
    torch = pytest.importorskip("torch")
    stream = Stream()
    stand_ins = {
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "device": lambda index: nullcontext(),
        "set_device": lambda index: None,
        "device_count": lambda: 1,
        "current_stream": lambda index: stream,
        "get_device_properties": lambda index: SimpleNamespace(name="GPU"),
        "memory_stats_as_nested_dict": lambda index: {},
        "is_current_stream_capturing": lambda: False,
        "Event": stream.event,
        "synchronize": stream.synchronize,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=stream.relax)
    load = ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, **how: driver if name == "libcuda.so.1" else load(name, **how)
    )
    return stream


def test_cuda_steps_take_their_works_time_with_no_sync_and_no_hang(tmp_path, stream):
    states = set()
    options = {"captures": 0, "interval_seconds": 0.05, "hang_seconds": 1}
    with Monitor(tmp_path, framework="torch", **options) as monitor:
        for _ in range(50):
            stream.launch(39)
            monitor.step()
        while time.perf_counter_ns() < stream.free_ns:
            states.add(seen(tmp_path, lambda job: True).state)
            time.sleep(0.05)
    assert stream.syncs == 0 and "hung" not in states
    assert read_job(tmp_path).step_ns == pytest.approx(39 * MS, rel=0.01)
    steps = steplens.open(tmp_path).steps()
    assert len(steps) == 50 and steps["duration_ns"].median() == pytest.approx(39 * MS, rel=0.01)


def test_a_device_that_stops_is_a_hang(tmp_path, stream):
    options = {"captures": 0, "interval_seconds": 0.05, "hang_seconds": 0.2}
    with Monitor(tmp_path, framework="torch", **options) as monitor:
        monitor.step()
        stream.launch(1500)
        monitor.step()
        assert seen(tmp_path, lambda job: job.trouble).state == "hung"


def settled(host_ms, work_ms):
    """Each step's length in ms, and the number of fences, for a host that ends steps at these."""
    notes = []
    fenced = []
    free_ns = start_ns = 1000 * MS
    fences = SimpleNamespace(rest_seconds=0, wait=lambda fence, placed_ns: fence)
    fences.place = lambda: fenced.append(free_ns) or free_ns
    queue = DeviceQueue(fences, notes.append)
    for step, (host, work) in enumerate(zip(host_ms, work_ms, strict=True)):
        end_ns = start_ns + round(host * MS)
        free_ns = max(free_ns + round(work * MS), end_ns)
        note = (step, None, None, None, 0, [start_ns, "other", end_ns], 0, [])
        queue.add(note, end_ns, needs_fence=False, is_profiled=False)
        start_ns = end_ns
        while fenced and (not notes or notes[-1][5][-1] < fenced[-1]):
            time.sleep(0.001)
    queue.close(wait=True)
    return [(note[5][-1] - note[5][0]) / MS for note in notes], len(fenced)


def test_a_sync_every_few_steps_lands_in_no_one_step():
    assert settled([0, 0, 0, 156] * 3, [39] * 12) == ([39] * 12, 12)


def test_quick_steps_share_a_fence_but_not_a_stall():
    times, fences = settled([0.01] * 150 + [650] + [0.01] * 49, [1] * 200)
    assert times[:150] + times[151:] == pytest.approx([1] * 199)
    assert times[150] > 500 and fences < 20


def test_one_quick_step_at_the_start_does_not_set_the_length_of_the_next():
    assert settled([0.25] * 12, [7, 0.25] + [7] * 10)[0] == [7, 0.25] + [7] * 10


def test_record_times_cudas_work_with_a_few_syncs(tmp_path, stream, monkeypatch):
    torch = pytest.importorskip("torch")
    profile = torch.profiler.profile.__init__

    def on_the_host(self, *, activities, experimental_config=None, **options):
        profile(self, activities=activities[:1], **options)

    monkeypatch.setattr(torch.profiler.profile, "__init__", on_the_host)
    launched_late = []
    with Recorder(tmp_path, steps=10, framework="torch") as recorder:
        for _ in range(30):
            launched_late.append(stream.free_ns > time.perf_counter_ns())
            stream.launch(39)
            recorder.step()
    facts = json.loads((tmp_path / "rank0.recording.json").read_text())
    for name in ("unprofiled_step_ns", "profiled_step_ns"):
        assert 38 * MS < facts[name] < 80 * MS
    assert stream.syncs <= 7
    # The first recorded step finds no warm-up work in the queue.
    assert not launched_late[4]


@pytest.fixture
def loop():
    """Runs steps whose only result is donated to the next. Gives the time that they took."""
    jax = pytest.importorskip("jax")
    update = jax.jit(lambda w: jax.numpy.tanh(w @ w @ w), donate_argnums=0)
    state = [update(jax.numpy.ones((800, 800))).block_until_ready()]

    def run(steps, end_step=None, wait=True):
        start_ns = time.perf_counter_ns()
        for step in range(steps):
            if end_step:
                state[0] = update(state[0])
                end_step()
            else:
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    state[0] = update(state[0])
        if wait:
            state[0].block_until_ready()
        return time.perf_counter_ns() - start_ns

    yield run
    state[0].block_until_ready()


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_the_monitor_times_jaxs_work(tmp_path, loop, backend, monkeypatch, capsys):
    # One CPU device runs its programs in order, so it can stand in for an accelerator.
    monkeypatch.setattr("jax.default_backend", lambda: backend)
    start_ns = time.perf_counter_ns()
    # It names no framework, though PyTorch may be imported too.
    with Monitor(tmp_path, captures=0) as monitor:
        loop(12, monitor.step, wait=False)
    total_ns = time.perf_counter_ns() - start_ns
    assert len(found := lengths(tmp_path)) == 12 and sum(found) < total_ns
    assert "could not" not in capsys.readouterr().err
    assert statistics.median(found) > max(MS, sum(found[2:]) / 10 / 3)


def test_record_times_jaxs_work(tmp_path, loop):
    with Recorder(tmp_path, steps=4, framework="jax") as recorder:
        loop(14, recorder.step, wait=False)
    facts = json.loads((tmp_path / "rank0.recording.json").read_text())
    run = steplens.open(tmp_path)
    assert run.steps()["complete"].all() and facts["unprofiled_step_ns"] > MS
    assert run.steps()["duration_ns"].mean() == pytest.approx(facts["profiled_step_ns"], rel=0.5)
    assert_each_step_holds_one_run(run, 4)


def assert_each_step_holds_one_run(run, count):
    query = """
        select count(*), bool_and(e.start_ns >= s.start_ns and e.start_ns < s.end_ns)
        from events e join steps s using (step) where e.kind = 'op' group by step
    """
    rows = run.sql(query).rows()
    assert rows == [(rows[0][0], True)] * count
    assert run.steps()["compute_ns"].min() > MS


def test_a_users_own_jax_trace_leaves_out_older_work(tmp_path, loop, cli):
    jax = pytest.importorskip("jax")
    loop(8, wait=False)
    # The default of later versions. With its own, JAX 0.6 records no ops on a CPU.
    (options := jax.profiler.ProfileOptions()).host_tracer_level = 2
    with jax.profiler.trace(tmp_path, profiler_options=options):
        loop(4)
    run = steplens.open(tmp_path)
    assert_each_step_holds_one_run(run, 4)
    assert "unexplained" not in cli("diagnose", tmp_path, "--json").out
    copy = tmp_path / "copy.json"
    assert cli("export", tmp_path, "-o", copy).code == 0
    assert_each_step_holds_one_run(steplens.open(copy), 4)


def test_a_jax_step_whose_work_outlasts_the_trace_is_incomplete(tmp_path, loop):
    jax = pytest.importorskip("jax")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(tmp_path, profiler_options=options):
        loop(30, wait=False)
    steps = steplens.open(tmp_path).steps()
    assert not steps["complete"][-1] and (steps.filter("complete")["duration_ns"] > MS).all()
