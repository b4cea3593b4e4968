"""Converts the records of a Chrome trace into a `RawCapture`, without copying its columns."""

from functools import lru_cache

import msgspec
import numpy as np

from steplens.core.arrays import MISSING, NONE, Flags, Ints, group_ids
from steplens.core.notes import Notes, format_list
from steplens.readers.builder.arguments import KEY_CODES, Arg
from steplens.readers.builder.capture import (
    CATEGORIES,
    RawCapture,
    RowHead,
    RowType,
    kind_of_category,
)
from steplens.readers.builder.metadata import CaptureMetadata
from steplens.readers.chrome.editing import change_heads
from steplens.readers.rows import ID_KEY
from steplens.readers.scan.trace import RawTrace, RecordHead
from steplens.store.columns import Text
from steplens.store.schema import BACKWARD_LINK, Kind, decode_args
from steplens.taxonomy.events import OP_NAME

SPAN_PHASES = ("X", "B", "b")
_END_PHASES = ("E", "e")
_FLOW_TYPES = {"s": RowType.FLOW_START, "t": RowType.FLOW_STEP, "f": RowType.FLOW_END}
_ROW_TYPES = {
    **dict.fromkeys((*SPAN_PHASES, "i", "I", "n", "R"), RowType.EVENT),
    **dict.fromkeys((*_END_PHASES, "M"), RowType.UNUSED),
    **_FLOW_TYPES,
    "C": RowType.COUNTER,
}
# Flows from a launch to its kernel are skipped: correlation ids say the same, and are always there.
LAUNCH_FLOWS = ("ac2g", "async_cpu_to_gpu", "async_gpu", "async")
BACKWARD_FLOWS = ("fwdbwd", "forward_backward")
# Before Kineto, `torch.autograd.profiler` wrote its ops under this pid, with no category.
_LEGACY_PID = "CPU functions"
_MAX_SAMPLED_ARGS = 100
# PyTorch 2.13's Python exporter writes these as spans, which last until their parent ends.
_INSTANT_CATEGORY = CATEGORIES[Kind.ALLOCATION]


def is_needed(head: RecordHead) -> bool:
    """Whether the scanner should keep records with this head."""
    if head.phase in _FLOW_TYPES:
        return head.category not in LAUNCH_FLOWS
    return bool(head.phase)


def kind_of(head: RecordHead) -> Kind:
    """The kind of a record, as far as that does not depend on its name."""
    return _kind_of(head.phase, head.category, head.pid == _LEGACY_PID)


@lru_cache(maxsize=256)
def _kind_of(phase: str, category: str | None, is_legacy: bool) -> Kind:
    if phase not in (*SPAN_PHASES, *_END_PHASES) or category == _INSTANT_CATEGORY:
        return Kind.INSTANT
    kind = kind_of_category(category)
    return Kind.OP if kind == Kind.SPAN and is_legacy else kind


def to_capture(raw: RawTrace, metadata: CaptureMetadata, format_: str | None = None) -> RawCapture:
    """Moves the columns of `raw` into a capture. `raw` cannot be used afterwards."""
    notes = Notes()
    if unread := sorted({head.phase for head in raw.heads} - _ROW_TYPES.keys()):
        notes.info(
            "unread_records",
            f"skipped {{n}} {{record|records}} of a type that has no table (ph "
            f"{format_list(unread)})",
            len(raw.rows_with(*unread)),
        )
    _join_pairs(raw, notes)
    track_names = raw.track_names()
    capture = RawCapture(  # type: ignore[misc]
        *raw.release_columns(),
        heads=list(map(_typed_head, raw.heads)),
        format=format_,
        metadata=metadata,
        track_names=track_names,
        entries=raw.entries,
        is_truncated=raw.truncated,
        notes=notes,
    )
    if any(head.phase == "X" and head.category == _INSTANT_CATEGORY for head in raw.heads):
        capture.duration[capture.rows_where(lambda head: head.category == _INSTANT_CATEGORY)] = 0
    # The versions of Kineto that wrote this argument had no category for a user's ranges.
    if any('"Trace iteration"' in text for text in capture.args.values[:_MAX_SAMPLED_ARGS]):
        rows = user_ranges(capture, capture.rows_where(lambda head: head.kind == Kind.OP))
        change_heads(capture, rows, lambda head: head._replace(kind=Kind.ANNOTATION))
    return capture


def _typed_head(head: RecordHead) -> RowHead:
    category = head.category
    if head.phase in _FLOW_TYPES:
        category = BACKWARD_LINK if category in BACKWARD_FLOWS else category or "flow"
    row_type = _ROW_TYPES.get(head.phase, RowType.UNUSED)
    return RowHead(row_type, kind_of(head), category, head.pid, head.tid)


def user_ranges(capture: RawCapture, ops: Ints) -> Ints:
    """Those of these rows that a profiler calls ops, but that are not named like ops."""
    ops = ops[~capture.name.take(ops).where(OP_NAME.search)]
    # An autograd function has a plain name too, but it also has a sequence number.
    return ops.compress(capture.values_of(KEY_CODES[Arg.SEQUENCE], ops, NONE) < 0)


def _join_pairs(raw: RawTrace, notes: Notes) -> None:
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
            opened, closed = _match_brackets(scope if group is None else group, begins)
            _close_spans(raw, rows[opened], rows[closed])
            unmatched = np.ones(len(rows), bool)
            unmatched[opened] = unmatched[closed] = False
            rows = rows[unmatched]
            begins = begins[unmatched]
            scope = scope[unmatched]
        raw.duration[rows[begins]] = raw.start.max() - raw.start[rows[begins]]
        notes.warn(
            "unclosed_span",
            "{n} {span begins|spans begin} but never {ends|end}; ended with the trace",
            int(begins.sum()),
        )
        unopened = int((~begins).sum())
        notes.info("unopened_span", "skipped {n} span {end|ends} with no begin", unopened)


def _scopes(raw: RawTrace, rows: Ints, by_thread: bool) -> Ints:
    scope_names = Text.of(repr((h.pid, h.tid if by_thread else h.category)) for h in raw.heads)
    scope = scope_names.codes[raw.head[rows]]
    return scope if by_thread else group_ids(scope, raw.values_of(ID_KEY, rows, NONE))[0]


def _match_brackets(group: Ints, begins: Flags) -> tuple[Ints, Ints]:
    """Matches brackets within each group: a begin pairs with the next end at its own depth."""
    order = np.argsort(group, kind="stable")
    group = group[order]
    begins = begins[order]
    level = np.cumsum(np.where(begins, 1, -1)) + ~begins
    by_level = np.lexsort((level, group))
    first = by_level[:-1]
    second = by_level[1:]
    paired = (group[first] == group[second]) & (level[first] == level[second])
    paired &= begins[first] & ~begins[second]
    return order[first[paired]], order[second[paired]]


def _close_spans(raw: RawTrace, begins: Ints, ends: Ints) -> None:
    raw.duration[begins] = raw.start[ends] - raw.start[begins]
    if not len(ends):
        return
    owner = np.arange(len(raw.start), dtype=np.int32)
    owner[ends] = begins
    raw.value_row = owner[raw.value_row]
    raw.keep_values(np.argsort(raw.value_row, kind="stable"))

    has_args = raw.args.codes[ends] >= 0
    begins = begins[has_args]
    ends = ends[has_args]
    pair, examples = group_ids(raw.args.codes[begins], raw.args.codes[ends])
    both = (decode_args(raw.args[begins[i]]) | decode_args(raw.args[ends[i]]) for i in examples)
    merged = [msgspec.json.encode(args).decode() for args in both]
    raw.args.codes[begins] = len(raw.args.values) + pair
    raw.args = Text(raw.args.codes, [*raw.args.values, *merged])
