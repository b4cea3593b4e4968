"""Turns the raw texts that the scanners found into valid ones, saying what had to be repaired."""

import json
import re
from enum import IntFlag, auto

import msgspec

from steplens.core import limits
from steplens.core.errors import LimitError
from steplens.readers.scan.syntax import BARE_WORD, STRING


class Repair(IntFlag):
    NONE = 0
    BACKSLASH = auto()
    ENCODING = auto()
    SYNTAX = auto()


_TOKEN = re.compile(STRING + b"|" + BARE_WORD, re.DOTALL)
_VALID_WORD = re.compile(rb"true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?")
_VALID_ESCAPES = re.compile(r'[^\\]*(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^\\]*)*')
# `torch\nn\functional.py(3)` is legal JSON, but nobody meant a line feed and a form feed.
_RAW_WINDOWS_PATH = re.compile(r'^[A-Za-z]:\\[bfnrt]|\\[bfnrt][^\s"\\:]{0,255}\.py\(\d+\)')
_CONTROL = re.compile(r"[\x00-\x1f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def too_long() -> LimitError:
    return LimitError(f"it has an event or string over {limits.EVENT_BYTES // limits.MB} MiB long")


def valid_json(raw: bytes) -> tuple[str, Repair]:
    """The value as compact, strict JSON."""
    if len(raw) > limits.EVENT_BYTES:
        raise too_long()
    try:
        if b"\\" not in raw:
            return msgspec.json.format(raw, indent=-1).decode(), Repair.NONE
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    repairs = Repair.NONE

    def mend(token: re.Match[bytes]) -> bytes:
        nonlocal repairs
        if token[0].startswith(b'"'):
            text, needed = _read_string(token[0])
            repairs |= needed
            return msgspec.json.encode(text)
        if _VALID_WORD.fullmatch(token[0]):
            return token[0]
        repairs |= Repair.SYNTAX
        return b'"%s"' % token[0]

    try:
        return msgspec.json.format(_TOKEN.sub(mend, raw), indent=-1).decode(), repairs
    except msgspec.DecodeError:
        text = raw.decode(errors="replace")
        kept = {"unparsed": text} if raw.startswith(b"{") else text
        return msgspec.json.encode(kept).decode(), Repair.SYNTAX


def plain_text(raw: bytes) -> tuple[str, Repair]:
    """A string's content, nothing for null, and the JSON of any other value."""
    if raw.startswith(b'"') and len(raw) <= limits.EVENT_BYTES:
        return _read_string(raw)
    return ("", Repair.NONE) if raw == b"null" else valid_json(raw)


def _read_string(raw: bytes) -> tuple[str, Repair]:
    repairs = Repair.NONE
    try:
        text = raw[1:-1].decode()
    except UnicodeDecodeError:
        text, repairs = raw[1:-1].decode(errors="replace"), Repair.ENCODING
    if _CONTROL.search(text):
        repairs |= Repair.SYNTAX
    if "\\" not in text:
        return text, repairs
    if not _VALID_ESCAPES.fullmatch(text) or (
        "\\\\" not in text and _RAW_WINDOWS_PATH.search(text)
    ):
        return text.replace('\\"', '"'), repairs | Repair.BACKSLASH
    text, lone_halves = _SURROGATE.subn("\ufffd", json.loads(f'"{text}"', strict=False))
    return text, repairs | Repair.ENCODING if lone_halves else repairs
