"""Steps and phases, on a clock that the test controls."""

import gc
import threading

import pytest

import steplens
from steplens import SteplensError
from steplens.monitor import Monitor
from steplens.monitor.job import read_job
from tests.monitor.folders import MS
from tests.monitor.jobs import logged
from tests.traces import kinds_of

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")


def test_phases_add_up_and_the_log_opens_as_a_run(tmp_path, tick, cli):
    def loader():
        for batch in range(6):
            tick(3)
            yield batch

    with Monitor(tmp_path, first_step=100, flops_per_step=2e12, peak_tflops=400) as monitor:
        for _ in monitor.batches(loader()):
            with monitor.phase("forward"):
                tick(4)
                with monitor.phase("=<b>\x1b[2J"):
                    tick(2)
                tick(1)
            with monitor.phase("backward"):
                tick(9)
            tick(1)
            monitor.step(samples=8, tokens=4000)
    run = steplens.open(tmp_path)
    columns = ("step", "duration_ns", "input_ns", "forward_ns", "backward_ns", "other_ns")
    expected = [(n, 20 * MS, 3 * MS, 5 * MS, 9 * MS, 3 * MS) for n in range(100, 106)]
    assert run.steps()[columns].rows() == expected and run.steps()["complete"].all()
    assert run.steps()["compute_ns"].null_count() == 6 and "no_timeline" in kinds_of(run.notes)
    assert run.sql("select sum(value) from counters where series = 'tokens'").item() == 24_000
    answer = cli("watch", tmp_path, "--json", "--check").json
    (row,) = answer["rows"]
    assert (answer["state"], answer["step"], row["phases"]["=<b>\x1b[2J"]) == (
        "finished",
        106,
        2 * MS,
    )
    assert (row["samples_per_s"], row["tokens_per_s"]) == (400, 200_000)
    assert (row["tflops"], row["flop_utilisation"]) == pytest.approx((100, 0.25))
    text = cli("watch", tmp_path).out
    assert "25% of peak" in text and "\x1b" not in text


def test_a_step_of_any_size_keeps_its_time_in_a_short_line(tmp_path, tick):
    with Monitor(tmp_path) as monitor:
        for number in range(5000):
            with monitor.phase(f"phase {number % 100}"):
                tick(1)
        monitor.step()
    (line,) = logged(tmp_path)
    assert len(line["phases"]) <= 501 and sum(ns for _, ns in line["phases"]) == 5000 * MS
    assert sum(ns for name, ns in line["phases"] if name == "__overflow__") == 2500 * MS


def test_collections_are_timed_and_other_threads_are_no_phase(tmp_path, tick):
    def slow(phase, _):
        tick(7 * (phase == "start"))

    def prefetch():
        with monitor.phase("input"):
            tick(5)

    gc.disable()
    try:
        with Monitor(tmp_path) as monitor:
            monitor.step()
            gc.callbacks.append(slow)
            gc.collect(0)
            gc.callbacks.remove(slow)
            (thread := threading.Thread(target=prefetch)).start()
            thread.join()
            monitor.step()
    finally:
        gc.enable()
    line = logged(tmp_path)[1]
    assert (line["phases"], line["gc_ns"], line["gc"]) == (
        [["other", 12 * MS]],
        7 * MS,
        [[0, 7 * MS]],
    )


def test_the_log_is_bounded_and_a_restart_adds_to_it(tmp_path):
    for first, count in ((0, 3000), (2990, 20)):
        with Monitor(tmp_path, log_mb=0.05, first_step=first, captures=0) as monitor:
            for _ in range(count):
                monitor.step()
    assert 20_000 < sum(path.stat().st_size for path in tmp_path.glob("*.jsonl")) <= 50_000
    steps = steplens.open(tmp_path).steps()["step"].to_list()
    assert steps == [*range(steps[0], 3000), *range(2990, 3010)]
    assert [step for step, _, _ in read_job(tmp_path).history] == list(range(2990, 3010))


def test_bad_settings_and_counts(tmp_path, cli):
    for wrong in ({"captures": -1}, {"slowdown": float("nan")}, {"port": 70_000}, {"log_mb": "1"}):
        with pytest.raises(SteplensError):
            Monitor(tmp_path, **wrong)
    with Monitor(tmp_path) as monitor, pytest.raises(ValueError, match="must be a count"):
        monitor.step(tokens=1.5)
    assert "give the job's command" in cli("monitor").refusal
    assert "capture_steps must be" in cli("monitor", "--capture-steps", "1", "--", "true").refusal
    assert "no rank has reported" in cli("watch", tmp_path).refusal
    assert "no step was monitored" in cli("monitor", "-o", tmp_path, "--", "true").err
