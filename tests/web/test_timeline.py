import base64

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from steplens.analysis.timeline import Lane, bucket_maxima, split_overlaps
from steplens.api import timeline
from steplens.ingest.library import Library
from steplens.readers.rules import TraceRules
from steplens.store.schema import Events
from steplens.views.slices import CRITICAL, MATCHES, SLICE
from tests.machine import collective, repeated_on, write_job
from tests.traces import US

pairs = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 60)), min_size=1, max_size=40)
views = st.tuples(st.integers(-20, 900), st.integers(1, 40), st.integers(1, 30))


@given(pairs, views)
def test_buckets_lose_no_slice_and_no_time(gaps_and_lengths, view):
    start, end = np.cumsum(gaps_and_lengths).reshape(-1, 2).T
    first, step, count = view
    edges = first + step * np.arange(count + 1)
    found = Lane.of(np.arange(len(start)), start, end).between(edges)
    seen = [
        i
        for i in range(len(start))
        if start[i] < edges[-1] and (start[i] >= first or end[i] > first)
    ]
    assert found.count.sum() == len(seen)
    assert found.busy.sum() == sum(end[i] - start[i] for i in seen)
    alone = {(a, b) for a, b, n in zip(found.start, found.end, found.count, strict=True) if n == 1}
    assert {(start[i], end[i]) for i in seen if end[i] - start[i] > step} <= alone
    assert len(found.row) <= 2 * count + 1


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 50)), min_size=1, max_size=8))
def test_slices_that_overlap_are_all_shown_whole(spans):
    spans.sort()
    zeros = dict.fromkeys(("track", "kind", "phase"), 0)
    events = Events.of(
        [zeros | {"start_ns": start, "duration_ns": length} for start, length in spans]
    )
    lanes = [
        Lane.of(rows, *events.spans(rows)) for rows in split_overlaps(events, np.arange(len(spans)))
    ]
    drawn = [(a, b - a) for lane in lanes for a, b in zip(lane.start, lane.end, strict=True)]
    assert sorted(drawn) == spans


def test_a_chain_of_overlaps_takes_two_lanes():
    zeros = dict.fromkeys(("track", "kind", "phase"), 0)
    events = Events.of([zeros | {"start_ns": 10 * at, "duration_ns": 12} for at in range(50)])
    assert len(split_overlaps(events, np.arange(50))) == 2


@given(pairs, views)
def test_a_counter_keeps_its_peaks(samples, view):
    time, value = (
        np.cumsum([gap + 1 for gap, _ in samples]),
        np.array([v for _, v in samples], float),
    )
    edges = view[0] + view[1] * np.arange(view[2] + 1)
    for low, high, found in zip(edges, edges[1:], bucket_maxima(time, value, edges), strict=False):
        levels = [*value[time < low][-1:], *value[(time >= low) & (time < high)]]
        assert found == max(levels) if levels else np.isnan(found)


def timeline_of(path):
    return timeline.RunTimeline(Library(path, TraceRules.load()).dataset("."))


def drawn(shown, lanes, start, end, **more):
    sent = timeline.slices(shown, lanes, start, end, 1000, **more)["lanes"]
    return [np.frombuffer(base64.b64decode(lane["slices"]), SLICE) for lane in sent]


def test_ranks_share_a_clock(tmp_path):
    ranks = repeated_on(2, lambda ranks: collective(ranks, 500))
    shown = timeline_of(write_job(tmp_path, ranks, skews=[0, 70_000]))
    names = [track["name"] for track in timeline.tracks(shown, 0)["tracks"]]
    track = next(at for at, name in enumerate(names) if "stream" in name and "stream 7" not in name)
    first, second = drawn(shown, f"0:{track}:0-0,1:{track}:0-0", 0, 3000 * US)
    assert len(first) == 4 and np.allclose(first["x1"], second["x1"], atol=0.5)


def test_details_search_totals_and_the_path(logs):
    shown = timeline_of(logs / "gpu")
    hit = timeline.search(shown, "SGEMM", hit=-1)
    assert (hit["count"], hit["hit"]) == (6, 5)
    event = timeline.event(shown, 0, hit["event"])
    assert (event["start_ns"], event["duration_ns"], event["op"]) == (
        255 * US,
        20 * US,
        "MmBackward0",
    )
    assert [point["name"] for point in event["arrows"][0]] == ["cudaLaunchKernel", event["name"]]
    assert timeline.search(shown, "sgemm", steps="2")["count"] == 2
    totals = timeline.totals(shown, 35 * US, 80 * US, "0")
    kernels = {r["name"]: r["total_ns"] for r in totals["rows"] if r["kind"] == "kernel"}
    assert kernels == {"ampere_sgemm_128x64_nn": 10 * US, "ampere_sgemm_128x64_nt": 20 * US}
    assert totals["busy_ns"] == 35 * US
    track, lane = event["place"]
    (found,) = drawn(shown, f"0:{track}:{lane}-{lane}", 0, 100 * US, search="_nt")
    assert (found["look"] & MATCHES > 0).tolist() == [False, True, False]


def test_a_kernels_short_name_finds_it(logs):
    shown = timeline_of(logs / "pair/old")
    assert timeline.search(shown, "vectorized_elementwise_kernel<MulFunctor>")["count"] == 12


def test_hidden_work_is_off_the_critical_path(tmp_path):
    def program(ranks):
        ranks[0].op(100, stream=9)
        ranks[0].op(5000)
        ranks[0].sync()

    shown = timeline_of(write_job(tmp_path, repeated_on(1, program)))
    main, side = drawn(shown, "0:1:0-0,0:2:0-0", 0, 30_000 * US, critical=True)
    assert (main["look"] & CRITICAL).all() and not (side["look"] & CRITICAL).any()


def test_a_merged_slice_is_marked_if_any_of_its_events_is(logs):
    shown = timeline_of(logs / "gpu")
    (found,) = drawn(shown, "0:1:0-0", 0, 10**9, search="_nn")
    assert found["count"].tolist() == [9] and found["look"][0] & MATCHES


def test_the_path_stays_on_the_late_rank_while_the_others_wait(tmp_path):
    def program(ranks):
        for rank in ranks:
            rank.op(5000 if rank.number else 1000)
        collective(ranks, 500)
        for rank in ranks:
            rank.sync()

    shown = timeline_of(write_job(tmp_path, repeated_on(2, program)))
    path = timeline.slices(shown, "0:0:0-0", 0, 10**8, 8000, critical=True)["path"]
    longest = sorted((end - start, part) for part, _, start, end, _ in path)[-4:]
    assert longest == [(5000 * US, 1)] * 4


def test_and_on_a_host_that_pauses_outside_any_op(tmp_path):
    def program(ranks):
        ranks[1].idle(5000)
        for rank in ranks:
            with rank.annotation("backward"):
                rank.op(100)
        collective(ranks, 500)
        for rank in ranks:
            rank.sync()

    shown = timeline_of(write_job(tmp_path, repeated_on(2, program)))
    path = timeline.slices(shown, "0:0:0-0", 0, 10**8, 8000, critical=True)["path"]
    names = [track["kind"] for track in timeline.tracks(shown, 1)["tracks"]]
    pauses = [
        (part, names[track]) for part, track, start, end, _ in path if end - start > 4900 * US
    ]
    assert len(pauses) >= 3 and set(pauses) == {(1, "thread")}


def test_two_runs_start_a_step_together(logs):
    new, old = (timeline_of(logs / "pair" / name) for name in ("new", "old"))
    both = new.above(old, 1, 3)
    ours, theirs = timeline.layout(both)["aligned"]
    assert ours["start_ns"] == theirs["start_ns"]
    assert ours["duration_ns"] - theirs["duration_ns"] == 3000 * US
    view = (ours["start_ns"], ours["start_ns"] + ours["duration_ns"])
    steps = drawn(both, "0:0:0-0,1:0:0-0", *view)
    assert [(lane["row"][0], lane["x0"][0]) for lane in steps] == [(1, 0), (3, 0)]
    count = timeline.search(new, "aten::mm")["count"]
    assert timeline.search(both, "aten::mm", hit=count)["part"] == 1
