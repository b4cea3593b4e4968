"""Gives each slice of a device's steps to a place in the program."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from steplens.analysis.short_names import source_line
from steplens.analysis.stacks import stack_of
from steplens.analysis.step_profile.model import Part, Place
from steplens.analysis.step_profile.places import Places
from steplens.analysis.step_profile.slices import Slices
from steplens.core.arrays import (
    NONE,
    Flags,
    Ints,
    find,
    follow,
    greatest,
    group_ids,
    sums,
)
from steplens.core.intervals import Intervals
from steplens.store.nesting import enclosing
from steplens.store.schema import FRAMES, Kind, Phase, among

_MAX_SOURCES = 100


@dataclass(frozen=True)
class LateCalls:
    """The collectives of a capture that waited for another rank."""

    event: Ints
    until: Ints
    rank: Ints


@dataclass(frozen=True)
class Charge:
    slices: Ints
    place: Ints
    """For each of those slices, its position in `places`."""
    places: list[Place]


@dataclass(frozen=True)
class Charges:
    places: Places
    slices: Slices
    late: LateCalls

    @cached_property
    def _waits_for_host(self) -> Flags:
        return (self.slices.device_owner < 0) & ~self.slices.is_queued

    @cached_property
    def _owner(self) -> Ints:
        return np.where(self._waits_for_host, self.slices.host_owner, self.slices.device_owner)

    @cached_property
    def wall(self) -> Charge:
        """Every slice: the device's while it works, and the host's while it has nothing to do."""
        slices = self.slices
        return self._placed(
            np.arange(len(slices.start)), self._owner, slices.drained_by, slices.is_queued
        )

    @cached_property
    def shadow(self) -> tuple[Charge, Charge]:
        """The slices in which the host sets the pace: as in `wall`, and as the host's."""
        slices = self.slices
        rows = np.flatnonzero(slices.is_shadowed & ~self._waits_for_host)
        no_sync = np.full(len(slices.start), NONE)
        to_host = self._placed(rows, slices.host_owner, no_sync, np.zeros(len(no_sync), bool))
        return Charge(rows, self.wall.place[rows], self.wall.places), to_host

    def _placed(self, rows: Ints, owner: Ints, sync: Ints, is_queued: Flags) -> Charge:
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
        return Charge(rows, ids, found)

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

    def sources(self) -> Iterator[tuple[Place, str]]:
        """For the places with the most time, the user's line behind the longest slice."""
        tables, slices, wall = self.places.tables, self.slices, self.wall
        events = tables.events
        is_frame = among(events.kind, *FRAMES)
        if not (is_frame.any() or len(tables.args.stack.values)):
            return
        totals = sums(wall.place, slices.length, len(wall.places))
        chosen = np.argsort(-totals)[:_MAX_SOURCES]
        longest = greatest(wall.place, slices.length, len(wall.places))[chosen]
        sync, owner, length = (
            slices.drained_by[longest],
            self._owner[longest],
            slices.length[longest],
        )
        is_bare = among(follow(events.kind, owner, Kind.STEP), Kind.STEP, Kind.ANNOTATION)
        event = np.where(is_bare, NONE, np.where(sync >= 0, sync, owner))
        # Time outside any op has a source only if it is a few long stretches.
        is_bare &= 10 * length * len(slices.step_start) >= totals[chosen]
        if len(markers := slices.spans[events.kind[slices.spans] == Kind.STEP]):
            middle = (slices.start[longest] + length // 2)[is_bare]
            thread = np.full(len(middle), events.track[markers[0]])
            event[is_bare] = enclosing(events, is_frame, thread, middle)
        for place, row in zip((wall.places[at] for at in chosen), event.tolist(), strict=True):
            if row >= 0 and place.part != Part.QUEUE and (stack := stack_of(tables, row)):
                yield place, source_line(stack)
