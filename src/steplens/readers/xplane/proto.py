"""Reads an XSpace message a plane at a time. A plane's names follow its lines, so they wait."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from steplens.core.arrays import Ints
from steplens.core.errors import SteplensError
from steplens.core.notes import Notes
from steplens.core.wire import BYTES, VARINT, Data, Message, WireError, field_header, varint
from steplens.readers.builder.capture import (
    RawCapture,
)
from steplens.readers.reader import Reader, ReaderInput
from steplens.readers.streams import PIECE_BYTES, Stream
from steplens.readers.xplane.lines import scan_line
from steplens.readers.xplane.meaning import LIFTED, Line, describe
from steplens.readers.xplane.space import Events, Space
from steplens.store.schema import Kind

FORMAT = "xplane"
# A first plane: its size, perhaps its id, and its name.
_START = re.compile(
    rb"\n[\x80-\xff]{0,4}[\x00-\x7f](\x08[\x80-\xff]{0,9}[\x00-\x7f])?\x12[\x01-\x7f]"
    rb"(/(host|device|custom):|Task Environment|#Chip|Host Threads|Python Tracer)"
)
_PLANE, _ERROR, _WARNING, _HOST_NAME = 1, 2, 3, 4
_NAME, _LINE, _EVENT_NAMES, _STAT_NAMES, _STATS = 2, 3, 4, 5, 6
# A time above this counts from 1970, and one below from the profile's start.
_EPOCH_NS = 10**17
_LONGEST_VALUE = 4096
_BLOCK_BYTES = 1 << 16
_MAX_HEADER_BYTES = 20
_FIRST_FIELD = b"\x08"
_LONGEST_LIFTED_ENTRY = 64
_MAX_VARIANTS = 1000


def read_xplane(source: ReaderInput) -> list[RawCapture]:
    stream = source.stream
    notes = source.notes
    if not stream.peek(1):
        raise SteplensError(
            "it is an empty XPlane, as the profiler leaves when the data passes protobuf's limit "
            "of 2 GB; record fewer steps"
        )
    space = Space(FORMAT)
    is_cut = is_absolute = False
    start = None
    try:
        for number, size in _fields(stream):
            if number == _PLANE:
                plane = _Plane(stream, size)
                is_absolute |= plane.add_to(space, notes)
                start = plane.stats.get("profile_start_time") or start
                continue
            text = _exactly(stream, size).decode(errors="replace")
            if number == _HOST_NAME:
                space.settings["host_name"] = text
            elif number in (_ERROR, _WARNING):
                notes.warn("profiler_error", f"the profiler reported: {text[:200]}")
    except WireError:
        is_cut = True
    if is_cut and not space.entries:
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
    return [space.finish(is_cut, base_ns=None if is_absolute else start)]


READER = Reader(
    FORMAT,
    lambda head, name: _START.match(head),
    read_xplane,
    resembles=lambda head, name: not head and ".xplane.pb" in name,
)


def _fields(stream: Stream) -> Iterator[tuple[int, int]]:
    """The number and size of each field that has a payload, which the caller must read."""
    while start := stream.peek(_MAX_HEADER_BYTES):
        tag, size, at = _opening(start)
        stream.read(at)
        if tag & 7 == BYTES:
            yield tag >> 3, size


def _opening(data: bytes) -> tuple[int, int, int]:
    """The first field's tag, the size of its payload, and where that starts."""
    tag, _, start, end = field_header(data, 0)
    if tag & 7 not in (VARINT, BYTES) or end - start >= 2**31:
        raise WireError
    return tag, end - start, start


def _exactly(stream: Stream, size: int) -> bytearray:
    """In pieces, because a damaged size must not be allocated."""
    data = bytearray()
    while len(data) < size:
        if not (piece := stream.read(min(size - len(data), 16 * PIECE_BYTES))):
            raise WireError
        data += piece
    return data


def _payloads(stream: Stream, length: int) -> Iterator[tuple[int, Data]]:
    """Small fields come in their thousands, so they are cut from larger blocks."""
    while length > 0:
        block, at = stream.peek(min(length, _BLOCK_BYTES)), 0
        while at + _MAX_HEADER_BYTES <= len(block):
            tag, _, start, end = field_header(block, at)
            if tag & 7 != BYTES or end > len(block):
                break
            yield tag >> 3, block[start:end]
            at = end
        tag, size, at = (VARINT, 0, at) if at else _opening(block)
        if (length := length - at - size) < 0:
            raise WireError
        stream.read(at)
        if tag & 7 == BYTES:
            yield tag >> 3, _exactly(stream, size)


def _by_key(entries: list[Data]) -> dict[int, Data]:
    """A map's entries, still encoded: a plane may have one for each event."""
    return {
        varint(entry, 1)[0] if entry[:1] == _FIRST_FIELD else Message(entry).whole(1): entry
        for entry in entries
    }


class _Plane:
    def __init__(self, stream: Stream, size: int) -> None:
        parts: dict[int, list[Data]] = defaultdict(list)
        for number, payload in _payloads(stream, size):
            parts[number].append(payload)
        self._lines = parts[_LINE]
        self._name = b"".join(parts[_NAME]).decode(errors="replace")
        self._stat_names, self._metadata = _by_key(parts[_STAT_NAMES]), _by_key(parts[_EVENT_NAMES])
        self._stat_name = cache(self._name_stat)
        self._described = cache(self._describe)
        self._spelled = cache(self._spell)
        self.stats = self._stats(parts[_STATS])
        self._is_absolute = False

    def add_to(self, space: Space, notes: Notes) -> bool:
        """True if its times count from 1970."""
        space.add_plane(self._name, self.stats)
        for header, own in self._read_lines(notes):
            space.add_line(self._name, str(header.whole(1)), header.text(2) or header.text(11), own)
        return self._is_absolute

    def _read_lines(self, notes: Notes) -> Iterator[tuple[Message, Events]]:
        """Frees each line once it is read."""
        short = (i for i, entry in self._stat_names.items() if len(entry) < _LONGEST_LIFTED_ENTRY)
        lifted = {i: LIFTED[name] for i in short if (name := self._stat_name(i)) in LIFTED}
        ids = list(lifted)[:255]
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
            self._is_absolute |= origin > _EPOCH_NS
            # Rounding both ends, and not the length, keeps neighbours from overlapping.
            start = (line.offset_ps // 500 + 1) // 2
            duration = ((line.offset_ps + line.duration_ps) // 500 + 1) // 2 - start
            case, spell = self._fold(line.cases, notes)[line.case], partial(self._case, line.cases)
            yield header, Events(origin + start, duration, case, spell, values)

    def _fold(self, cases: list[bytes], notes: Notes) -> Ints:
        """New codes, under which host spans that no analysis reads lose their one-off arguments."""
        codes, alike = np.arange(len(cases), dtype=np.int32), defaultdict(list)
        if len(cases) <= _MAX_VARIANTS or "/device:" in self._name:
            return codes
        for code, case in enumerate(cases):
            if case[:1] == _FIRST_FIELD:
                alike[case[: varint(case, 1)[1]], len(case)].append(code)
        for (bare, _), group in alike.items():
            if len(group) <= _MAX_VARIANTS:
                continue
            name, stats = self._spelled(cases[group[0]])
            if describe(Line.THREAD, name, stats, False).kind == Kind.SPAN:
                cases[group[0]], codes[group] = bare, group[0]
                notes.inform(
                    "arguments_dropped", "arguments that differ on every span were dropped"
                )
        return codes

    def _name_stat(self, identity: int) -> str:
        return Message(self._stat_names.get(identity, b"")).message(2).text(2)

    def _case(self, cases: list[bytes], code: int) -> tuple[str, dict[str, Any]]:
        return self._spelled(cases[code])

    def _spell(self, case: bytes) -> tuple[str, dict[str, Any]]:
        event = Message(case)
        name, stats = self._described(event.whole(1))
        return name, stats | self._stats(event.each(4))

    def _describe(self, identity: int) -> tuple[str, dict[str, Any]]:
        metadata = Message(self._metadata.get(identity, b"")).message(2)
        return metadata.text(2) or metadata.text(4), self._stats(metadata.each(5))

    def _stats(self, stats: list[Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for stat in map(Message, stats):
            name = self._stat_name(stat.whole(1))
            if 5 in stat.values or 7 in stat.values:
                text = stat.text(5) if 5 in stat.values else self._stat_name(stat.whole(7))
                found[name] = text[:_LONGEST_VALUE]
            elif 3 in stat.values or 4 in stat.values:
                found[name] = stat.whole(3) % 2**64 or stat.whole(4)
            elif (real := stat.real(2)) is not None:
                found[name] = real if math.isfinite(real) else str(real)
            elif 6 not in stat.values:
                found[name] = None
        return found
