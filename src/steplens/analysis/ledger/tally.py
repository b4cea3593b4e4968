"""One capture's time per place and step."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from steplens.analysis.ledger.model import Part, Place
from steplens.analysis.ledger.names import signature
from steplens.analysis.ledger.places import Places
from steplens.analysis.ledger.samples import Windows
from steplens.analysis.ledger.slices import Slices
from steplens.analysis.short_names import source_line
from steplens.analysis.stacks import stack_of
from steplens.core.arrays import (
    NONE,
    Flags,
    Floats,
    Ints,
    find,
    follow,
    greatest,
    group_ids,
    ordinals,
    runs,
    sums,
)
from steplens.core.intervals import Intervals
from steplens.readers.resolve.nesting import enclosing
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, FRAMES, HOST, HOST_SPANS, Events, Kind, Phase, among

_MOST_SHAPES, _MOST_SOURCES = 2000, 100


@dataclass(frozen=True)
class Lateness:
    """The collectives of a capture that waited for another rank."""

    event: Ints
    until: Ints
    rank: Ints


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


def tally(tables: Tables, windows: Windows, weights: Weights, late: Lateness) -> Tally:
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
        edges = (steps.start, steps.steps.end_ns)
        slices = Slices(events, rows[~is_work], rows[is_own], *edges, late.until, on_host)
        _Charger(found, places, slices, late).charge(weights, steps.sample)
        # Work that ends before its step starts was launched before the capture.
        step = find(steps.steps.step, events.step[rows])
        step[is_work & ~(is_own & (events.spans(rows)[1] > steps.start[step]))] = NONE
        weight = follow((weights.usual * weights.per_device)[steps.sample], step, 0)
        _count(found, places, weight)
    return found


def _rows_in(events: Events, windows: Windows) -> Ints:
    """The spans and work that meet the steps on the host or the device, with their ancestors."""
    steps = windows.steps
    time = Intervals.covering(
        np.append(windows.start, steps.host_start_ns),
        np.append(steps.end_ns, steps.host_start_ns + steps.host_ns),
    )
    kept = np.zeros(len(events) + 1, bool)
    tracks = np.arange(int(events.track[-1]) + 2, dtype=events.track.dtype)
    bounds = np.searchsorted(events.track, tracks).tolist()
    is_wanted = among(events.kind, *HOST_SPANS, *DEVICE_WORK)
    for low, high in zip(bounds, bounds[1:], strict=False):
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


@dataclass(frozen=True)
class _Charger:
    """Adds the slices of one device to a tally."""

    tally: Tally
    places: Places
    slices: Slices
    late: Lateness

    def charge(self, weights: Weights, sample: Ints) -> None:
        slices = self.slices
        step = sample[slices.step]
        column, time = weights.column[step], slices.length * weights.per_device[step]
        columns = int(weights.column.max()) + 1
        is_idle = slices.device_owner < 0
        is_queued = slices.is_queued & is_idle
        owner = np.where(is_idle & ~is_queued, slices.host_owner, slices.device_owner)
        sync = np.where(is_idle & ~is_queued, slices.drained_by, NONE)
        shadowed = np.flatnonzero(slices.is_shadowed & (~is_idle | is_queued))

        every = np.arange(len(owner))
        ids, places = self._placed(every, owner, sync, is_queued)
        self._note_sources(ids, places, owner, sync)
        nothing = np.full(len(owner), NONE)
        host_ids, host_places = self._placed(shadowed, slices.host_owner, nothing, nothing >= 0)
        for totals, sign, rows, own_ids, own_places in (
            (self.tally.wall, 1, every, ids, places),
            (self.tally.shadow, -1, shadowed, ids[shadowed], places),
            (self.tally.shadow, 1, shadowed, host_ids, host_places),
        ):
            size = len(own_places) * columns
            table = np.bincount(own_ids * columns + column[rows], time[rows], size)
            for place, values in zip(own_places, sign * table.reshape(-1, columns), strict=True):
                _add(totals, place, values)

    def _placed(
        self, rows: Ints, owner: Ints, sync: Ints, is_queued: Flags
    ) -> tuple[Ints, list[Place]]:
        """The distinct places of some slices, and for each slice which it is."""
        places, start, owner = self.places, self.slices.start[rows], owner[rows]
        event_place, known = places.distinct
        base = follow(event_place, places.position(owner))
        call = find(self.late.event, owner)
        late = np.where(
            start < follow(self.late.until, call, 0), follow(self.late.rank, call), NONE
        )
        label = places.label(places.position(sync[rows]))
        phase, queued = self._phases(start, owner < 0, is_queued[rows]), is_queued[rows]
        ids, firsts = group_ids(base, late, label.codes, phase, queued)
        found = []
        for at in firsts.tolist():
            bare = Part.QUEUE if queued[at] else Part.HOST
            place = known[base[at]] if base[at] >= 0 else Place(bare, places.phase_name(phase[at]))
            if late[at] >= 0:
                place = Place(Part.LATE_RANK, place.phase, op=place.op, late_rank=int(late[at]))
            elif place.part == Part.HOST and label[at]:
                place = replace(place, after_sync=label[at])
            found.append(place)
        return ids, found

    def _phases(self, start: Ints, is_unowned: Flags, is_queued: Flags) -> Ints:
        """With no owner, the host's phase; between queued kernels, that of the last to run."""
        phase, host = np.zeros(len(start), np.uint8), self.places.tables.phases
        rows = np.flatnonzero(is_unowned)
        for each in Phase:
            time = Intervals.covering(
                host.start_ns[host.phase == each], host.end_ns[host.phase == each]
            )
            phase[rows[time.holds(start[rows])]] = each
        if len(rows := np.flatnonzero(is_queued)):
            owner = self.slices.device_owner
            last = np.maximum.accumulate(np.where(owner >= 0, np.arange(len(owner)), NONE))
            phase[rows] = follow(self.places.events.phase, follow(owner, last[rows]), Phase.OTHER)
        return phase

    def _note_sources(self, ids: Ints, places: list[Place], owner: Ints, sync: Ints) -> None:
        """For the places with the most time, the user's line behind the longest slice."""
        tables, slices = self.places.tables, self.slices
        events = tables.events
        is_frame = among(events.kind, *FRAMES)
        if not (is_frame.any() or len(tables.args.stack.values)):
            return
        chosen = np.argsort(-sums(ids, slices.length, len(places)))[:_MOST_SOURCES]
        longest = greatest(ids, slices.length, len(places))[chosen]
        event = np.where(sync[longest] >= 0, sync[longest], owner[longest])
        # Time outside any op is spent in whichever function was running.
        is_bare = among(follow(events.kind, event, Kind.STEP), Kind.STEP, Kind.ANNOTATION)
        if len(markers := slices.spans[events.kind[slices.spans] == Kind.STEP]):
            middle = (slices.start[longest] + slices.length[longest] // 2)[is_bare]
            thread = np.full(len(middle), events.track[markers[0]])
            event[is_bare] = enclosing(events, is_frame, thread, middle)
        for at, row in zip(chosen.tolist(), event.tolist(), strict=True):
            if row >= 0 and places[at].part != Part.QUEUE and (stack := stack_of(tables, row)):
                self.tally.sources.setdefault(places[at], source_line(stack))


def _count(found: Tally, places: Places, weight: Floats) -> None:
    """Durations, calls and shapes, whether hidden or not."""
    events, args, (ids, known) = places.events, places.tables.args, places.distinct
    duration, own = events.duration_ns[places.rows], np.arange(len(places.rows))
    nested = np.flatnonzero(~places.is_work & (places.parent >= 0))
    work = (duration - sums(places.parent[nested], duration[nested], len(own))).clip(0) * weight
    # A call of an op counts once, however many kernels it launches.
    is_call = (places.op == own) | (places.op < 0)
    launched = np.flatnonzero(places.is_work & ~is_call)
    is_call[launched] = ordinals(group_ids(places.op[launched], places.kind[launched])[0]) == 0
    is_call |= places.is_work & places.tables.has_stated_op(places.rows)
    weight = weight * (places.kind != Kind.STEP)
    totals = [np.bincount(ids, each, len(known)) for each in (work, weight * is_call, weight)]
    for place, values in zip(known, np.column_stack(totals), strict=True):
        if values.any():
            _add(found.own, place, values)

    rows = np.flatnonzero(places.is_work | (places.op == own))
    given = follow(events.args[places.rows], places.op[rows])
    texts = [text.take(given) for text in (args.shapes, args.dtypes, args.scalars)]
    case, firsts = group_ids(ids[rows], *(text.codes for text in texts))
    time = np.bincount(case, work[rows], len(firsts))
    for at in np.argsort(-time)[: min(_MOST_SHAPES, np.count_nonzero(time))].tolist():
        if inputs := signature(*(text[firsts[at]] for text in texts)):
            found.shapes[known[ids[rows[firsts[at]]]]][inputs] += time[at]
