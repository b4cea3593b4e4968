"""A rank's latest steps, from the end of its log, and the rank whose steps stand out."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

import numpy as np

from steplens.core.monitoring import DEVICE, INPUT, OPTIMIZER, WAIT
from steplens.core.notes import Notes
from steplens.core.units import SECOND
from steplens.monitor._clock import totals
from steplens.monitor._folder import Folder, Status, opened
from steplens.readers.monitor_log import Line, Stretch, stretches_of

WINDOW, GC = 20, "gc"
_BYTES_A_STEP, _LONGEST_TAIL = 400, 4 << 20
_MIN_STEPS, _NOTICEABLE = 4, 0.05
# No rank waits for another in these, unless its optimizer is sharded.
_OWN_TIME = (INPUT, OPTIMIZER)

Phases = Sequence[Mapping[str, int]]


@dataclass(frozen=True)
class Recent:
    history: list[Line]
    on_device: list[Line]

    @classmethod
    def of(cls, folder: Folder, status: Status, steps: int) -> "Recent":
        """A log is read again only if it has changed."""
        path = folder.log(status.rank)
        try:
            now = path.stat()
        except OSError:
            return cls._read(folder, status, steps)
        version = (now.st_ino, now.st_size, now.st_mtime_ns, status.started_ns, steps)
        known = _LAST_READ.get(path)
        if not (known and known[0] == version and known[1].history):
            known = _LAST_READ[path] = version, cls._read(folder, status, steps)
        return known[1]

    @classmethod
    def _read(cls, folder: Folder, status: Status, steps: int) -> "Recent":
        size = 2 * steps * _BYTES_A_STEP
        while True:
            newer, is_whole = _tail(folder.log(status.rank), size, status)
            if is_whole or len(newer.steps) >= steps or size >= _LONGEST_TAIL:
                break
            size *= 4
        if is_whole and len(newer.steps) < steps:
            older, _ = _tail(folder.log(status.rank, older=True), size, status)
            # The older file ends with another job's steps, unless they lead up to these.
            if older.steps and (older.steps[-1].start_ns or 0) >= status.started_ns:
                newer.steps[:0], newer.on_device[:0] = older.steps, older.on_device
        return cls(newer.steps[-steps:], newer.on_device[-WINDOW:])

    @cached_property
    def steps(self) -> list[Line]:
        """The last few that no capture has slowed."""
        return [line for line in self.history if line.capture is None][-WINDOW:]

    @cached_property
    def host_phases(self) -> Phases:
        return [totals(line.phases) for line in self.steps]

    @cached_property
    def device_phases(self) -> Phases:
        profiled = {line.step for line in self.history if line.capture is not None}
        return [line.on_device for line in self.on_device if line.step not in profiled]

    @cached_property
    def lengths(self) -> list[int]:
        return [line.length_ns for line in self.steps]

    def per_second(self, what: str) -> float | None:
        counts = [getattr(line, what) for line in self.steps]
        if not (time_ns := sum(self.lengths)) or set(counts) == {None}:
            return None
        return float(sum(filter(None, counts)) * SECOND / time_ns)


_LAST_READ: dict[Path, tuple[object, Recent]] = {}


def _tail(path: Path, size: int, status: Status) -> tuple[Stretch, bool]:
    """And whether that is all that this process wrote there."""
    text, start = b"", 0
    with suppress(OSError), opened(path) as file:
        start = file.seek(max(os.fstat(file.fileno()).st_size - size, 0))
        text = file.read(size)
    last = stretches_of(text, Notes())[-1]
    is_own = not last.header or last.header.started_ns == status.started_ns
    return last if is_own else Stretch(None), not start or bool(last.header)


def typical(steps: Phases) -> dict[str, int]:
    """The median of each phase."""
    names = dict.fromkeys(name for own in steps for name in own)
    return {name: round(median([own.get(name, 0) for own in steps])) for name in names}


@dataclass(frozen=True)
class SlowRank:
    rank: int
    phase: str
    extra_ns: int


def slow_rank(recent: Mapping[int, Recent]) -> SlowRank | None:
    """All ranks' steps are equally long, so this looks for one with a longer phase than the rest.

    The others make up for it by waiting, each in the same phase, where they are the majority.
    """
    ranks = [rank for rank, own in recent.items() if len(own.steps) >= _MIN_STEPS]
    if len(ranks) < 2:
        return None
    on_device = all(len(recent[rank].device_phases) >= _MIN_STEPS for rank in ranks)
    steps = [recent[r].device_phases if on_device else recent[r].host_phases for r in ranks]
    least = _NOTICEABLE * np.median([sum(own.values()) for own in steps[0]])
    names = dict.fromkeys(name for each in steps for own in each for name in own)
    extras = {
        name: _extra([[own.get(name, 0) for own in each] for each in steps]) for name in names
    }
    waits = np.sum([extras.pop(name, [0.0] * len(ranks)) for name in (WAIT, DEVICE)], axis=0)
    suspects = [
        (extra, at, name)
        for name, own in extras.items()
        for at, extra in enumerate(own)
        # Two ranks have no majority: there, the other must be seen to wait.
        if extra > least and (len(ranks) > 2 or name in _OWN_TIME or waits[1 - at] > extra / 2)
    ]
    if not suspects:
        return None
    extra, at, name = max(suspects)
    collecting = _extra([[line.gc_ns or 0 for line in recent[rank].steps] for rank in ranks])[at]
    return SlowRank(ranks[at], GC if collecting > extra / 2 else name, round(extra))


def _extra(times: list[list[int]]) -> list[float]:
    """Each rank's median beyond the others', or 0 if their middle halves overlap."""
    quartiles, by_count = np.empty((3, len(times))), defaultdict(list)
    for at, own in enumerate(times):
        by_count[len(own)].append(at)
    for ranks in by_count.values():
        quartiles[:, ranks] = np.percentile([times[at] for at in ranks], (25, 50, 75), axis=1)
    low, middle, high = quartiles
    # For a rank in the upper half, this is the higher median of the others.
    peer = np.argsort(middle)[(len(times) - 1) // 2]
    extra: list[float] = np.where(low > high[peer], middle - middle[peer], 0).tolist()
    return extra
