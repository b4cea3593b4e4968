"""Gives each track the pid and tid under which it is exported.

Viewers drop a slice that partly overlaps another on its thread, so such slices move to an extra
lane beside it.
"""

from dataclasses import dataclass, field

import numpy as np

from steplens.core.arrays import Ints, equal_runs
from steplens.core.numbers import whole_number
from steplens.readers.chrome.exported import ExportedTrack
from steplens.store.capture import Tables

_FIRST_INVENTED_ID = 1 << 30


@dataclass
class Lanes:
    tracks: list[ExportedTrack]
    pid: Ints
    """For each event."""
    tid: Ints


@dataclass
class IdPool:
    """Keeps a trace's own ids where they are numbers that no other capture has taken."""

    _taken: set[tuple[int | None, int]] = field(default_factory=set)
    _next: int = _FIRST_INVENTED_ID

    def take(self, wanted: str, within: int | None = None) -> int:
        number = whole_number(wanted, below=_FIRST_INVENTED_ID)
        if number is None or (within, number) in self._taken:
            number = self._next
            self._next = self._next + 1
        self._taken.add((within, number))
        return number


def assign_lanes(tables: Tables, ids: IdPool) -> Lanes:
    events = tables.events
    tracks = tables.tracks
    pids: dict[tuple[bool, str], int] = {}
    exported = []
    for row in range(len(tracks)):
        pid = tracks.pid[row] or ""
        tid = tracks.tid[row] or ""
        if (process := (tracks.device[row] is None, pid)) not in pids:
            pids[process] = ids.take(pid)
        lane = (pids[process], ids.take(tid, within=pids[process]))
        exported.append(ExportedTrack([lane], pid, tid, tracks.process[row], tracks.name[row]))
    lanes = Lanes(exported, np.empty(len(events), np.int32), np.empty(len(events), np.int32))
    for rows in equal_runs(events.track):
        own = exported[events.track[rows.start]].lanes
        start = events.start_ns[rows]
        lane_of = _nesting_lanes(start, start + events.duration_ns[rows])
        own += [(own[0][0], ids.take("", within=own[0][0])) for _ in range(lane_of.max())]
        lanes.pid[rows] = own[0][0]
        lanes.tid[rows] = np.array([tid for _, tid in own])[lane_of]
    return lanes


def _nesting_lanes(start: Ints, end: Ints) -> Ints:
    """Puts each of the sorted spans on the first lane where it crosses no other."""
    stacks: list[list[int]] = []
    chosen = []
    for begins, ends in zip(start.tolist(), end.tolist(), strict=True):
        lane = 0
        for stack in stacks:
            while stack and stack[-1] <= begins:
                stack.pop()
            if not stack or ends <= stack[-1]:
                break
            lane += 1
        else:
            stacks.append([])
        stacks[lane].append(ends)
        chosen.append(lane)
    return np.array(chosen)
