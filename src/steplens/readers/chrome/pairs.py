"""Joins begin and end records into spans."""

import msgspec
import numpy as np

from steplens.core.arrays import MISSING, NONE, Flags, Ints, group_ids
from steplens.core.notes import Notes
from steplens.readers.scan.batch import ID_KEY
from steplens.readers.scan.raw import RawTrace
from steplens.store.args import decode_args
from steplens.store.columns import Text


def join_pairs(raw: RawTrace, notes: Notes) -> None:
    """Gives each begin record its duration, and the arguments of its end."""
    for begin, end in ("BE", "be"):
        rows = raw.rows_with(begin, end)
        rows = rows[raw.start[rows] != MISSING]
        if not len(rows):
            continue
        rows = rows[np.argsort(raw.start[rows], kind="stable")]
        begins = np.array([head.phase == begin for head in raw.heads])[raw.head[rows]]
        scope = _scopes(raw, rows, by_thread=begin == "B")
        # An end that names its begin may cross other spans; the rest close in stack order.
        for group in (group_ids(scope, raw.name.codes[rows])[0], None):
            opened, closed = _match(scope if group is None else group, begins)
            _close(raw, rows[opened], rows[closed])
            left = np.ones(len(rows), bool)
            left[opened] = left[closed] = False
            rows, begins, scope = rows[left], begins[left], scope[left]
        raw.duration[rows[begins]] = raw.start.max() - raw.start[rows[begins]]
        notes.warn(
            "unclosed_span",
            "{n} {span begins|spans begin} but never {ends|end}; ended with the trace",
            int(begins.sum()),
        )
        notes.inform(
            "unopened_span", "skipped {n} span {end|ends} with no begin", int((~begins).sum())
        )


def _scopes(raw: RawTrace, rows: Ints, by_thread: bool) -> Ints:
    places = Text.of(repr((h.pid, h.tid if by_thread else h.category)) for h in raw.heads)
    place = places.codes[raw.head[rows]]
    return place if by_thread else group_ids(place, raw.values_of(ID_KEY, rows, NONE))[0]


def _match(group: Ints, begins: Flags) -> tuple[Ints, Ints]:
    """Matches brackets within each group: a begin pairs with the next end at its own depth."""
    order = np.argsort(group, kind="stable")
    group, begins = group[order], begins[order]
    level = np.cumsum(np.where(begins, 1, -1)) + ~begins
    by_level = np.lexsort((level, group))
    first, second = by_level[:-1], by_level[1:]
    paired = (group[first] == group[second]) & (level[first] == level[second])
    paired &= begins[first] & ~begins[second]
    return order[first[paired]], order[second[paired]]


def _close(raw: RawTrace, begins: Ints, ends: Ints) -> None:
    raw.duration[begins] = raw.start[ends] - raw.start[begins]
    if not len(ends):
        return
    owner = np.arange(len(raw.start), dtype=np.int32)
    owner[ends] = begins
    raw.value_row = owner[raw.value_row]
    order = np.argsort(raw.value_row, kind="stable")
    raw.value_row, raw.value_key, raw.value = (
        c[order] for c in (raw.value_row, raw.value_key, raw.value)
    )

    has_args = raw.args.codes[ends] >= 0
    begins, ends = begins[has_args], ends[has_args]
    pair, examples = group_ids(raw.args.codes[begins], raw.args.codes[ends])
    merged = [
        msgspec.json.encode(
            decode_args(raw.args[begins[i]]) | decode_args(raw.args[ends[i]])
        ).decode()
        for i in examples.tolist()
    ]
    raw.args.codes[begins] = len(raw.args.values) + pair
    raw.args = Text(raw.args.codes, [*raw.args.values, *merged])
