"""Scans one chunk of a JSON array into columns.

The native scanner takes all valid events. The Python scanner has the same output: it repairs what
the native one rejects, replaces it where it was not built, and is its oracle in tests.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from decimal import Decimal, DecimalException
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from steplens.core import limits
from steplens.core.arrays import MISSING, NONE, Ints
from steplens.core.lazy import use_native
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.readers.rows import COLUMN_DTYPES, ID_KEY
from steplens.readers.scan import syntax
from steplens.readers.scan.syntax import BOUNDARY, IncompleteError, MalformedError, plain_text

# The Python scanner takes at least this much before the native one tries again.
_MIN_REPAIR_BYTES = 512
_NULL = Raw(b"null")
_ABSENT = Raw(b"")
_INTEGER = re.compile(rb'"?(-?\d{1,19})(?:\.0)?"?')
_MAX_MICROSECONDS = 4 * 10**15
_SEPARATORS = re.compile(rb"[ \t\r\n,]*")
_ARRAY_END = re.compile(rb'\]\s*(?:\Z|\}|,\s*(?:\Z|\}|")|(?:\[\s*)?\{\s*")')
_LAST_EVENT_END = re.compile(rb'\}(?=\s*\]\s*(?:\Z|\}\s*\Z|,\s*"))')
# Only a quote that the next key or the closing brace follows can end a string value.
_STRING_OPENING = re.compile(rb'"\s*:\s*"')
_STRING_CLOSING = re.compile(rb'"(?=\s*(?:,\s*"[^"\n]{1,80}"\s*:|\}))')
_QUOTE_OR_BACKSLASH = re.compile(rb'(["\\])')


@dataclass(frozen=True)
class EventBatch:
    """The columns of `EventRows` for consecutive objects. Texts are distinct, unvalidated JSON."""

    start: Ints
    """`ts` in nanoseconds, or `MISSING`."""
    duration: Ints
    head: Ints
    """An index into `heads`, each of which reads `[ph, cat, pid, tid]`."""
    name: Ints
    args: Ints
    """An index into `arg_texts`, which holds the arguments that were not lifted, or `NONE`."""
    value_row: Ints
    """Each lifted argument has a row, a position in the list of keys, and a value."""
    value_key: Ints
    value: Ints
    heads: list[bytes]
    names: list[bytes]
    arg_texts: list[bytes]

    @classmethod
    def of(cls, columns: Sequence[Ints], texts: Sequence[list[bytes]]) -> Self:
        fields: list[Any] = [*columns, *texts]
        return cls(*fields)


@dataclass
class ChunkScan:
    """The result of scanning one chunk. Offsets count from the chunk's start."""

    batches: list[EventBatch] = field(default_factory=list)
    stop: int = 0
    """Everything before this was consumed."""
    closed: bool = False
    """The array ended at `stop`."""
    salvaged: int = 0
    skipped_at: list[int] = field(default_factory=list)


def scan_natively(data: memoryview, keys: Sequence[str]) -> tuple[EventBatch, int]:
    """Scans up to the first invalid event. Returns the events, and the offset of that one."""
    from steplens.core import _native

    quoted = tuple(f'"{key}"'.encode() for key in keys)
    stop, buffers, texts = _native.scan(data, quoted, limits.MAX_NESTING_DEPTH)
    columns = [np.frombuffer(b, dtype) for b, dtype in zip(buffers, COLUMN_DTYPES, strict=True)]
    return EventBatch.of(columns, texts), stop


def scan_chunk(data: memoryview, keys: Sequence[str], is_last: bool) -> ChunkScan:
    """Scans up to a cut event or the array's end. `keys` are the integer arguments to lift."""
    if not use_native():
        return scan_portably(bytes(data), keys, is_last)
    result = ChunkScan()
    window = _MIN_REPAIR_BYTES
    while not result.closed:
        batch, length = scan_natively(data[result.stop :], keys)
        result.batches.append(batch)
        result.stop += length
        if result.stop == len(data):
            break
        # If damage is frequent, switching between scanners would cost more than it saves.
        window = _MIN_REPAIR_BYTES if length else 2 * window
        repaired = _scan_past_damage(data[result.stop :], keys, is_last, window)
        if not repaired.stop:
            break
        result.batches += repaired.batches
        result.salvaged += repaired.salvaged
        result.skipped_at += [result.stop + at for at in repaired.skipped_at]
        result.stop += repaired.stop
        result.closed = repaired.closed
    return result


def _scan_past_damage(data: memoryview, keys: Sequence[str], is_last: bool, size: int) -> ChunkScan:
    while True:
        boundary = BOUNDARY.search(data, size)
        end = boundary.end() if boundary else len(data)
        result = scan_portably(bytes(data[:end]), keys, is_last and not boundary)
        if result.stop or not boundary:
            return result
        size = 4 * end


class _RawEvent(msgspec.Struct, gc=False):
    ph: Raw = _NULL
    cat: Raw = _NULL
    pid: Raw = _NULL
    tid: Raw = _NULL
    name: Raw = _NULL
    ts: Raw = _NULL
    dur: Raw = _NULL
    id: Raw = _ABSENT
    id2: Raw = _ABSENT
    args: dict[str, Raw] | None = None


_decode_all = msgspec.json.Decoder(list[_RawEvent]).decode
_decode_one = msgspec.json.Decoder(_RawEvent).decode
_REJECTED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def scan_portably(data: bytes, keys: Sequence[str], is_last: bool) -> ChunkScan:
    """Scans a chunk that starts between two events."""
    result = ChunkScan()
    events: Iterable[_RawEvent]
    try:
        events = _decode_all(b"[%s]" % data.strip(b" \t\r\n,"))
        result.stop = len(data)
    except _REJECTED:
        events = map(_decode_leniently, _salvage_events(data, is_last, result))
    result.batches.append(_to_batch(events, {key: slot for slot, key in enumerate(keys)}))
    return result


def _decode_leniently(text: bytes) -> _RawEvent:
    try:
        return _decode_one(text)
    except _REJECTED:
        fields = _members(text)
    args = bytes(fields.pop("args", _NULL))
    event = _RawEvent(**{key: fields[key] for key in _RawEvent.__struct_fields__ if key in fields})  # type: ignore[arg-type]
    if args != b"null":
        event.args = _members(args) if args.startswith(b"{") else {"args": Raw(args)}
    return event


def _members(text: bytes) -> dict[str, Raw]:
    return {plain_text(key)[0]: Raw(value) for key, value in syntax.members(text, 1, 0)}


def _to_batch(events: Iterable[_RawEvent], slots: dict[str, int]) -> EventBatch:
    heads: dict[bytes, int] = {}
    names: dict[bytes, int] = {}
    arg_texts: dict[bytes, int] = {}
    rows: list[int] = []
    values: list[int] = []
    for row, event in enumerate(events):
        args = NONE
        if members := event.args:
            for key in [key for key in members if key in slots]:
                if (value := _parse_integer(bytes(members[key]))) is not None:
                    values += (row, slots[key], value)
                    del members[key]
            if members:
                args = arg_texts.setdefault(msgspec.json.encode(members), len(arg_texts))
        if identity := event.id or event.id2:
            values += (row, ID_KEY, _parse_id(bytes(identity)))
        head = b"[%b,%b,%b,%b]" % (event.ph, event.cat, event.pid, event.tid)
        rows += (
            _parse_time_ns(bytes(event.ts)),
            _parse_time_ns(bytes(event.dur)),
            heads.setdefault(head, len(heads)),
            names.setdefault(bytes(event.name), len(names)),
            args,
        )
    _check_depth([*arg_texts, *(name for name in names if not name.startswith(b'"'))])
    table = [*np.array(rows, "i8").reshape(-1, 5).T, *np.array(values, "i8").reshape(-1, 3).T]
    columns = [column.astype(dtype) for column, dtype in zip(table, COLUMN_DTYPES, strict=True)]
    return EventBatch.of(columns, [list(heads), list(names), list(arg_texts)])


def _check_depth(texts: Iterable[bytes]) -> None:
    for text in texts:
        if text.count(b"[") + text.count(b"{") >= limits.MAX_NESTING_DEPTH:
            syntax.skip_value(text, 0, 1)


def _parse_integer(text: bytes) -> int | None:
    if (match := _INTEGER.fullmatch(text)) and abs(value := int(match[1])) < 2**63:
        return value
    return None


def _parse_id(text: bytes) -> int:
    """An integer id stands for itself, and any other for the FNV-1a hash of its text."""
    if (number := _parse_integer(text)) is not None:
        return number
    state = 0xCBF29CE484222325
    for byte in text:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state >> 1


def _parse_time_ns(microseconds: bytes) -> int:
    whole, _, fraction = microseconds.partition(b".")
    digits = whole + fraction.ljust(3, b"0")
    if len(fraction) <= 3 and len(whole) <= 15 and digits.isdigit():
        return int(digits)
    if microseconds == b"null":
        return MISSING
    try:
        number = Decimal(microseconds.strip(b'"').decode("latin-1"))
        if abs(number) < _MAX_MICROSECONDS:
            return int(number.quantize(Decimal("0.001"), "ROUND_HALF_EVEN") * 1000)
    except DecimalException:
        pass
    return MISSING


def _salvage_events(data: bytes, is_last: bool, result: ChunkScan) -> Iterator[bytes]:
    """Yields the events of text that a JSON parser rejects, and records damage in `result`."""
    while (gap := _SEPARATORS.match(data, result.stop)) and (at := gap.end()) < len(data):
        result.stop = at
        if _ARRAY_END.match(data, at):
            result.stop = at + 1
            result.closed = True
            return
        try:
            result.stop = _object_end(data, at)
            yield data[at : result.stop]
            continue
        except IncompleteError:
            if not is_last:
                return
        except MalformedError:
            pass
        if (end := _end_of_damage(data, at, is_last)) is None:
            return
        result.stop = end
        if repaired_text := _escape_quotes(data[at:end].rstrip(b" \t\r\n,")):
            result.salvaged += 1
            yield repaired_text
        else:
            result.skipped_at.append(at)
    result.stop = len(data)


def _object_end(data: bytes, at: int) -> int:
    if not data.startswith(b"{", at):
        raise MalformedError
    return syntax.skip_value(data, at, 0)


def _end_of_damage(data: bytes, at: int, is_last: bool) -> int | None:
    restart = syntax.RESTART.search(data, at)
    array_end = _LAST_EVENT_END.search(data, at) if is_last and not restart else None
    found = restart or array_end
    return found.end() if found else None


def _escape_quotes(text: bytes) -> bytes | None:
    """Repairs an event whose only fault is unescaped quotes or backslashes in its strings."""
    pieces = []
    at = 0
    while opening := _STRING_OPENING.search(text, at):
        if not (closing := _STRING_CLOSING.search(text, opening.end())):
            return None
        content = text[opening.end() : closing.start()]
        if not re.fullmatch(syntax.STRING, b'"%s"' % content, re.DOTALL):
            content = _QUOTE_OR_BACKSLASH.sub(rb"\\\1", content)
        pieces += [text[at : opening.end()], content, b'"']
        at = closing.end()
    repaired_text = b"".join([*pieces, text[at:]])
    try:
        return repaired_text if _object_end(repaired_text, 0) == len(repaired_text) else None
    except (IncompleteError, MalformedError):
        return None
