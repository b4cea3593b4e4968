"""Simulated step times, with the default settings: 10% for 30 s."""

import numpy as np
import pytest

from steplens.monitor._detection import CaptureOverhead, SlowdownDetector

STEP, STEPS = 200e6, 20_000


def slow_steps(times):
    detector = SlowdownDetector(0.1, 30e9)
    return [at for at, ns in enumerate(times) if detector.add(int(ns)) or detector.is_slow]


def healthy(shape, seed):
    chance, at = np.random.default_rng(seed), np.arange(STEPS)
    times = STEP * chance.lognormal(0, 0.03, STEPS)
    if shape == "noisy":
        times *= chance.lognormal(0, 0.3, STEPS)
    elif shape == "checkpoints":
        times[at % 500 == 499] += 60e9
    elif shape == "runs ahead":
        # The host only launches, and every tenth step it waits for all ten.
        times *= np.where(at % 10 == 9, 9.1, 0.1)
    elif shape == "short spells":
        times[at % 1000 > 940] *= 1.5
    times[0] += 120e9
    return times


SHAPES = pytest.mark.parametrize(
    "shape", ["steady", "noisy", "checkpoints", "runs ahead", "short spells"]
)


@SHAPES
def test_no_false_alarm_in_an_hour(shape):
    assert [slow_steps(healthy(shape, seed)) for seed in range(5)] == [[]] * 5


@SHAPES
def test_a_lasting_slowdown_is_found_within_a_minute_and_so_is_its_end(shape):
    times = healthy(shape, 0)
    times[10_100:12_100] *= 1.4
    slow = slow_steps(times)
    assert 10_100 < slow[0] < 10_100 + 60e9 / (1.4 * STEP) and 12_100 < slow[-1] < 12_300
    assert len(slow) == slow[-1] - slow[0] + 1


def test_a_creep_never_becomes_usual():
    first = slow_steps(healthy("steady", 0) * np.linspace(1, 1.2, STEPS))[0]
    assert first == pytest.approx(STEPS / 2, rel=0.2)


def test_a_job_that_got_faster_is_held_to_that():
    times = healthy("steady", 0)
    times[5000:10_000] *= 0.7
    assert 10_000 < slow_steps(times)[0] < 10_300


@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 1.15), (2, 2)])
def test_what_a_capture_leaves_behind(before, after):
    detector, aftermath = SlowdownDetector(0.1, 3e9), CaptureOverhead()
    for factor in [1] * 200 + [before] * 25:
        detector.add(int(factor * STEP))
        aftermath.add(int(factor * STEP))
    aftermath.add_profiled(7, detector)
    for factor in [after] * 100 + [5] * 100:
        aftermath.add(int(factor * STEP))
    assert aftermath.changes == {"7": pytest.approx(after / before - 1)}
