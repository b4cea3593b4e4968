"""Walks JSON's structure without judging what is inside strings and bare words."""

import re
from collections.abc import Iterator

from steplens.core import limits
from steplens.core.errors import LimitError

STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
BARE_WORD = rb"[\w.+-]+"

_EVENT_OPENING = rb'\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)"\s*:'
# Ends where an event probably starts. Only a scan that arrives there proves it.
BOUNDARY = re.compile(rb"\}\s*(?:,\s*)?(?=" + _EVENT_OPENING + rb")")
# The same after damage, which may have eaten the end of the event before.
RESTART = re.compile(rb"[^:\s]\s*(?=" + _EVENT_OPENING + rb")")

_SPACE = re.compile(rb"[ \t\r\n]*")
_LEAF = re.compile(STRING + b"|" + BARE_WORD + rb"|\[[\w\s.,+-]*\]", re.DOTALL)


class MalformedError(Exception):
    pass


class IncompleteError(Exception):
    """The data ended first; more of it might have made it valid."""


def too_deep() -> LimitError:
    return LimitError(f"its JSON is nested more than {limits.NESTING_DEPTH} levels deep")


def skip_space(data: bytes, at: int) -> int:
    """Moves to the next byte that matters."""
    match = _SPACE.match(data, at)
    if not match or match.end() >= len(data):
        raise IncompleteError
    return match.end()


def skip_value(data: bytes, at: int, depth: int) -> int:
    """The end of the value that starts at `at`, inside `depth` containers."""
    opener = data[at : at + 1]
    if opener in (b"[", b"{") and depth >= limits.NESTING_DEPTH:
        raise too_deep()
    if leaf := _LEAF.match(data, at):
        return leaf.end()
    if opener not in (b"[", b"{"):
        raise IncompleteError if opener == b'"' else MalformedError
    closer = b"]" if opener == b"[" else b"}"
    at = skip_space(data, at + 1)
    while not data.startswith(closer, at):
        if opener == b"{":
            _, at = read_key(data, at)
        at = next_element(data, skip_value(data, at, depth + 1), closer)
    return at + 1


def read_key(data: bytes, at: int) -> tuple[bytes, int]:
    """The quoted key at `at`, and where its value starts."""
    if not data.startswith(b'"', at):
        raise MalformedError
    end = skip_value(data, at, 0)
    colon = skip_space(data, end)
    if not data.startswith(b":", colon):
        raise MalformedError
    return data[at:end], skip_space(data, colon + 1)


def next_element(data: bytes, at: int, closer: bytes) -> int:
    """From the end of an element to the next one, or to the closing bracket."""
    at = skip_space(data, at)
    if data.startswith(b",", at):
        return skip_space(data, at + 1)
    if data.startswith(closer, at):
        return at
    raise MalformedError


def members(data: bytes, at: int, depth: int) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values from the key at `at` to the end of its object."""
    at = skip_space(data, at)
    while not data.startswith(b"}", at):
        key, start = read_key(data, at)
        end = skip_value(data, start, depth + 1)
        yield key, data[start:end]
        at = next_element(data, end, b"}")
