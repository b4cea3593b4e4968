"""Writes a replay back into tables, so that every analysis and view works on a prediction."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from steplens.analysis.cut import filter_events
from steplens.analysis.replay.model import Replay, ReplayModel
from steplens.core.arrays import Flags, Ints, renumbering, take_or
from steplens.core.intervals import Intervals
from steplens.store.capture import Tables
from steplens.store.columns import TIME, Table
from steplens.store.schema import DEVICE_WORK, Kind, among


def retime(model: ReplayModel, replay: Replay, index: int) -> Tables:
    """One rank's window with the times of a replay, on the model's clock.

    Device work and steps take the times of their nodes. Host events have no nodes of their own,
    so they are interpolated between the host's instants.
    """
    timeline = model.timelines[index]
    window = timeline.window
    steps = timeline.steps
    times = replay.times[model.nodes(index)]
    on_host = _interpolator(timeline.host_times, times[timeline.host_nodes(timeline.host_times)])
    kept = _display_only_events(window.capture, window.host_time)
    kept[window.ids] = True
    tables = filter_events(window.capture, kept, steps, window.host_time)

    events = tables.events
    recorded = np.array(events.spans(np.arange(len(events))))
    spans = on_host(recorded)
    work = renumbering(np.flatnonzero(kept), len(kept))[window.ids[timeline.streams.rows]]
    spans[:, work] = model.work_spans(replay, index, timeline.streams.rows)
    _move_device_annotations(tables, recorded, spans)
    marker_end = steps.host_start_ns + steps.host_ns
    marker = on_host(np.array([steps.host_start_ns, marker_end, steps.host_end_ns]))
    moved = {}
    for name, table in tables.by_name().items():
        columns = [column for column, type_ in table.types().items() if type_ is TIME]
        moved[name] = replace(table, **{c: on_host(getattr(table, c)) for c in columns})
    moved["events"] = replace(events, start_ns=spans[0], duration_ns=spans[1] - spans[0])
    moved["steps"] = replace(
        steps,
        host_start_ns=marker[0],
        host_end_ns=marker[2],
        host_ns=marker[1] - marker[0],
        start_ns=times[timeline.step_starts],
        end_ns=times[timeline.step_starts + 1],
    )
    # Work that overlapped on a stream may have changed places.
    return _reorder_events(moved, np.lexsort((spans[0], events.track)))


def _interpolator(before: Ints, after: Ints) -> Callable[[Ints], Ints]:
    """A monotonic map of times that moves `before` to `after`, and is linear in between."""
    order = np.lexsort((after, before))
    known = before[order]
    shift = np.maximum.accumulate(after[order]) - known
    return lambda times: times + np.rint(np.interp(times, known, shift)).astype(np.int64)


def _display_only_events(tables: Tables, during: Intervals) -> Flags:
    """The events of the steps that a window leaves out, because the replay does not need them."""
    events = tables.events
    is_beside = among(events.kind, Kind.ALLOCATION, Kind.INSTANT, Kind.SYNC)
    last = tables.steps.end_ns[during.contains(tables.steps.host_start_ns)].max()
    on_device = Intervals.between(int(during.starts[0]), int(last)).contains(events.start_ns)
    is_annotation = among(events.kind, Kind.DEVICE_ANNOTATION)
    return (is_beside & during.contains(events.start_ns)) | (is_annotation & on_device)


def _move_device_annotations(tables: Tables, recorded: Ints, spans: Ints) -> None:
    """Keeps each annotation in `spans` around the work of its stream, or else of any stream."""
    events = tables.events
    work = events.of_kind(*DEVICE_WORK)
    annotations = events.of_kind(Kind.DEVICE_ANNOTATION)
    for track in np.unique(events.track[annotations]).tolist() if len(work) else ():
        rows, own = (each[events.track[each] == track] for each in (annotations, work))
        own = own if len(own) else work
        move = _interpolator(recorded[:, own].ravel(), spans[:, own].ravel())
        spans[:, rows] = move(recorded[:, rows])


def _reorder_events(tables: dict[str, Table], order: Ints) -> Tables:
    """Puts the events in this order, and updates every column that refers to them."""
    new = renumbering(order, len(order))
    tables = tables | {"events": tables["events"].take(order)}
    ordered: dict[str, Any] = {}
    for name, table in tables.items():
        links = [column for column, type_ in table.types().items() if type_.refers_to == "events"]
        ordered[name] = replace(table, **{c: take_or(new, getattr(table, c)) for c in links})
    calls = ordered["collectives"]
    return Tables(**ordered | {"collectives": calls.take(np.argsort(calls.event, kind="stable"))})
