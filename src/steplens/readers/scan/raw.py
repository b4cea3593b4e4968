"""A whole trace-event file as columns, before any meaning is given to it."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steplens.core.arrays import NONE, Ints
from steplens.core.notes import Notes
from steplens.readers.rows import ColumnBuffers, EventRows
from steplens.readers.scan import document, syntax
from steplens.readers.scan.batch import Batch
from steplens.readers.scan.fields import TrackNames, track_name
from steplens.readers.scan.pipeline import ArrayEnd, scan_array
from steplens.readers.scan.texts import Repair, plain_text, valid_json
from steplens.readers.streams import Stream
from steplens.store.args import decode_args
from steplens.store.columns import Text

_WHOLE = re.compile(r"^(-?[0-9]+)\.0\Z")
_REPAIR_NOTES = {
    Repair.BACKSLASH: ("repaired_backslashes", "unescaped Windows paths; the backslashes are kept"),
    Repair.ENCODING: ("repaired_encoding", "bytes that are not UTF-8; each is shown as \ufffd"),
    Repair.SYNTAX: ("repaired_syntax", "line breaks or words that JSON forbids; kept as text"),
}


class Head(NamedTuple):
    """The fields that many events share, as text: 7, 7.0 and "7" are one thread."""

    phase: str
    category: str | None
    pid: str
    tid: str


@dataclass
class RawTrace(EventRows[Head]):
    """The entries of a trace-event file, and the top-level keys that its reader asked for."""

    entries: int
    header: dict[str, Any]
    truncated: bool

    def rows_with(self, *phases: str) -> Ints:
        return self.rows_where(lambda head: head.phase in phases)

    def track_names(self) -> TrackNames:
        """Reads the name records. Other metadata records may hold secrets, and are dropped."""
        names: TrackNames = {}
        for row in self.rows_with("M").tolist():
            if (record := self.name[row]) in ("process_name", "thread_name"):
                head = self.heads[self.head[row]]
                name = track_name(decode_args(self.args[row]).get("name"))
                names[head.pid, head.tid if record == "thread_name" else None] = name
        return names


@dataclass(frozen=True)
class Wanted:
    """What a reader asks of the scan."""

    header_keys: Collection[str]
    lifted_keys: Sequence[str]
    is_needed: Callable[[Head], bool]
    simplify: Callable[[Batch], Batch] = lambda batch: batch


def read_raw(stream: Stream, wanted: Wanted, threads: int, notes: Notes) -> RawTrace:
    """Reads one trace, and leaves the stream at its end."""
    opening = document.open_array(stream)
    collector = _Collector(wanted.is_needed)
    end = scan_array(
        stream, wanted.lifted_keys, threads, lambda b: collector.add(wanted.simplify(b))
    )
    truncated = not end.closed and (end.cut_inside_event or not opening.is_bare)
    _note_damage(end, truncated, stream.label, len(opening.before), notes)

    start, duration, head, name, args, value_row, value_key, value = collector.columns.finish()
    names = _cleaned(name, collector.names, plain_text, notes)
    arg_texts = _cleaned(args, collector.arg_texts, valid_json, notes)
    after = document.close_object(stream, opening) if end.closed else b""
    header = document.known_members(opening.before, after, wanted.header_keys)
    return RawTrace(
        *(start, duration, head, names, arg_texts, value_row, value_key, value),
        heads=collector.heads,
        entries=collector.entries,
        header=header,
        truncated=truncated,
    )


class _Collector:
    """Joins batches: one numbering of texts, and columns that grow in place."""

    def __init__(self, is_needed: Callable[[Head], bool]) -> None:
        self.entries = 0
        self.heads: list[Head] = []
        self.names: dict[bytes, int] = {}
        self.arg_texts: dict[bytes, int] = {}
        self._is_needed = is_needed
        self._head_codes: dict[bytes, int] = {}
        self.columns = ColumnBuffers()
        self._rows = 0

    def add(self, batch: Batch) -> None:
        head = np.array([self._head_code(text) for text in batch.heads], np.int32).take(batch.head)
        kept = head >= 0
        rows, values = np.flatnonzero(kept), np.flatnonzero(kept.take(batch.value_row))
        new_row = np.cumsum(kept, dtype=np.int32) + np.int32(self._rows - 1)
        self.columns.append(
            batch.start.take(rows),
            batch.duration.take(rows),
            head.take(rows),
            _recoded(batch.names, self.names).take(batch.name.take(rows)),
            _recoded(batch.arg_texts, self.arg_texts).take(batch.args.take(rows)),
            new_row.take(batch.value_row.take(values)),
            batch.value_key.take(values),
            batch.value.take(values),
        )
        self._rows += len(rows)
        self.entries += len(head)

    def _head_code(self, text: bytes) -> int:
        if text not in self._head_codes:
            head = _read_head(text)
            self._head_codes[text] = len(self.heads) if self._is_needed(head) else NONE
            if self._head_codes[text] != NONE:
                self.heads.append(head)
        return self._head_codes[text]


def _recoded(texts: list[bytes], known: dict[bytes, int]) -> Ints:
    try:
        codes = list(map(known.__getitem__, texts))
    except KeyError:
        codes = [known.setdefault(text, len(known)) for text in texts]
    return np.array([*codes, NONE], np.int32)


def _read_head(text: bytes) -> Head:
    fields, at = [], 1
    for _ in Head._fields:
        end = syntax.skip_value(text, at, 0)
        fields.append(plain_text(text[at:end])[0])
        at = end + 1
    phase, category, pid, tid = fields
    return Head(phase, category or None, *(_WHOLE.sub(r"\1", each) for each in (pid, tid)))


def _cleaned(
    codes: Ints, raw: Iterable[bytes], clean: Callable[[bytes], tuple[str, Repair]], notes: Notes
) -> Text:
    results = [clean(text) for text in raw]
    if any(repairs for _, repairs in results):
        repaired = np.array([*(repairs for _, repairs in results), 0], np.uint8).take(codes)
        for repair, (kind, what) in _REPAIR_NOTES.items():
            count = np.count_nonzero(repaired & int(repair))
            notes.inform(kind, f"{{n}} {{event has|events have}} {what}", int(count))
    return Text(codes, [text for text, _ in results])


def _note_damage(end: ArrayEnd, truncated: bool, label: str, offset: int, notes: Notes) -> None:
    if truncated:
        notes.warn(
            "truncated",
            f"{label} is truncated at byte {offset + end.length:,}; the events before that were "
            "read. Copy or record it again for the rest",
        )
    if end.skipped_at:
        notes.warn(
            "damaged",
            f"{label} has {{n}} damaged {{stretch|stretches}}, skipped, the first at byte "
            f"{offset + end.skipped_at[0]:,}",
            len(end.skipped_at),
        )
    notes.inform(
        "repaired_quotes",
        "{n} {event has|events have} unescaped quotes in a name; kept as written",
        end.salvaged,
    )
