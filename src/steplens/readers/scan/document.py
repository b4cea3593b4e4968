"""What surrounds the event array: finds its start, and picks known keys from either side."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from steplens.core import limits
from steplens.core.errors import NotATraceError
from steplens.readers.files.streams import Stream
from steplens.readers.scan import syntax
from steplens.readers.scan.syntax import IncompleteError, MalformedError
from steplens.readers.scan.texts import plain_text, valid_json

EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_PHASE_KEY = re.compile(rb'"ph"\s*:\s*"[^"]"')
_BARE_ARRAY = re.compile(rb"\s*\[(?=\s*\{)")
_FIRST_READ = 64 * 1024


@dataclass(frozen=True)
class Opening:
    before: bytes
    """The text up to the first event."""
    is_bare: bool
    """There is no enclosing object, and then the format lets the closing bracket be left out."""


def open_array(stream: Stream) -> Opening:
    """Moves the stream to just past the opening bracket of the event array."""
    start = stream.peek(_FIRST_READ)
    bare = _BARE_ARRAY.match(start)
    if bare and _PHASE_KEY.search(start):
        return Opening(stream.read(bare.end()), is_bare=True)
    if not start.lstrip().startswith(b"{"):
        raise NotATraceError("it is empty" if not start.strip() else "it is not trace-event JSON")
    if _is_event_per_line(start):
        return Opening(b"", is_bare=True)
    size = _FIRST_READ
    while True:
        text = stream.peek(size)
        is_all = len(text) < size or size >= limits.METADATA_BYTES
        if (end := _array_start(text, is_all)) is not None:
            return Opening(stream.read(end), is_bare=False)
        if is_all:
            raise NotATraceError('it has no "traceEvents" list')
        size *= 4


def _is_event_per_line(start: bytes) -> bool:
    line = start.lstrip().partition(b"\n")[0].rstrip(b"\r ,")
    return line.endswith(b"}") and bool(_PHASE_KEY.search(line)) and not EVENTS_KEY.search(line)


def _array_start(text: bytes, is_all: bool) -> int | None:
    if not (first := EVENTS_KEY.search(text)):
        return None
    # Walk the members, in case metadata has a key of the same name.
    try:
        at = syntax.skip_space(text, text.index(b"{") + 1)
        while not (found := EVENTS_KEY.match(text, at)):
            _, value = syntax.read_key(text, at)
            at = syntax.next_element(text, syntax.skip_value(text, value, 1), b"}")
    except IncompleteError:
        return first.end() if is_all else None
    except MalformedError:
        return first.end()
    return found.end()


def has_second_trace(after: bytes) -> bool:
    """Whether another trace follows the end of this one's object, as `cat a b` would leave it."""
    if not EVENTS_KEY.search(after):
        return False
    text = b'{"":0' + after
    try:
        return bool(EVENTS_KEY.search(text, syntax.skip_value(text, 0, 0)))
    except (IncompleteError, MalformedError):
        return True


def known_members(before: bytes, after: bytes, keys: Collection[str]) -> dict[str, Any]:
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
