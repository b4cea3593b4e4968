"""The events of one line as columns. There is a native scanner, and this one as its oracle."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steplens.core.arrays import Ints
from steplens.core.extension import use_native
from steplens.core.wire import BYTES, Data, WireError, field_at

_DTYPES = ("i8", "i8", "i4", "i4", "u1", "i8")
_EVENT = _STAT = 4 << 3 | BYTES
_STAT_ID, _OFFSET, _DURATION = (number << 3 for number in (1, 2, 3))
_INTEGERS = (3 << 3, 4 << 3)


@dataclass(frozen=True)
class Scanned:
    offset_ps: Ints
    duration_ps: Ints
    case: Ints
    """Into `cases`."""
    value_row: Ints
    """Lifted statistics, as row, position in the list of ids, and value."""
    value_key: Ints
    value: Ints
    cases: list[bytes]
    """Each an XEvent with no times, and with no value in the statistics that were lifted."""
    header: bytes
    """The XLine without its events."""
    is_whole: bool


def scan_line(data: Data, lifted: Sequence[int]) -> Scanned:
    if not use_native():
        return scan_portably(data, lifted)
    from steplens.core import _native

    columns, cases, header, is_whole = _native.xline(data, np.array(lifted, np.int64))
    offset, duration, case, row, key, value = map(np.frombuffer, columns, _DTYPES)
    return Scanned(offset, duration, case, row, key, value, cases, header, is_whole)


def scan_portably(data: Data, lifted: Sequence[int]) -> Scanned:
    data, keys = bytes(data), {id_: key for key, id_ in reversed(list(enumerate(lifted)))}
    events: list[tuple[int, int, int]] = []
    values: list[tuple[int, int, int]] = []
    cases: dict[bytes, int] = {}
    header, at = [], 0
    try:
        while at < len(data):
            tag, _, payload, end = field_at(data, at)
            if tag == _EVENT:
                offset, duration, case, own = _event(data[payload:end], keys)
                values += [(len(events), key, value) for key, value in own]
                events.append((offset, duration, cases.setdefault(case, len(cases))))
            else:
                header.append(data[at:end])
            at = end
    except WireError:
        pass
    columns = [c for rows in (events, values) for c in np.array(rows, np.int64).reshape(-1, 3).T]
    offset_ps, duration_ps, codes, row, key, value = map(np.asarray, columns, _DTYPES)
    rest = (list(cases), b"".join(header), at == len(data))
    return Scanned(offset_ps, duration_ps, codes, row, key, value, *rest)


def _event(data: bytes, keys: dict[int, int]) -> tuple[int, int, bytes, list[tuple[int, int]]]:
    offset = duration = at = 0
    case, values = [], []
    while at < len(data):
        tag, value, payload, end = field_at(data, at)
        if tag == _OFFSET:
            offset = value
        elif tag == _DURATION:
            duration = value
        elif tag == _STAT and (found := _lifted(data[payload:end], keys)):
            values.append(found[:2])
            case.append(bytes([_STAT, len(found[2])]) + found[2])
        else:
            case.append(data[at:end])
        at = end
    return offset, duration, b"".join(case), values


def _lifted(stat: bytes, keys: dict[int, int]) -> tuple[int, int, bytes] | None:
    try:
        tag, id_, _, middle = field_at(stat, 0)
        kind, value, _, end = field_at(stat, middle)
    except WireError:
        return None
    is_plain = tag == _STAT_ID and kind in _INTEGERS and end == len(stat)
    return (keys[id_], value, stat[:middle]) if is_plain and id_ in keys else None
