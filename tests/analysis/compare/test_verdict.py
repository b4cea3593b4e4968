from collections import Counter
from itertools import permutations

import numpy as np
import pytest

import steplens
from steplens.analysis.compare.verdict import Verdict
from steplens.analysis.step_profile.model import RunTiming, StepProfile
from steplens.analysis.step_profile.samples import classify_steps
from tests import traces
from tests.analysis.compare.jobs import cpu_job, job, noisy, with_lengths
from tests.analysis.compare.noise import HARD_SHAPES, SHAPES, normal
from tests.machine import repeated
from tests.traces import US, kinds_of


def profile(*runs):
    timings = []
    for steps in runs:
        lengths = np.round(1e8 * steps).astype(int)
        timings.append(
            RunTiming(*(lengths[own].tolist() for own in classify_steps(steps, 0 * lengths)))
        )
    return StepProfile(timings, "marker")


def rates(shape, steps, noise, shift=0, runs=1, offset=0, trials=1000):
    rng = np.random.default_rng(2026)

    def side(level):
        levels = level + offset * rng.normal(size=runs)
        return profile(*(each * (1 + noise * shape(rng, steps)) for each in levels))

    outcomes = Counter(Verdict(side(1), side(1 + shift)).outcome for _ in range(trials))
    return Counter({word: count / trials for word, count in outcomes.items()})


@pytest.mark.parametrize("shape", SHAPES + HARD_SHAPES)
@pytest.mark.parametrize(("steps", "noise"), [(3, 0.05), (5, 0.05), (10, 0.05), (30, 0.01)])
@pytest.mark.slow
def test_false_alarms(shape, steps, noise):
    found = rates(shape, steps, noise)
    assert found["slower"] + found["faster"] <= 0.05


@pytest.mark.parametrize("shape", SHAPES)
def test_a_small_shift_is_found(shape):
    assert rates(shape, 30, 0.01, shift=0.02)["slower"] >= 0.9


@pytest.mark.parametrize("shape", HARD_SHAPES)
def test_a_small_shift_is_mostly_found_where_whole_runs_move(shape):
    assert rates(shape, 30, 0.01, shift=0.02)["slower"] >= 0.8


def test_several_runs_show_how_runs_differ():
    """Runs differ five times as much as steps. One pair cannot know that."""
    one = rates(normal, 30, 0.01, runs=1, offset=0.05, trials=200)
    three = rates(normal, 30, 0.01, runs=3, offset=0.05, trials=1000)
    assert one["slower"] + one["faster"] > 0.5
    assert three["slower"] + three["faster"] == pytest.approx(0.05, abs=0.015)
    assert rates(normal, 30, 0.01, shift=0.2, runs=5, offset=0.05, trials=200)["slower"] > 0.95


def test_the_interval_of_several_runs_is_students():
    """Means 98, 100, 102 on both sides: t(4) = 2.776, times 2 ms, times the root of 2/3."""
    side = profile(*(np.full(5, level) for level in (0.98, 1, 1.02)))
    assert Verdict(side, side).interval.margin == pytest.approx(
        2.776 * 2e6 * (2 / 3) ** 0.5, rel=1e-3
    )


def test_recording_as_much_as_it_says_settles_it():
    rng = np.random.default_rng(1)
    noise = rng.permutation(np.linspace(-1, 1, 10))
    steps = 1 + 0.05 * noise / noise.std(ddof=1)
    first = Verdict(profile(steps), profile(steps * 1.04))
    assert (first.outcome, first.reason) == ("unsure", "noise")
    plan = first.recording_plan
    assert 1 < plan.runs < 15
    assert rates(normal, plan.steps, 0.05, 0.04, plan.runs, trials=200)["slower"] > 0.8


def test_same_means_within_two_percent(compare):
    quiet = compare(*(with_lengths(noisy(seed, noise=0.002)) for seed in (1, 2)))
    loud = compare(*(with_lengths(noisy(seed, noise=0.05)) for seed in (1, 2)))
    assert (quiet.verdict, loud.verdict, loud.reason) == ("same", "unsure", "noise")
    assert -2e6 < quiet.low_ns < 0 < quiet.high_ns < 2e6
    assert "To rule out 2%, record" in repr(loud) or "To tell, record" in repr(loud)


def test_more_ranks_do_not_narrow_the_interval(compare):
    def ranks(count, seed):
        found = [with_lengths(noisy(seed, 10)) for _ in range(count)]
        for number, rank in enumerate(found):
            rank.number = number
        return found

    one, many = (compare(ranks(count, 1), ranks(count, 2)) for count in (1, 8))
    assert (many.delta_ns, many.low_ns, many.high_ns) == (one.delta_ns, one.low_ns, one.high_ns)
    mixed = compare(ranks(2, 1), ranks(8, 2))
    assert mixed.delta_ns == one.delta_ns
    assert mixed.settings.rows() == [("world_size", "2", "8")]


def test_different_step_counts_compare_per_step(compare):
    found = compare(job(steps=3), job(steps=9, mm=3300))
    assert (found.verdict, found.delta_ns) == ("slower", 900 * US)


def test_warm_up_stays_out(compare):
    found = compare(with_lengths([1000] * 8), with_lengths([9000, 2000, *[1000] * 6]))
    assert (found.verdict, found.delta_ns, kinds_of(found.notes)["warm_up"]) == ("same", 0, 2)
    assert found.rows.is_empty()


def test_incomplete_steps_stay_out(compare):
    lossy = with_lengths([1000, 1000, 1010, 1000])
    lossy.events = [e for e in lossy.events if e["dur"] != 1010 or e["cat"] != "kernel"]
    assert compare(with_lengths([1000] * 4), lossy).delta_ns == 0


def test_one_stall_is_no_slowdown_but_recurring_ones_are(compare):
    steady = with_lengths(noisy(1, 100, noise=0.001))
    once = noisy(2, 30, noise=0.001)
    often = noisy(2, 100, noise=0.001)
    once[7] *= 3
    often[5::10] *= 2
    found = compare(steady, with_lengths(once), fail_above="2%")
    assert (found.verdict, found.reason, found.failed) == ("unsure", "stalls", False)
    assert abs(found.delta_ns) < 100 * US and "stalls" in kinds_of(found.notes)
    found = compare(steady, with_lengths(often), fail_above="2%")
    assert (found.verdict, found.failed) == ("slower", True)
    assert found.rows["delta_ns"][0] == pytest.approx(10_000 * US, rel=0.01)


def test_a_spike_every_few_steps_is_a_slowdown(compare):
    spiky = noisy(2, 32)
    spiky[2::4] *= 2
    found = compare(with_lengths(noisy(1, 32)), with_lengths(spiky))
    assert found.verdict == "slower" and found.delta_ns == pytest.approx(25e6, rel=0.03)


def test_stalls_that_would_reverse_the_verdict_leave_it_open(compare):
    stalling = noisy(2, length=95_000)
    stalling[5::10] *= 6
    for pair in permutations([with_lengths(noisy(1)), with_lengths(stalling)]):
        found = compare(*pair, fail_above="2%")
        assert (found.verdict, found.reason) == ("unsure", "stalls")
        assert "Gate undecided" in repr(found)


def test_a_pattern_that_repeats_is_no_noise(compare):
    old = noisy(1, 32, noise=0.003)
    new = noisy(2, 32, 103_000, 0.003)
    old[3::4] += 50_000
    new[3::4] += 50_000
    assert compare(with_lengths(old), with_lengths(new)).verdict == "slower"
    # Ten steps hold two or three long ones, depending on where they start.
    assert compare(with_lengths(old[:18]), with_lengths(old[2:20])).verdict == "unsure"


def test_time_between_markers_is_in_the_step(compare):
    def marked(period):
        return [traces.step(number, period * number, 1000) for number in range(6)]

    found = compare(marked(1000), marked(2000), fail_above="2%")
    assert (found.verdict, found.delta_ns, found.failed) == ("slower", 1000 * traces.US, True)


def test_work_from_before_the_capture_stays_out(compare):
    backlog = job(steps=1)
    for event in backlog.events:
        is_late = event["cat"] == "kernel"
        event["ts"] += 5000 * is_late
        event["dur"] += 5000 * event["name"].startswith(("ProfilerStep", "cudaDeviceSync"))
    backlog.events.append(traces.kernel("earlier", 1000, 5000))
    found = compare(job(steps=1), backlog)
    assert found.delta_ns == 0 and "older_work" in kinds_of(found.notes)


def test_the_machine_is_suspected_when_all_ops_slow_down(compare):
    found = compare(cpu_job(lambda _: 1), cpu_job(lambda at: 1.3 + at % 3 / 10, 1), fail_above="2%")
    assert (found.verdict, found.reason, found.failed) == ("unsure", "machine", False)
    assert found.low_ns <= 0 and "machine is the likely cause" in repr(found)


def test_one_slow_op_is_not_the_machine_even_on_a_slower_one(compare):
    for background in (1, 1.05):
        slow = cpu_job(lambda at, b=background: b * (4 if at == 15 else 1), 1)
        found = compare(cpu_job(lambda _: 1), slow, fail_above="2%")
        assert (found.verdict, found.failed) == ("slower", True)
        assert found.rows["name"][0] == "aten::op15" and "machine" not in kinds_of(found.notes)


def test_several_runs_confirm_a_slowdown_of_all_ops(save):
    old = [save(cpu_job(lambda _: 1, seed)) for seed in range(3)]
    new = [save(cpu_job(lambda _: 1.3, seed)) for seed in range(3, 6)]
    assert steplens.compare(old, new, fail_above="2%").failed


def test_slower_kernels_are_not_host_timed(compare):
    def program(factor):
        return lambda rank: [rank.op(factor * 500, f"aten::op{at}", host=9) for at in range(20)]

    assert compare(job(program(1)), job(program(2))).verdict == "slower"


def test_a_single_step_has_rows_but_no_verdict(compare):
    found = compare(job(steps=1), job(steps=5, mm=9000), fail_above="1%")
    assert (found.verdict, found.reason, found.low_ns, found.failed) == (
        *("unsure", "few_steps", None, False),
    )
    assert found.rows.select("name", "delta_ns", "margin_ns").row(0) == ("aten::mm", 18e6, None)


def test_no_steps_compare_as_whole_captures(compare):
    found = compare([traces.op("aten::mm", 0, 100)], [traces.op("aten::mm", 0, 300)])
    assert (found.verdict, found.reason, found.delta_ns) == ("unsure", "no_steps", 200 * US)
    assert "no_interval" in kinds_of(found.notes)


def test_runs_with_nothing_in_common(compare):
    other = repeated(lambda rank: rank.op(90_000, "aten::sort", "radix_sort"))
    found = compare(job(), other, fail_above="1%")
    assert (found.verdict, found.reason, found.failed) == ("unsure", "unrelated", False)
    assert found.rows["change"][0] == "new" and "other_workload" in kinds_of(found.notes)


def test_markers_alone_still_get_a_verdict(compare):
    def marked(length):
        return [traces.step(number, length * number, length) for number in range(6)]

    found = compare(marked(1000), marked(1500))
    assert (found.verdict, found.delta_ns) == ("slower", 500 * US)
    assert found.rows["delta_ns"].sum() + found.remainder_ns == 500 * US
