"""Dataclass records as a data frame whose types do not depend on the values."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import polars as pl

from steplens.views.machine import to_json

_PLAIN = {int: pl.Int64, float: pl.Float64, str: pl.String}


def frame_of(record: type, records: Sequence[object]) -> pl.DataFrame:
    rows = msgspec.json.decode(to_json(records))
    return pl.DataFrame(rows, _schema(record))


def _schema(record: type) -> dict[str, Any]:
    return {name: _type(hint) for name, hint in get_type_hints(record).items()}


def _type(hint: Any) -> Any:
    if get_origin(hint) is UnionType:
        return _type(get_args(hint)[0])
    if get_origin(hint) is tuple:
        return pl.List(_type(get_args(hint)[0]))
    return (
        pl.Struct(_schema(hint)) if is_dataclass(hint) and isinstance(hint, type) else _PLAIN[hint]
    )
