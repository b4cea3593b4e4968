"""The Python scanner: the native one's oracle, its repair crew, and its stand-in."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal, DecimalException

import msgspec
import numpy as np
from msgspec import Raw

from steplens.core import limits
from steplens.core.arrays import MISSING, NONE
from steplens.readers.rows import COLUMN_DTYPES, ID_KEY
from steplens.readers.scan import syntax
from steplens.readers.scan.batch import Batch, Scanned
from steplens.readers.scan.salvage import whole_events
from steplens.readers.scan.texts import plain_text

_NULL = Raw(b"null")
_ABSENT = Raw(b"")
_INTEGER = re.compile(rb'"?(-?\d{1,19})(?:\.0)?"?')
_MAX_MICROSECONDS = 4 * 10**15


class _Event(msgspec.Struct, gc=False):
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


_decode_all = msgspec.json.Decoder(list[_Event]).decode
_decode_one = msgspec.json.Decoder(_Event).decode
_REJECTED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def scan_portably(data: bytes, keys: Sequence[str], is_last: bool) -> Scanned:
    """Scans a chunk that starts between two events."""
    outcome = Scanned()
    events: Iterable[_Event]
    try:
        events = _decode_all(b"[%s]" % data.strip(b" \t\r\n,"))
        outcome.stop = len(data)
    except _REJECTED:
        events = map(_decode_leniently, whole_events(data, is_last, outcome))
    outcome.batches.append(_to_batch(events, {key: slot for slot, key in enumerate(keys)}))
    return outcome


def _decode_leniently(text: bytes) -> _Event:
    try:
        return _decode_one(text)
    except _REJECTED:
        fields = _members(text)
    args = bytes(fields.pop("args", _NULL))
    event = _Event(**{key: fields[key] for key in _Event.__struct_fields__ if key in fields})  # type: ignore[arg-type]
    if args != b"null":
        event.args = _members(args) if args.startswith(b"{") else {"args": Raw(args)}
    return event


def _members(text: bytes) -> dict[str, Raw]:
    return {plain_text(key)[0]: Raw(value) for key, value in syntax.members(text, 1, 0)}


def _to_batch(events: Iterable[_Event], slots: dict[str, int]) -> Batch:
    heads: dict[bytes, int] = {}
    names: dict[bytes, int] = {}
    arg_texts: dict[bytes, int] = {}
    rows: list[int] = []
    values: list[int] = []
    for row, event in enumerate(events):
        args = NONE
        if members := event.args:
            for key in [key for key in members if key in slots]:
                if (value := _integer(bytes(members[key]))) is not None:
                    values += (row, slots[key], value)
                    del members[key]
            if members:
                args = arg_texts.setdefault(msgspec.json.encode(members), len(arg_texts))
        if identity := event.id or event.id2:
            values += (row, ID_KEY, _id_of(bytes(identity)))
        head = b"[%b,%b,%b,%b]" % (event.ph, event.cat, event.pid, event.tid)
        rows += (
            _nanoseconds(bytes(event.ts)),
            _nanoseconds(bytes(event.dur)),
            heads.setdefault(head, len(heads)),
            names.setdefault(bytes(event.name), len(names)),
            args,
        )
    _check_depth([*arg_texts, *(name for name in names if not name.startswith(b'"'))])
    table = [*np.array(rows, "i8").reshape(-1, 5).T, *np.array(values, "i8").reshape(-1, 3).T]
    columns = [column.astype(dtype) for column, dtype in zip(table, COLUMN_DTYPES, strict=True)]
    return Batch.of(columns, [list(heads), list(names), list(arg_texts)])


def _check_depth(texts: Iterable[bytes]) -> None:
    for text in texts:
        if text.count(b"[") + text.count(b"{") >= limits.NESTING_DEPTH:
            syntax.skip_value(text, 0, 1)


def _integer(text: bytes) -> int | None:
    if (match := _INTEGER.fullmatch(text)) and abs(value := int(match[1])) < 2**63:
        return value
    return None


def _id_of(text: bytes) -> int:
    """An integer id stands for itself, and any other for the FNV-1a hash of its text."""
    if (number := _integer(text)) is not None:
        return number
    state = 0xCBF29CE484222325
    for byte in text:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state >> 1


def _nanoseconds(microseconds: bytes) -> int:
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
