"""Recognises a document by its content, and reads it into captures."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath

import msgspec

from steplens.core import limits
from steplens.core.errors import LimitError, NotATraceError, SteplensError, os_reason
from steplens.core.notes import Note, Notes
from steplens.core.unpickling import load_data
from steplens.readers.chrome.exported import ExportedCapture, split_export
from steplens.readers.chrome.merged import split_merged
from steplens.readers.chrome.reader import WANTED, capture_of
from steplens.readers.dumps import flight, snapshot
from steplens.readers.dumps.sharing import require_unshared
from steplens.readers.monitor_log import is_monitor_log, read_monitor_log
from steplens.readers.nsight.export import SQLITE_MAGIC, read_export
from steplens.readers.nsight.report import export_report, is_report
from steplens.readers.paddle.proto import is_paddle_proto, read_paddle_proto
from steplens.readers.paddle.text import is_paddle_json, read_paddle_json
from steplens.readers.rules import Rules
from steplens.readers.scan.document import find_next_trace
from steplens.readers.scan.raw import RawTrace, read_raw
from steplens.readers.streams import Stream, as_utf8
from steplens.readers.unsupported import refuse_unsupported
from steplens.readers.unwrap import Document
from steplens.readers.xplane.exported import from_json, is_exported_xplane
from steplens.readers.xplane.proto import is_xplane, read_xplane
from steplens.store.capture import Capture

_PEEK_BYTES = 64 * 1024
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
# Only a pickle that starts like one of PyTorch's dumps is worth loading.
_DUMP_WORDS = re.compile(rb"segments|device_traces|total_size|pg_config|profiling_name")
_FLIGHT_JSON = re.compile(rb'"(pg_config"\s*:\s*\{|profiling_name"\s*:)')


def read_document(document: Document, rules: Rules, threads: int) -> Iterator[Capture | Note]:
    """A note that comes alone is about a later trace in the document that cannot be read."""
    reported = Notes()
    captures = 0
    try:
        for name, whole in _records(document, threads):
            for section, raw, exported in _sections(whole):
                capture = capture_of(raw, exported, rules, _unreported(document.notes, reported))
                process = replace(capture.info.process, is_merged=bool(section))
                if exported:
                    process = replace(process, job=exported.job, is_host_only=exported.is_helper)
                section = "/".join(filter(None, (name, section)))
                info = replace(
                    capture.info, member=document.member, section=section, process=process
                )
                captures += 1
                if captures > limits.TRACES_IN_A_FILE:
                    raise LimitError(f"it holds more than {limits.TRACES_IN_A_FILE:,} traces")
                yield replace(capture, info=info)
    except SteplensError as error:
        if not captures or isinstance(error, LimitError):
            raise
        yield Note("bad_file", f"left out the end of {document.stream.label}: {error}")


def _sections(whole: RawTrace) -> Iterator[tuple[str, RawTrace, ExportedCapture | None]]:
    """The captures of one trace. Only the ranks of a merged trace have names."""
    for raw, exported in split_export(whole):
        if exported:
            yield "", raw, exported
        else:
            yield from ((name, section, None) for name, section in split_merged(raw))


def _unreported(notes: Notes, reported: Notes) -> Notes:
    """What has gone wrong since the capture before, which it adds to `reported`."""
    counts = {(note.kind, note.message): note.count for note in reported.templates()}
    new = Notes(
        replace(note, count=note.count - counts.get((note.kind, note.message), 0))
        for note in notes.templates()
    )
    reported.extend(new.templates())
    return new


def is_other_format(stream: Stream) -> bool:
    """Whether it is something that can be read, but not as Kineto's JSON."""
    start = stream.peek(_PEEK_BYTES)
    tests = (is_xplane, is_paddle_proto, is_paddle_json, is_monitor_log, _FLIGHT_JSON.search)
    is_dump = _PICKLE.match(start) and _DUMP_WORDS.search(start)
    is_nsight = start.startswith(SQLITE_MAGIC) or is_report(start, stream.label)
    return bool(is_dump or is_nsight or any(test(start) for test in tests))


def _records(document: Document, threads: int) -> Iterator[tuple[str, RawTrace]]:
    stream, notes = document.stream, document.notes
    start = stream.peek(_PEEK_BYTES)
    if start.startswith(SQLITE_MAGIC) or is_report(start, stream.label):
        with _as_database(document, is_database=start.startswith(SQLITE_MAGIC)) as path:
            yield from read_export(path, notes)
    elif is_xplane(start):
        yield "", read_xplane(stream, notes)
    elif is_paddle_proto(start):
        yield "", read_paddle_proto(stream, notes)
    elif _PICKLE.match(start):
        yield "", _from_pickle(stream, start, notes)
    elif not start and ".xplane.pb" in stream.label:
        raise SteplensError(
            "it is an empty XPlane, as the profiler leaves when the data passes protobuf's limit "
            "of 2 GB; record fewer steps"
        )
    elif is_monitor_log((stream := as_utf8(stream)).peek(_PEEK_BYTES)):
        yield from read_monitor_log(stream.read_rest(), notes)
    else:
        refuse_unsupported(stream.peek(_PEEK_BYTES), stream.label)
        yield from _joined(stream, threads, notes)


def _joined(stream: Stream, threads: int, notes: Notes) -> Iterator[tuple[str, RawTrace]]:
    """Each trace of a JSON document. Those after the first have a name."""
    for number in count(1):
        raw = _from_json(stream, threads, notes)
        has_more = find_next_trace(stream, notes)
        yield f"trace{number}" if number > 1 else "", raw
        if not has_more:
            return


def _from_json(stream: Stream, threads: int, notes: Notes) -> RawTrace:
    start = stream.peek(_PEEK_BYTES)
    if is_paddle_json(start):
        return read_paddle_json(stream, threads, notes)
    if b'"traceEvents"' not in start and _FLIGHT_JSON.search(start):
        try:
            data = msgspec.json.decode(stream.read_rest())
        except (ValueError, RecursionError):
            raise SteplensError("it is a flight record that is cut short; copy it again") from None
        return _from_dump(data, stream, notes)
    raw = read_raw(stream, WANTED, threads, notes)
    return from_json(raw, notes) if is_exported_xplane(raw) else raw


def _from_pickle(stream: Stream, start: bytes, notes: Notes) -> RawTrace:
    # A small pickle is loaded in any case, to say plainly if it is one that would run code.
    if not _DUMP_WORDS.search(start) and len(start) == _PEEK_BYTES:
        raise NotATraceError("it is a pickle, but no memory snapshot or flight record")
    size = len(pickled := stream.read_rest())
    try:
        data = load_data(pickled)
    except SteplensError as error:
        raise error if _DUMP_WORDS.search(start) else NotATraceError(str(error)) from None
    del pickled
    require_unshared(data, size, snapshot.DEPTH if snapshot.is_snapshot(data) else flight.DEPTH)
    return _from_dump(data, stream, notes)


def _from_dump(data: object, stream: Stream, notes: Notes) -> RawTrace:
    if snapshot.is_snapshot(data):
        return snapshot.read_snapshot(data, notes)
    if flight.is_flight_record(data):
        return flight.read_flight_record(data, stream.label)
    raise NotATraceError("it holds data, but no memory snapshot or flight record")


@contextmanager
def _as_database(document: Document, is_database: bool) -> Iterator[Path]:
    """SQLite and nsys need a real file."""
    if document.path and is_database:
        yield document.path
        return
    with tempfile.TemporaryDirectory(prefix="steplens-") as scratch:
        source = document.path or Path(scratch, "unpacked" + ".nsys-rep" * (not is_database))
        try:
            if not document.path:
                with source.open("wb") as file:
                    file.writelines(document.stream.pieces())
        except OSError as error:
            raise SteplensError(f"it cannot be unpacked ({os_reason(error)}); set TMPDIR") from None
        if not is_database:
            shown = document.path or Path(PurePosixPath(document.stream.label).name)
            export_report(source, shown, exported := Path(scratch, "export.sqlite"))
            source = exported
        yield source
