"""A replay as tables: the recorded events, at the times that it gives them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from steplens.analysis.cut import with_events
from steplens.analysis.replay.scene import Replay, Scene
from steplens.core.arrays import Flags, Ints, follow, renumbering
from steplens.core.intervals import Intervals
from steplens.store.capture import Tables
from steplens.store.columns import TIME, Table
from steplens.store.schema import DEVICE_WORK, Kind, among


@dataclass(frozen=True)
class _Warp:
    """Moves the instants that it knows, and stretches the time between them evenly."""

    before: Ints
    after: Ints

    @classmethod
    def of(cls, before: Ints, after: Ints) -> Self:
        order = np.lexsort((after, before))
        return cls(before[order], np.maximum.accumulate(after[order]))

    def __call__(self, times: Ints) -> Ints:
        shift = np.interp(times, self.before, self.after - self.before)
        return np.asarray(times + np.rint(shift).astype(np.int64))


def retimed(scene: Scene, replay: Replay, place: int) -> Tables:
    """One timeline's steps, on the clock that the scene's ranks share."""
    timeline = scene.timelines[place]
    excerpt, whole, steps = timeline.excerpt, timeline.excerpt.whole, timeline.steps
    times = replay.times[scene.nodes(place)]
    on_host = _Warp.of(timeline.host_times, times[timeline.host_nodes(timeline.host_times)])
    during = Intervals.between(excerpt.start, excerpt.host_end)
    kept = _shown(whole, during)
    kept[excerpt.ids] = True
    tables = with_events(whole, kept, steps, during)

    events = tables.events
    recorded = np.array(events.spans(np.arange(len(events))))
    spans = on_host(recorded)
    work = renumbering(np.flatnonzero(kept), len(kept))[excerpt.ids[timeline.streams.rows]]
    spans[:, work] = scene.work_spans(replay, place, timeline.streams.rows)
    _follow_work(tables, recorded, spans)
    marker_end = steps.host_start_ns + steps.host_ns
    marker = on_host(np.array([steps.host_start_ns, marker_end, steps.host_end_ns]))
    moved = {
        name: replace(table, **{c: on_host(getattr(table, c)) for c in _time_columns(table)})
        for name, table in tables.by_name().items()
    }
    moved["events"] = replace(events, start_ns=spans[0], duration_ns=spans[1] - spans[0])
    moved["steps"] = replace(
        steps,
        host_start_ns=marker[0],
        host_end_ns=marker[2],
        host_ns=marker[1] - marker[0],
        start_ns=times[timeline.step_starts],
        end_ns=times[timeline.step_starts + 1],
    )
    return _in_order(moved, np.lexsort((spans[0], events.track)))


def _time_columns(table: Table) -> list[str]:
    return [name for name, type_ in table.types().items() if type_ is TIME]


def _shown(tables: Tables, during: Intervals) -> Flags:
    """What a replay does without, and a reader of its result does not."""
    events = tables.events
    is_beside = among(events.kind, Kind.ALLOCATION, Kind.INSTANT, Kind.SYNC)
    last = tables.steps.end_ns[during.holds(tables.steps.host_start_ns)].max()
    on_device = Intervals.between(int(during.starts[0]), int(last)).holds(events.start_ns)
    is_annotation = among(events.kind, Kind.DEVICE_ANNOTATION)
    return (is_beside & during.holds(events.start_ns)) | (is_annotation & on_device)


def _follow_work(tables: Tables, recorded: Ints, spans: Ints) -> None:
    """An annotation on a device stays around the work of its stream, or else of any stream."""
    events = tables.events
    work, annotations = events.of_kind(*DEVICE_WORK), events.of_kind(Kind.DEVICE_ANNOTATION)
    for track in np.unique(events.track[annotations]).tolist() if len(work) else ():
        rows, own = (each[events.track[each] == track] for each in (annotations, work))
        own = own if len(own) else work
        warp = _Warp.of(recorded[:, own].ravel(), spans[:, own].ravel())
        spans[:, rows] = warp(recorded[:, rows])


def _in_order(tables: dict[str, Table], order: Ints) -> Tables:
    """Work that overlapped on a stream may have changed places."""
    new = renumbering(order, len(order))
    tables = tables | {"events": tables["events"].take(order)}
    ordered: dict[str, Any] = {}
    for name, table in tables.items():
        links = [column for column, type_ in table.types().items() if type_.refers_to == "events"]
        ordered[name] = replace(table, **{c: follow(new, getattr(table, c)) for c in links})
    calls = ordered["collectives"]
    return Tables(**ordered | {"collectives": calls.take(np.argsort(calls.event, kind="stable"))})
