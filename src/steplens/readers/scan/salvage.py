"""Finds the events in text that a JSON parser rejects."""

import re
from collections.abc import Iterator

from steplens.readers.scan import syntax
from steplens.readers.scan.batch import Scanned
from steplens.readers.scan.syntax import IncompleteError, MalformedError

_SEPARATORS = re.compile(rb"[ \t\r\n,]*")
_ARRAY_END = re.compile(rb'\]\s*(?:\Z|\}|,\s*(?:\Z|\}|")|(?:\[\s*)?\{\s*")')
_LAST_EVENT_END = re.compile(rb'\}(?=\s*\]\s*(?:\Z|\}\s*\Z|,\s*"))')
# Only a quote that the next key or the closing brace follows can end a string value.
_STRING_OPENING = re.compile(rb'"\s*:\s*"')
_STRING_CLOSING = re.compile(rb'"(?=\s*(?:,\s*"[^"\n]{1,80}"\s*:|\}))')
_QUOTE_OR_BACKSLASH = re.compile(rb'(["\\])')


def whole_events(data: bytes, is_last: bool, outcome: Scanned) -> Iterator[bytes]:
    """Yields each structurally sound event. `outcome` learns of the rest, and where it ended."""
    while (gap := _SEPARATORS.match(data, outcome.stop)) and (at := gap.end()) < len(data):
        outcome.stop = at
        if _ARRAY_END.match(data, at):
            outcome.stop, outcome.closed = at + 1, True
            return
        try:
            outcome.stop = _object_end(data, at)
            yield data[at : outcome.stop]
            continue
        except IncompleteError:
            if not is_last:
                return
        except MalformedError:
            pass
        if (end := _end_of_damage(data, at, is_last)) is None:
            return
        outcome.stop = end
        if mended := _with_quotes_escaped(data[at:end].rstrip(b" \t\r\n,")):
            outcome.salvaged += 1
            yield mended
        else:
            outcome.skipped_at.append(at)
    outcome.stop = len(data)


def _object_end(data: bytes, at: int) -> int:
    if not data.startswith(b"{", at):
        raise MalformedError
    return syntax.skip_value(data, at, 0)


def _end_of_damage(data: bytes, at: int, is_last: bool) -> int | None:
    restart = syntax.RESTART.search(data, at)
    array_end = _LAST_EVENT_END.search(data, at) if is_last and not restart else None
    found = restart or array_end
    return found.end() if found else None


def _with_quotes_escaped(text: bytes) -> bytes | None:
    """Mends strings whose quotes and backslashes were written raw, if that is all that is wrong."""
    pieces, at = [], 0
    while opening := _STRING_OPENING.search(text, at):
        if not (closing := _STRING_CLOSING.search(text, opening.end())):
            return None
        content = text[opening.end() : closing.start()]
        if not re.fullmatch(syntax.STRING, b'"%s"' % content, re.DOTALL):
            content = _QUOTE_OR_BACKSLASH.sub(rb"\\\1", content)
        pieces += [text[at : opening.end()], content, b'"']
        at = closing.end()
    mended = b"".join([*pieces, text[at:]])
    try:
        return mended if _object_end(mended, 0) == len(mended) else None
    except (IncompleteError, MalformedError):
        return None
