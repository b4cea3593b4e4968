"""Reads the text around the event array: finds where the array starts, and decodes known keys."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from steplens.core import limits
from steplens.core.errors import NotATraceError
from steplens.core.notes import Notes
from steplens.readers.scan import syntax
from steplens.readers.scan.syntax import IncompleteError, MalformedError, plain_text, valid_json
from steplens.readers.streams import Stream

EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_PHASE_KEY = re.compile(rb'"ph"\s*:\s*"[^"]"')
_BARE_ARRAY = re.compile(rb"\s*\[(?=\s*\{)")
_OBJECT_START = re.compile(rb'\{\s*"')
# White space, a crash's zeros, a byte order mark, and the punctuation of a list of traces.
_SEPARATOR_BYTES = b" \t\r\n\0\xef\xbb\xbf,]"
_SEPARATOR = re.compile(b"[%s]*" % re.escape(_SEPARATOR_BYTES))
# Makes a whole object of the text that follows the event array.
_REOPENED = b'{"":0 '
_FIRST_READ_BYTES = 64 * 1024
_MAX_STARTS_TRIED = 64


@dataclass(frozen=True)
class ArrayOpening:
    before: bytes
    """The text up to the first event."""
    is_bare: bool
    """Whether no object encloses the array. The format then allows it to be left unclosed."""


def open_array(stream: Stream) -> ArrayOpening:
    """Moves the stream to just past the opening bracket of the event array."""
    start = stream.peek(_FIRST_READ_BYTES)
    bare = _BARE_ARRAY.match(start)
    if bare and _is_list_of_traces(start):
        stream.read(bare.end())
        return open_array(stream)
    if bare and _PHASE_KEY.search(start):
        return ArrayOpening(stream.read(bare.end()), is_bare=True)
    if not start.lstrip().startswith(b"{"):
        raise NotATraceError("it is empty" if not start.strip() else "it is not trace-event JSON")
    if _is_event_per_line(start):
        return ArrayOpening(b"", is_bare=True)
    size = _FIRST_READ_BYTES
    while True:
        text = stream.peek(size)
        is_complete = len(text) < size or size >= limits.MAX_METADATA_BYTES
        if (end := _array_start(text, is_complete)) is not None:
            return ArrayOpening(stream.read(end), is_bare=False)
        if len(text) >= limits.MAX_METADATA_BYTES:
            raise NotATraceError(
                f'it has no "traceEvents" list in its first {limits.MAX_METADATA_BYTES >> 20} MiB, '
                "the limit on metadata before the events; if it is a trace, remove that metadata"
            )
        if is_complete:
            raise NotATraceError('it has no "traceEvents" list')
        size *= 4


def _is_list_of_traces(start: bytes) -> bool:
    events = EVENTS_KEY.search(start)
    return events is not None and not _PHASE_KEY.search(start, 0, events.start())


def _is_event_per_line(start: bytes) -> bool:
    line = start.lstrip().partition(b"\n")[0].rstrip(b"\r ,")
    return line.endswith(b"}") and bool(_PHASE_KEY.search(line)) and not EVENTS_KEY.search(line)


def _array_start(text: bytes, is_complete: bool) -> int | None:
    if not (first := EVENTS_KEY.search(text)):
        return None
    # Walk the members, in case metadata has a key of the same name.
    try:
        return _walk_to_events(text, text.index(b"{"))
    except IncompleteError:
        return first.end() if is_complete else None
    except MalformedError:
        return first.end()


def _walk_to_events(text: bytes, brace: int) -> int:
    """From an object's opening brace to just past the opening bracket of its event array."""
    at = syntax.skip_space(text, brace + 1)
    while not (found := EVENTS_KEY.match(text, at)):
        _, value = syntax.read_key(text, at)
        at = syntax.next_element(text, syntax.skip_value(text, value, 1), b"}")
    return found.end()


def close_object(stream: Stream, opening: ArrayOpening) -> bytes:
    """Reads and returns the text from the end of the event array to the end of the trace."""
    if opening.is_bare and not stream.peek(_FIRST_READ_BYTES).lstrip().startswith((b",", b"}")):
        return b""
    size = _FIRST_READ_BYTES
    while True:
        text = stream.peek(size)
        try:
            return stream.read(syntax.skip_value(_REOPENED + text, 0, 0) - len(_REOPENED))
        except IncompleteError:
            if len(text) == size and size < limits.MAX_METADATA_BYTES:
                size *= 4
                continue
        except MalformedError:
            text = stream.peek(limits.MAX_METADATA_BYTES) if len(text) == size else text
        # The metadata is damaged, so it reaches as far as another trace, if one follows.
        following = _next_trace_start(text)
        return stream.read(len(text) if following is None else following)


def find_next_trace(stream: Stream, notes: Notes) -> bool:
    """Moves to the next trace of a concatenated file, and returns whether there is one."""
    start = stream.peek(_FIRST_READ_BYTES)
    if _SEPARATOR.fullmatch(start) and len(start) < _FIRST_READ_BYTES:
        return False
    text = start if _next_trace_start(start) is not None else stream.peek(limits.MAX_METADATA_BYTES)
    following = _next_trace_start(text)
    skipped = stream.read(len(text) if following is None else following)
    if size := len(skipped.strip(_SEPARATOR_BYTES)):
        amount = f"over {size:,}" if len(skipped) == limits.MAX_METADATA_BYTES else f"{size:,}"
        notes.warn(
            "trailing_text",
            f"{stream.label} has {amount} bytes of other text after a trace's end; left unread",
        )
    return following is not None


def _next_trace_start(text: bytes) -> int | None:
    """Where the first trace in the text starts: its opening brace, or a bare array's bracket."""
    at = len(text) - len(text.lstrip(_SEPARATOR_BYTES))
    if _BARE_ARRAY.match(text, at) and _PHASE_KEY.search(text, at, at + _FIRST_READ_BYTES):
        return at
    if not (events := EVENTS_KEY.search(text)):
        return None
    for brace in islice(_OBJECT_START.finditer(text, 0, events.end()), _MAX_STARTS_TRIED):
        with suppress(IncompleteError, MalformedError):
            _walk_to_events(text, brace.start())
            return brace.start()
    return at if text.startswith(b"{", at) else None


def decode_members(before: bytes, after: bytes, keys: Collection[str]) -> dict[str, Any]:
    """Decodes these top-level keys and no others: the rest may hold the author's secrets."""
    head = EVENTS_KEY.sub(b'"traceEvents":[', before).removesuffix(b'"traceEvents":[')
    found: dict[str, bytes] = {}
    for text in (head.partition(b"{")[2] + b"}", after.lstrip().removeprefix(b",")):
        try:
            for key, value in syntax.members(text, 0, 0):
                found[plain_text(key)[0]] = value
        except (IncompleteError, MalformedError):
            found = _search_damaged(text, keys) | found
    known = {}
    for name in found.keys() & keys:
        with suppress(msgspec.DecodeError):
            known[name] = msgspec.json.decode(valid_json(found[name])[0])
    return known


def _search_damaged(text: bytes, keys: Collection[str]) -> dict[str, bytes]:
    found = {}
    for key in keys:
        if match := re.search(rb'"%s"\s*:\s*' % re.escape(key.encode()), text):
            with suppress(IncompleteError, MalformedError):
                found[key] = text[match.end() : syntax.skip_value(text, match.end(), 1)]
    return found
