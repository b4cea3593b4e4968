"""Reads an XSpace message a plane at a time. A plane's names follow its lines, so they wait."""

import math
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from steplens.core.errors import SteplensError
from steplens.core.notes import Notes
from steplens.readers.files.streams import PIECE_BYTES, Stream
from steplens.readers.scan.raw import RawTrace
from steplens.readers.wire import BYTES, VARINT, Message, WireError, varint
from steplens.readers.xplane.lines import scan_line
from steplens.readers.xplane.meaning import LIFTED
from steplens.readers.xplane.space import Events, Space

FORMAT = "xplane"
# A first plane: its size, perhaps its id, and its name.
_START = re.compile(
    rb"\n[\x80-\xff]{0,4}[\x00-\x7f](\x08[\x80-\xff]{0,9}[\x00-\x7f])?\x12[\x01-\x7f]"
    rb"(/(host|device|custom):|Task Environment|#Chip|Host Threads|Python Tracer)"
)
_PLANE, _ERROR, _HOST_NAME = 1, 2, 4
_NAME, _LINE, _EVENT_NAMES, _STAT_NAMES, _STATS = 2, 3, 4, 5, 6
# A time above this counts from 1970, and one below from the profile's start.
_EPOCH_NS = 10**17
_LONGEST_VALUE = 4096


def is_xplane(start: bytes) -> bool:
    return bool(_START.match(start))


def read_xplane(stream: Stream, notes: Notes) -> RawTrace:
    space, is_cut, is_absolute = Space(FORMAT), False, False
    header, start = space.records.header, None
    try:
        for number, size in _fields(stream, 2**62):
            if number == _PLANE:
                plane = _Plane(stream, size)
                is_absolute |= plane.add_to(space, notes)
                start = plane.stats.get("profile_start_time") or start
                continue
            text = _exactly(stream, size).decode(errors="replace")
            if number == _HOST_NAME:
                header["host_name"] = text
            elif number == _ERROR:
                notes.warn("profiler_error", f"the profiler reported: {text[:200]}")
    except WireError:
        is_cut = True
    if is_cut and not space.records.entries:
        raise SteplensError(
            "it is an XPlane that is cut short or damaged before the end of any plane with "
            "events, where their names are; copy it again"
        )
    if is_cut:
        notes.warn(
            "truncated",
            f"{stream.label} is truncated or damaged; the planes before that were read. Copy or "
            "record it again for the rest",
        )
    header["baseTimeNanoseconds"] = None if is_absolute else start
    return space.finish(is_cut)


def _fields(stream: Stream, length: int) -> Iterator[tuple[int, int]]:
    """The number and size of each field that has a payload, which the caller must read."""
    while length > 0 and (start := stream.peek(20)):
        tag, at = varint(start, 0)
        size, at = varint(start, at)
        has_payload = tag & 7 == BYTES
        length -= at + size * has_payload
        if tag & 7 not in (VARINT, BYTES) or length < 0 or (has_payload and not 0 <= size < 2**31):
            raise WireError
        stream.read(at)
        if has_payload:
            yield tag >> 3, size
    if 0 < length < 2**61:
        raise WireError


def _exactly(stream: Stream, size: int) -> bytearray:
    """In pieces, because a damaged size must not be allocated."""
    data = bytearray()
    while len(data) < size:
        if not (piece := stream.read(min(size - len(data), 16 * PIECE_BYTES))):
            raise WireError
        data += piece
    return data


class _Plane:
    def __init__(self, stream: Stream, size: int) -> None:
        parts: dict[int, list[bytearray]] = {}
        for number, length in _fields(stream, size):
            parts.setdefault(number, []).append(_exactly(stream, length))
        self._lines = parts.get(_LINE, [])
        self._name = b"".join(parts.get(_NAME, [])).decode(errors="replace")
        entries = (Message(entry) for entry in parts.get(_STAT_NAMES, []))
        self._stat_names = {entry.whole(1): entry.message(2).text(2) for entry in entries}
        entries = (Message(entry) for entry in parts.get(_EVENT_NAMES, []))
        self._metadata = {entry.whole(1): entry for entry in entries}
        self._described = cache(self._describe)
        self._spelled = cache(self._spell)
        self.stats = self._stats(parts.get(_STATS, []))

    def add_to(self, space: Space, notes: Notes) -> bool:
        """Frees each line once it is read. True if their times count from 1970."""
        space.add_plane(self._name, self.stats)
        lifted = {i: LIFTED[name] for i, name in self._stat_names.items() if name in LIFTED}
        ids, is_absolute = list(lifted)[:255], False
        self._lines.reverse()
        while self._lines:
            line = scan_line(self._lines.pop(), ids)
            if not line.is_whole:
                notes.warn("damaged", "{n} {line is|lines are} damaged; read up to that")
            header, values = Message(line.header), {}
            for key in np.flatnonzero(np.bincount(line.value_key)).tolist():
                own = line.value_key == key
                values[lifted[ids[key]]] = line.value_row[own], line.value[own]
            origin = min(max(header.whole(3), 0), 2**62)
            is_absolute |= origin > _EPOCH_NS
            # Rounding both ends, and not the length, keeps neighbours from overlapping.
            start = (line.offset_ps // 500 + 1) // 2
            events = Events(
                start=origin + start,
                duration=((line.offset_ps + line.duration_ps) // 500 + 1) // 2 - start,
                case=line.case,
                spell=partial(self._case, line.cases),
                values=values,
            )
            name = header.text(2) or header.text(11)
            space.add_line(self._name, str(header.whole(1)), name, events)
        return is_absolute

    def _case(self, cases: list[bytes], code: int) -> tuple[str, dict[str, Any]]:
        return self._spelled(cases[code])

    def _spell(self, case: bytes) -> tuple[str, dict[str, Any]]:
        event = Message(case)
        name, stats = self._described(event.whole(1))
        return name, stats | self._stats(event.each(4))

    def _describe(self, identity: int) -> tuple[str, dict[str, Any]]:
        metadata = self._metadata.get(identity, Message(b"")).message(2)
        return metadata.text(2) or metadata.text(4), self._stats(metadata.each(5))

    def _stats(self, stats: list[Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for stat in map(Message, stats):
            name = self._stat_names.get(stat.whole(1), "")
            if 5 in stat.values or 7 in stat.values:
                text = stat.text(5) if 5 in stat.values else self._stat_names.get(stat.whole(7), "")
                found[name] = text[:_LONGEST_VALUE]
            elif 3 in stat.values or 4 in stat.values:
                found[name] = stat.whole(3) % 2**64 or stat.whole(4)
            elif (real := stat.real(2)) is not None:
                found[name] = real if math.isfinite(real) else str(real)
            elif 6 not in stat.values:
                found[name] = None
        return found
