"""Scans a whole trace-event file into columns, in bounded chunks and on all cores.

A chunk is cut where an event seems to start. That guess is confirmed if the scan of the previous
chunk ends exactly there. Otherwise the two are scanned again as one.
"""

import mmap
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from steplens.core import limits
from steplens.core.arrays import NONE, Ints
from steplens.core.lazy import use_native
from steplens.core.notes import Notes
from steplens.readers.rows import ColumnBuffers, EventRows
from steplens.readers.scan import document, syntax
from steplens.readers.scan.fields import TrackNames, track_name
from steplens.readers.scan.scanners import ChunkScan, EventBatch, scan_chunk
from steplens.readers.scan.syntax import Repair, plain_text, valid_json
from steplens.readers.streams import Stream
from steplens.store.columns import Text
from steplens.store.schema import decode_args

_INTEGRAL_FLOAT = re.compile(r"^(-?[0-9]+)\.0\Z")
_REPAIR_NOTES = {
    Repair.BACKSLASH: ("repaired_backslashes", "unescaped Windows paths; the backslashes are kept"),
    Repair.ENCODING: ("repaired_encoding", "bytes that are not UTF-8; each is shown as \ufffd"),
    Repair.SYNTAX: ("repaired_syntax", "line breaks or words that JSON forbids; kept as text"),
}
CHUNK_BYTES = 4 * limits.MB
_BOUNDARY_SEARCH_BYTES = 64 * 1024


class RecordHead(NamedTuple):
    """The fields that many events share, as text: 7, 7.0 and "7" are one thread."""

    phase: str
    category: str | None
    pid: str
    tid: str


@dataclass
class RawTrace(EventRows[RecordHead]):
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


@dataclass
class ArrayEnd:
    """How the array ended, and what was wrong on the way. Offsets count from its start."""

    closed: bool = False
    cut_inside_event: bool = False
    length: int = 0
    salvaged: int = 0
    skipped_at: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ScanOptions:
    """Which top-level keys, integer arguments and records a reader needs."""

    header_keys: Collection[str]
    lifted_keys: Sequence[str]
    is_needed: Callable[[RecordHead], bool]
    preprocess: Callable[[EventBatch], EventBatch] = lambda batch: batch


def scan_trace(stream: Stream, options: ScanOptions, threads: int, notes: Notes) -> RawTrace:
    """Reads one trace, and leaves the stream at its end."""
    opening = document.open_array(stream)
    collector = _BatchCollector(options.is_needed)
    end = scan_array(
        stream, options.lifted_keys, threads, lambda b: collector.add(options.preprocess(b))
    )
    truncated = not end.closed and (end.cut_inside_event or not opening.is_bare)
    _note_damage(end, truncated, stream.label, len(opening.before), notes)

    start, duration, head, name, args, value_row, value_key, value = collector.columns.finish()
    names = _decode_texts(name, collector.names, plain_text, notes)
    arg_texts = _decode_texts(args, collector.arg_texts, valid_json, notes)
    after = document.close_object(stream, opening) if end.closed else b""
    header = document.decode_members(opening.before, after, options.header_keys)
    return RawTrace(
        *(start, duration, head, names, arg_texts, value_row, value_key, value),
        heads=collector.heads,
        entries=collector.entries,
        header=header,
        truncated=truncated,
    )


class _BatchCollector:
    """Concatenates batches, giving their texts one common numbering."""

    def __init__(self, is_needed: Callable[[RecordHead], bool]) -> None:
        self.entries = 0
        self.heads: list[RecordHead] = []
        self.names: dict[bytes, int] = {}
        self.arg_texts: dict[bytes, int] = {}
        self._is_needed = is_needed
        self._head_codes: dict[bytes, int] = {}
        self.columns = ColumnBuffers()
        self._rows = 0

    def add(self, batch: EventBatch) -> None:
        head = np.array([self._head_code(text) for text in batch.heads], np.int32).take(batch.head)
        kept = head >= 0
        rows = np.flatnonzero(kept)
        values = np.flatnonzero(kept.take(batch.value_row))
        new_row = np.cumsum(kept, dtype=np.int32) + np.int32(self._rows - 1)
        self.columns.append(
            batch.start.take(rows),
            batch.duration.take(rows),
            head.take(rows),
            _intern_texts(batch.names, self.names).take(batch.name.take(rows)),
            _intern_texts(batch.arg_texts, self.arg_texts).take(batch.args.take(rows)),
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


def _intern_texts(texts: list[bytes], known: dict[bytes, int]) -> Ints:
    try:
        codes = list(map(known.__getitem__, texts))
    except KeyError:
        codes = [known.setdefault(text, len(known)) for text in texts]
    return np.array([*codes, NONE], np.int32)


def _read_head(text: bytes) -> RecordHead:
    fields = []
    at = 1
    for _ in RecordHead._fields:
        end = syntax.skip_value(text, at, 0)
        fields.append(plain_text(text[at:end])[0])
        at = end + 1
    phase, category, *ids = fields
    return RecordHead(phase, category or None, *(_INTEGRAL_FLOAT.sub(r"\1", each) for each in ids))


def _decode_texts(
    codes: Ints, raw: Iterable[bytes], clean: Callable[[bytes], tuple[str, Repair]], notes: Notes
) -> Text:
    results = [clean(text) for text in raw]
    if any(repairs for _, repairs in results):
        repaired = np.array([*(repairs for _, repairs in results), 0], np.uint8).take(codes)
        for repair, (kind, what) in _REPAIR_NOTES.items():
            count = np.count_nonzero(repaired & int(repair))
            notes.info(kind, f"{{n}} {{event has|events have}} {what}", int(count))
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
    notes.info(
        "repaired_quotes",
        "{n} {event has|events have} unescaped quotes in a name; kept as written",
        end.salvaged,
    )


def scan_array(
    stream: Stream, keys: Sequence[str], threads: int, take: Callable[[EventBatch], None]
) -> ArrayEnd:
    """Passes the events to `take` in order.

    `stream` must stand just past the opening bracket, and is left just past the closing one.
    """
    end = ArrayEnd()
    unread = b""
    for chunk, is_last, guess in _scan_ahead(stream, keys, threads if use_native() else 1, end):
        if end.closed:
            unread += chunk
            continue
        data = memoryview(unread + chunk) if unread else chunk
        result = scan_chunk(data, keys, is_last) if unread else guess.result()
        for batch in result.batches:
            take(batch)
        end.salvaged += result.salvaged
        end.skipped_at += [end.length + at for at in result.skipped_at]
        end.length += result.stop
        unread = bytes(data[result.stop :])
        if result.closed:
            end.closed = True
        elif len(unread) > limits.MAX_EVENT_BYTES:
            unread = _skip_zeros(unread, end)
    if end.closed:
        stream.unread(unread)
    else:
        end.cut_inside_event = bool(unread.strip(b"\0"))
    return end


def _skip_zeros(unread: bytes, end: ArrayEnd) -> bytes:
    """A crash can leave megabytes of zeros in a file. Anything else this long is refused."""
    if unread.count(0) < len(unread) // 2:
        raise syntax.too_long_error()
    restart = syntax.RESTART.search(unread, unread.rindex(0))
    skipped = restart.end() if restart else len(unread)
    end.skipped_at.append(end.length)
    end.length += skipped
    return unread[skipped:]


def _scan_ahead(
    stream: Stream, keys: Sequence[str], threads: int, end: ArrayEnd
) -> Iterator[tuple[memoryview, bool, Future[ChunkScan]]]:
    waiting: deque[tuple[memoryview, bool, Future[ChunkScan]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk, is_last in _read_chunks(stream, threads + 2, end):
            waiting.append((chunk, is_last, pool.submit(scan_chunk, chunk, keys, is_last)))
            if len(waiting) > threads + 1:
                yield waiting.popleft()
        yield from waiting


def _read_chunks(
    stream: Stream, buffer_count: int, end: ArrayEnd
) -> Iterator[tuple[memoryview, bool]]:
    """Reuses `buffer_count` buffers, because new pages cost as much as scanning them."""
    carried = b""
    for buffer in cycle(memoryview(mmap.mmap(-1, CHUNK_BYTES)) for _ in range(buffer_count)):
        buffer[: len(carried)] = carried
        size = len(carried) + stream.fill(buffer[len(carried) :])
        if size < len(buffer):
            yield buffer[:size], True
            return
        boundary = syntax.BOUNDARY.search(buffer, max(size // 2, size - _BOUNDARY_SEARCH_BYTES))
        cut = boundary.end() if boundary else size
        carried = bytes(buffer[cut:])
        yield buffer[:cut], False
        if end.closed:
            stream.unread(carried)
            return
