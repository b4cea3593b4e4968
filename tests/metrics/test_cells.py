import asyncio
import enum
import math
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steplens
from steplens import metrics

LIMITS = [-1.0, 0.0, 1.0, 2.5, 10.0]
SAMPLES = st.lists(st.sampled_from(LIMITS) | st.floats(-100, 100), min_size=1, max_size=40)


def sampled(name, samples):
    cell = metrics.Sampler(name, metrics.Buckets(LIMITS), "", "case").get_cell(repr(samples)[:900])
    for sample in samples:
        cell.add(sample)
    return cell.value()


@given(SAMPLES, st.floats(0, 1))
def test_a_histogram_and_its_quantiles_against_numpy(samples, share):
    found = sampled("against_numpy", samples)
    buckets = np.digitize(samples, LIMITS)
    assert found.bucket == np.bincount(buckets, minlength=len(LIMITS) + 1).tolist()
    assert (found.min, found.max, found.num) == (min(samples), max(samples), len(samples))
    assert found.sum == pytest.approx(math.fsum(samples), abs=1e-9)
    assert (found.quantile(0), found.quantile(1)) == pytest.approx((min(samples), max(samples)))
    at = np.digitize(np.quantile(samples, share, method="inverted_cdf"), LIMITS)
    assert [-math.inf, *LIMITS][at] <= found.quantile(share) <= [*LIMITS, math.inf][at]


def test_no_samples_have_no_quantile(name):
    assert sampled(name, []).quantile(0.5) is None


def test_both_kinds_of_cell_convert_and_refuse_alike(either):
    assert either("""
        import numpy as np
        counter = metrics.Counter("c", "").get_cell()
        sampler = metrics.Sampler("s", metrics.Buckets([0, 1]), "").get_cell()
        def outcome(call, *args, **kwargs):
            try:
                call(*args, **kwargs)
            except Exception as error:
                return type(error).__name__
        found = [outcome(counter.increase_by, v) for v in (np.int8(2), True, -1, 1.0, 2**63, "1")]
        found += [outcome(counter.increase_by, value=4), outcome(counter.increase_by, step=4)]
        found += [outcome(sampler.add, v) for v in (-1, np.float32(1), np.nan, 10**400, None, "1")]
        for _ in range(5):
            counter.increase_by(2**63 - 1)
        found += [counter.value() - 5 * (2**63 - 1), metrics.snapshot()["c"][()] - counter.value()]
        print(json.dumps([*found, sampler.value().bucket, metrics.snapshot()["s"][()].bucket]))
    """) == [
        *(None, None, "ValueError", "TypeError", "TypeError", "TypeError", None, "TypeError"),
        *(None, None, "ValueError", "TypeError", "TypeError", "TypeError"),
        *(7, 0, [1, 0, 1], [1, 1, 0]),
    ]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda n: metrics.Counter(n, "", "a").get_cell(), ValueError, "expects taking 1 labels"),
        (lambda n: metrics.Counter(n, "", "a").get_cell([]), TypeError, "must be text"),
        (
            lambda n: metrics.Counter(n, "").get_cell().increase_by(-2),
            ValueError,
            "use an IntGauge",
        ),
        (lambda n: (metrics.Counter(n, ""), metrics.IntGauge(n, "")), ValueError, "a Counter; use"),
        (
            lambda n: (metrics.Counter(n, ""), metrics.Counter(n, "", "a")),
            ValueError,
            "with labels",
        ),
        (lambda n: metrics.FloatGauge(n, "").get_cell().set(math.nan), ValueError, "cannot be NaN"),
        (lambda n: metrics.Sampler(n, [1, 2], ""), TypeError, "needs Buckets"),
        (lambda n: metrics.Buckets([]), ValueError, "need 1 to 1000 limits"),
        (lambda n: metrics.Buckets([2, 2]), ValueError, "2.0 follows 2.0"),
        (lambda n: metrics.Buckets([1, math.nan]), ValueError, "cannot be NaN"),
        (lambda n: metrics.ExponentialBuckets(1, 1e200, 4), ValueError, "must be finite"),
        (lambda n: metrics.MonitoredTimer(metrics.Counter(n, "")), TypeError, "needs the cell"),
    ],
)
def test_mistakes_are_told_in_words(name, call, error, words):
    with pytest.raises(error, match=words):
        call(name)


def test_labels_are_capped_and_nothing_is_lost(name):
    def refused():
        return metrics.snapshot()["steplens_metrics_lost_total"]["labels",]

    before, counter = refused(), metrics.Counter(name, "", *"abcde", max_cells=3)
    for number in range(10):
        counter.get_cell(*[str(number)] * 5).increase_by(1)
    found = {labels[0]: count for labels, count in metrics.snapshot()[name].items()}
    assert found == {"0": 1, "1": 1, "2": 1, "__overflow__": 7} and refused() - before == 7


def test_a_label_that_is_an_enum_or_bytes_is_its_text(name):
    class Split(str, enum.Enum):
        TRAIN = "train"

    counter = metrics.Counter(name, "", "split")
    assert counter.get_cell(Split.TRAIN) is counter.get_cell(b"train") is counter.get_cell("train")
    assert list(metrics.snapshot()[name]) == [("train",)]


@pytest.fixture
def tick(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0])
    return lambda microseconds: now.__setitem__(0, now[0] + 1000 * microseconds)


def test_tasks_that_interleave_each_count_their_own_time(name, tick):
    cell = metrics.Counter(name, "").get_cell()
    timer = metrics.MonitoredTimer(cell, "request", avoid_repetitive_counting=True)

    async def request(turns):
        async with timer:
            for _ in range(turns):
                tick(1)
                await asyncio.sleep(0)
            with timer:
                pass

    async def both():
        await asyncio.gather(request(1), request(3))

    asyncio.run(both())
    # The first runs from 0 to 2, and the second from 1 to 4.
    assert cell.value() == 2 + 3


def test_a_task_counts_once_the_section_that_made_it_has_ended(name, tick):
    cell = metrics.Counter(name, "").get_cell()

    async def later():
        with metrics.MonitoredTimer(cell, "s", True):
            tick(5)

    async def start():
        with metrics.MonitoredTimer(cell, "s", True):
            task = asyncio.create_task(later())
            tick(1)
        await task

    asyncio.run(start())
    assert cell.value() == 6


def test_a_decorated_coroutine_is_timed_to_its_end_and_into_a_sampler(name, tick):
    cell = metrics.Sampler(name, metrics.Buckets([10]), "").get_cell()

    @metrics.monitored_timer(cell)
    async def slow():
        await asyncio.sleep(0)
        tick(25)
        return "result"

    assert asyncio.run(slow()) == "result"
    assert (cell.value().sum, cell.value().bucket) == (25, [0, 1])


def test_timers_are_ranges_in_a_profile_of_pytorch(name):
    torch = pytest.importorskip("torch")
    cell = metrics.Counter(name, "").get_cell()
    with torch.profiler.profile() as profile, metrics.MonitoredTimer(cell, "outer"):
        metrics.monitored_timer(cell)(torch.ones)(3)
    parents = {e.name: e.cpu_parent and e.cpu_parent.name for e in profile.events()}
    assert (parents["aten::ones"], parents[name]) == (name, "outer")


def test_timers_are_ranges_in_a_profile_of_jax(name, tmp_path):
    jax = pytest.importorskip("jax")
    timer = metrics.MonitoredTimer(metrics.Counter(name, "").get_cell(), "my section")
    with jax.profiler.trace(tmp_path), timer:
        jax.numpy.ones(3).block_until_ready()
    assert "my section" in steplens.open(tmp_path).table("events")["name"].cast(str)
