"""A trace's rank and time from its first bytes, so that older runs need not be parsed."""

import re

from steplens.readers.chrome.header import HEADER_KEYS, Header
from steplens.readers.scan import document
from steplens.readers.streams import Stream, as_utf8

_FIRST_TIME = re.compile(rb'"ts"\s*:\s*([1-9]\d{0,15})\b')
_FIRST_PID = re.compile(
    rb'"cat"\s*:\s*"(?:cpu_op|user_annotation)",[^{}]{0,500}"pid"\s*:\s*([1-9]\d{0,15})\b'
)
# Microseconds since 1970 are above this from 2001 on; those since boot or a base time are not.
_EPOCH_MICROSECONDS = 10**15
_PEEK_BYTES = 64 * 1024


def preview(stream: Stream) -> tuple[Header, int, int | None] | None:
    """The header, and the time and pid of an early event. None if the rest could change them."""
    stream = as_utf8(stream)
    header = Header(document.known_members(document.open_array(stream).before, b"", HEADER_KEYS))
    start = stream.peek(_PEEK_BYTES)
    first = _FIRST_TIME.search(start)
    if header.rank is None or not first:
        return None
    if header.base_ns is None and int(first[1]) < _EPOCH_MICROSECONDS:
        return None
    pid = _FIRST_PID.search(start)
    return header, (header.base_ns or 0) + int(first[1]) * 1000, int(pid[1]) if pid else None
