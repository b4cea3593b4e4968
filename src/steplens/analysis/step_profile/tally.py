"""One capture's time per place and step."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from steplens.analysis.step_profile.attribution import Charges, LateCalls
from steplens.analysis.step_profile.model import Place
from steplens.analysis.step_profile.names import signature
from steplens.analysis.step_profile.places import Places
from steplens.analysis.step_profile.samples import Windows
from steplens.analysis.step_profile.slices import Slices
from steplens.core.arrays import (
    NONE,
    Floats,
    Ints,
    find,
    follow,
    group_ids,
    runs,
    sums,
)
from steplens.core.intervals import Intervals
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, HOST, HOST_SPANS, Events, Kind, among

_MAX_SHAPES = 2000


@dataclass(frozen=True)
class Weights:
    """For each sample of the run."""

    column: Ints
    """Its place among those that are looked into, or none."""
    per_device: Floats
    usual: Floats


@dataclass
class Tally:
    """Sums that merge by adding. Vectors have a value per column."""

    wall: dict[Place, Floats] = field(default_factory=dict)
    shadow: dict[Place, Floats] = field(default_factory=dict)
    own: dict[Place, Floats] = field(default_factory=dict)
    """Work, calls and launches."""
    shapes: dict[Place, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    sources: dict[Place, str] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        for mine, theirs in (
            (self.wall, other.wall),
            (self.shadow, other.shadow),
            (self.own, other.own),
        ):
            for place, values in theirs.items():
                _add(mine, place, values)
        for place, shapes in other.shapes.items():
            self.shapes[place].update(shapes)
        self.sources = other.sources | self.sources


def _add(totals: dict[Place, Floats], place: Place, values: Floats) -> None:
    totals[place] = totals[place] + values if place in totals else values


def tally(tables: Tables, windows: Windows, weights: Weights, late: LateCalls) -> Tally:
    found, events = Tally(), tables.events
    windows = windows.take(np.flatnonzero(weights.column[windows.sample] >= 0))
    if not len(windows.steps):
        return found
    on_host = windows.steps.device[0] == HOST
    places = Places(tables, _rows_in(events, windows), on_host)
    rows, is_work = places.rows, places.is_work
    devices = tables.tracks.device.take(events.track[rows])
    for own in runs(windows.steps.device.codes):
        steps = windows.take(np.arange(own.start, own.stop))
        is_own = devices.where((steps.steps.device[0] or "").__eq__) & is_work
        edges = (steps.steps.start_ns, steps.steps.end_ns)
        slices = Slices(events, rows[~is_work], rows[is_own], *edges, late.until, on_host)
        _charge(found, Charges(places, slices, late), weights, steps.sample)
        # Work that ends before its step starts was launched before the capture.
        step = find(steps.steps.step, events.step[rows])
        step[is_work & ~(is_own & (events.spans(rows)[1] > steps.steps.start_ns[step]))] = NONE
        weight = follow((weights.usual * weights.per_device)[steps.sample], step, 0)
        _count(found, places, weight)
    return found


def _rows_in(events: Events, windows: Windows) -> Ints:
    """The spans and work that meet the steps on the host or the device, with their ancestors."""
    steps = windows.steps
    time = Intervals.covering(
        np.append(steps.start_ns, steps.host_start_ns),
        np.append(steps.end_ns, steps.host_end_ns),
    )
    kept = np.zeros(len(events) + 1, bool)
    tracks = np.arange(int(events.track[-1]) + 2, dtype=events.track.dtype)
    bounds = np.searchsorted(events.track, tracks).tolist()
    is_wanted = among(events.kind, *HOST_SPANS, *DEVICE_WORK)
    for low, high in pairwise(bounds):
        edges = low + np.searchsorted(events.start_ns[low:high], [time.starts, time.ends])
        for first, last in edges.T.tolist():
            # The last to start before the steps may reach into them, or have an ancestor that does.
            before = is_wanted[low:first][::-1]
            first -= int(before.argmax()) + 1 if len(before) else 0
            kept[first:last] = is_wanted[first:last]
    rows, kept[NONE] = np.flatnonzero(kept), True
    while len(rows := events.parent[rows].compress(~kept[events.parent[rows]])):
        kept[rows] = True
    return np.flatnonzero(kept[:-1])


def _charge(found: Tally, charges: Charges, weights: Weights, sample: Ints) -> None:
    step, columns = sample[charges.slices.step], int(weights.column.max()) + 1
    column, time = weights.column[step], charges.slices.length * weights.per_device[step]
    for totals, sign, charge in zip(
        (found.wall, found.shadow, found.shadow),
        (1, -1, 1),
        (charges.wall, *charges.shadow),
        strict=True,
    ):
        cell, size = charge.place * columns + column[charge.slices], len(charge.places) * columns
        table = sign * np.bincount(cell, time[charge.slices], size).reshape(-1, columns)
        for place, values in zip(charge.places, table, strict=True):
            _add(totals, place, values.astype(float))
    found.sources = dict(charges.sources()) | found.sources


def _count(found: Tally, places: Places, weight: Floats) -> None:
    """Durations, calls and shapes, whether hidden or not."""
    events, args, (ids, known) = places.events, places.tables.args, places.distinct
    duration, own = events.duration_ns[places.rows], np.arange(len(places.rows))
    nested = np.flatnonzero(~places.is_work & (places.parent >= 0))
    work = (duration - sums(places.parent[nested], duration[nested], len(own))).clip(0) * weight
    weight = weight * (places.kind != Kind.STEP)
    totals = [
        np.bincount(ids, each, len(known)) for each in (work, weight * places.is_call, weight)
    ]
    for place, values in zip(known, np.column_stack(totals), strict=True):
        if values.any():
            _add(found.own, place, values)

    rows = np.flatnonzero(places.is_work | (places.op == own))
    given = follow(events.args[places.rows], places.op[rows])
    texts = [text.take(given) for text in (args.shapes, args.dtypes, args.scalars)]
    case, firsts = group_ids(ids[rows], *(text.codes for text in texts))
    time = np.bincount(case, work[rows], len(firsts))
    for at in np.argsort(-time)[: min(_MAX_SHAPES, np.count_nonzero(time))].tolist():
        if inputs := signature(*(text[firsts[at]] for text in texts)):
            found.shapes[known[ids[rows[firsts[at]]]]][inputs] += time[at]
