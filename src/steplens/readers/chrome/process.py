"""What a capture's tables say about the process that wrote it."""

import re

import numpy as np

from steplens.core.arrays import Ints
from steplens.readers.chrome.vocabulary import Key
from steplens.store.capture import ProcessInfo, Tables
from steplens.store.schema import DEVICE_WORK, HOST, Kind, StepSource, among

# A tool that merges traces may put a label before the pid.
_PID = re.compile(r"(?<![0-9-])[1-9][0-9]{0,17}$")
_MAX_COLLECTIVES = 48
_MAX_OP_IDS = 4096


def pid_number(pid: str | None) -> int | None:
    match = _PID.search(pid or "")
    return int(match[0]) if match else None


def describe_process(tables: Tables, base_ns: int, is_truncated: bool) -> ProcessInfo:
    events = tables.events
    work = events.of_kind(*DEVICE_WORK)
    if not len(work):
        work = events.of_kind(Kind.OP)
    starts = events.start_ns.take(work)
    collectives = _first_collectives(tables)
    marks = [starts.min(), starts.max()] if len(work) else []
    numbers = tables.steps.step[(tables.steps.source == StepSource.MARKER) & ~tables.steps.is_pause]
    return ProcessInfo(
        pid=_main_pid(tables),
        is_host_only=tables.devices.device.tolist() == [HOST],
        is_truncated=is_truncated,
        base_ns=base_ns,
        end_ns=int(tables.steps.end_ns.max(initial=0)),
        step_numbers=_extremes(numbers),
        op_ids=_extremes(_some_op_ids(tables)),
        work=(len(work), int(events.duration_ns.take(work).sum())),
        marks_ns=(*map(int, marks), *(start for start, _ in collectives[:1])),
        collectives_ns=collectives,
    )


def _main_pid(tables: Tables) -> int | None:
    """That of the host thread with the most events. Python's frames may all have pid 0."""
    tracks = tables.tracks
    bounds = np.arange(len(tracks) + 1, dtype=tables.events.track.dtype)
    counts = np.diff(np.searchsorted(tables.events.track, bounds))
    for track in np.argsort(-counts, kind="stable").tolist():
        if tracks.device[track] is None and (pid := pid_number(tracks.pid[track])):
            return pid
    return None


def _first_collectives(tables: Tables) -> tuple[tuple[int, int], ...]:
    starts, ends = tables.events.spans(tables.collectives.event)
    first = np.argsort(ends, kind="stable")[:_MAX_COLLECTIVES]
    return tuple(zip(starts[first].tolist(), ends[first].tolist(), strict=True))


def _some_op_ids(tables: Tables) -> Ints:
    values = tables.arg_values
    keys = values.key.codes[:_MAX_OP_IDS]
    rows = np.flatnonzero((keys == Key.EXTERNAL_ID) | (keys == Key.OLD_EXTERNAL_ID))
    ids = values.value[rows[among(tables.events.kind[values.event[rows]], Kind.OP)]]
    return ids[ids > 0]


def _extremes(values: Ints) -> tuple[int, int] | None:
    return (int(values.min()), int(values.max())) if len(values) else None
