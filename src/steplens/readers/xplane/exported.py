"""The `.trace.json.gz` that JAX and TensorFlow write beside an XPlane."""

import re
from typing import Any

import numpy as np

from steplens.core.arrays import MISSING, follow, group_ids, split_by
from steplens.core.notes import Notes
from steplens.readers.builder.arguments import KEY_CODES, XPLANE_KEYS
from steplens.readers.builder.capture import (
    RawCapture,
    sparse_values,
)
from steplens.readers.scan.raw import RawTrace
from steplens.readers.xplane.meaning import LIFTED
from steplens.readers.xplane.space import Events, Space
from steplens.store.args import decode_args

FORMAT = "xplane-json"
_PLANE = re.compile(r"/(host:CPU|device:[GT]PU:\d)")
_INTEGER = re.compile(r"-?[0-9]{1,20}")
_CAP = 1_000_000


def is_exported_xplane(raw: RawTrace) -> bool:
    if any(head.category for head in raw.heads):
        return False
    return any(tid is None and _PLANE.search(n or "") for (_, tid), n in raw.track_names().items())


def from_json(raw: RawTrace, notes: Notes) -> RawCapture:
    space, names = Space(FORMAT), raw.track_names()
    rows = raw.rows_with("X")
    rows = rows[raw.start[rows] != MISSING]
    if _CAP in (len(rows), raw.entries):
        notes.warn(
            "event_cap",
            "the JSON is truncated: it stops at the exporter's cap of a million events, so part "
            "of the run is missing; pass the .xplane.pb instead",
        )
    stats = [_stats(text) for text in raw.args.values]
    columns = {
        key: np.array([own.get(name, MISSING) for _, own in stats], np.int64)
        for name, key in LIFTED.items()
        if any(name in own for _, own in stats)
    }
    shared = np.array([*_numbered([rest for rest, _ in stats]), -1])
    # The scanner has taken these out of the arguments already.
    scanned = {
        key: raw.values_of(KEY_CODES[key], np.arange(len(raw.head)), MISSING)
        for key in XPLANE_KEYS
        if (raw.value_key == KEY_CODES[key]).any()
    }
    is_step = scanned.get("step_num", np.full(len(raw.head), MISSING)) != MISSING
    for own in split_by(rows, raw.head[rows]):
        head, args = raw.heads[raw.head[own[0]]], raw.args.codes[own]
        case, firsts = group_ids(raw.name.codes[own], 2 * shared[args] + is_step[own])

        def spell(code: int, firsts: Any = own[firsts]) -> tuple[str, dict[str, Any]]:
            row, at = firsts[code], raw.args.codes[firsts[code]]
            marker = {"step_num": None} if is_step[row] else {}
            return raw.name[row] or "", (stats[at][0] if at >= 0 else {}) | marker

        lifted = {key: follow(column, args, MISSING) for key, column in columns.items()}
        for key, column in scanned.items():
            lifted[key] = np.where(column[own] != MISSING, column[own], lifted.get(key, MISSING))
        events = Events(raw.start[own], raw.duration[own], case, spell, sparse_values(lifted))
        plane, line = (names.get((head.pid, tid)) or "" for tid in (None, head.tid))
        space.add_line(plane, head.tid, line, events)
    return space.finish(raw.truncated)


def _numbered(dictionaries: list[dict[str, Any]]) -> list[int]:
    known: dict[str, int] = {}
    return [known.setdefault(repr(each), len(known)) for each in dictionaries]


def _stats(text: str) -> tuple[dict[str, Any], dict[str, int]]:
    """The exporter writes every number as text. Gives the statistics, and the lifted ones."""
    stats, lifted = decode_args(text), {}
    for name, value in stats.items():
        if isinstance(value, str | int) and _INTEGER.fullmatch(str(value)):
            stats[name] = None if name in LIFTED else int(value) if int(value) < 2**63 else value
            if name in LIFTED:
                lifted[name] = (int(value) + 2**63) % 2**64 - 2**63
    return stats, lifted
