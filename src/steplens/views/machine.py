"""Results for programs: strict JSON, and CSV that is safe in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import StringIO
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np

from steplens.core.notes import Note

JSON_VERSION = 1
_ROWS_AT_ONCE = 4096
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _plain(value: object) -> object:
    """A NumPy scalar passes every type check that a Python number does."""
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(type(value))


to_json = msgspec.json.Encoder(decimal_format="number", enc_hook=_plain).encode


def _batches(rows: Iterable[Any]) -> Iterator[list[Any]]:
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, _ROWS_AT_ONCE)), [])


def json_pieces(
    key: str, rows: Iterable[Mapping[str, Any]], extra: Mapping[str, Any], notes: Sequence[Note]
) -> Iterator[bytes]:
    """One object, in pieces, so that a large result is never text all at once."""
    yield b'{"version":%d,%s:[' % (JSON_VERSION, to_json(key))
    for index, batch in enumerate(_batches(rows)):
        yield b"," * bool(index) + to_json(batch)[1:-1]
    yield b"]," + to_json({**extra, "notes": notes})[1:] + b"\n"


def csv_pieces(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    for lines in _batches(chain([columns], (row.values() for row in rows))):
        text = StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_cell, line) for line in lines)
        yield text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, str):
        text = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), value)
        return f"'{text}" if _FORMULA.match(value) else text
    return to_json(value).decode() if isinstance(value, bool | list | tuple | dict) else value
