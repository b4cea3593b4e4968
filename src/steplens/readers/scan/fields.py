"""Validates the values of a trace's fields, which may be of any type. Unusable ones become None."""

from typing import Any

import msgspec

from steplens.core import limits
from steplens.core.errors import LimitError
from steplens.core.numbers import whole_number
from steplens.readers.scan import syntax

_MAX_TEXT_CHARS = 256

TrackNames = dict[tuple[str, str | None], str | None]
"""The names of threads by pid and tid, and of processes by pid and None."""


def short_text(value: object) -> str | None:
    text = str(value) if isinstance(value, str | int | float) else ""
    return text if 0 < len(text) <= _MAX_TEXT_CHARS else None


def label(value: object) -> str | None:
    """The name of a device or group, which is usually a number."""
    number = whole_number(value)
    return short_text(value if number is None else number)


def inner_json(text: str) -> Any:
    """Decodes JSON that came inside a string, where the scanner has not checked its depth."""
    data = text.encode(errors="replace").strip()
    try:
        # Depth needs brackets, and counting them is far quicker than walking.
        if data.count(b"[") + data.count(b"{") >= limits.MAX_NESTING_DEPTH // 2:
            syntax.skip_value(data, 0, limits.MAX_NESTING_DEPTH // 2)
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, LimitError, syntax.IncompleteError, syntax.MalformedError):
        return None


def rank_list(value: object) -> str | None:
    """Converts a list of ranks, or the text of one, to compact JSON."""
    try:
        listed = inner_json(value) if isinstance(value, str) else value
        ranks = msgspec.convert(listed, list[int], strict=False)
    except msgspec.DecodeError:
        return None
    is_valid = ranks and all(0 <= rank < 2**31 for rank in ranks)
    return msgspec.json.encode(ranks).decode() if is_valid else None


def track_name(value: object) -> str | None:
    name = short_text(value)
    return name and name.strip()


def json_objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
