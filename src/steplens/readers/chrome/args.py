"""Reads the arguments that have a column of their own, once per distinct set."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, field

from steplens.core.arrays import MISSING, Ints
from steplens.core.numbers import whole_number
from steplens.readers.chrome.fields import label
from steplens.readers.chrome.vocabulary import FRAMEWORK_OP
from steplens.store.columns import Text
from steplens.store.schema import Args

# Kineto rounds occupancy to a whole percentage of at most 64 warps per SM.
_WARPS_FOR_ONE_PERCENT = 0.64
# Python may refuse to make a number of more.
_MAX_DIGITS = 640
_ENDLESS_NUMBER = re.compile(rf"(?<![0-9])[0-9]{{{_MAX_DIGITS + 1}}}")


class _Known(msgspec.Struct, gc=False):
    """Decoding only these is several times faster. Lists stay text, which is already compact."""

    shapes: Raw = field(name="Input Dims", default=Raw())
    old_shapes: Raw = field(name="Input dims", default=Raw())
    dtypes: Raw = field(name="Input type", default=Raw())
    scalars: Raw = field(name="Concrete Inputs", default=Raw())
    stack: Any = field(name="Call stack", default=None)
    percent: Any = field(name="est. achieved occupancy %", default=None)
    warps: Any = field(name="warps per SM", default=None)
    size: Any = field(name="bytes", default=None)
    op: Any = field(name=FRAMEWORK_OP, default=None)
    flops: Any = None
    grid: Raw = Raw()
    block: Raw = Raw()
    device: Any = None


_decode_known = msgspec.json.Decoder(_Known).decode


def _known(text: str) -> _Known:
    try:
        return _decode_known(text)
    except msgspec.DecodeError:
        return _Known()


def args_table(texts: Sequence[str]) -> Args:
    rows = list(map(_known, texts))
    return Args(
        json=Text(np.arange(len(texts), dtype=np.int32), texts),
        shapes=_lists(row.shapes or row.old_shapes for row in rows),
        dtypes=_lists(row.dtypes for row in rows),
        scalars=_lists(row.scalars for row in rows),
        stack=Text.of(_outermost_first(row.stack) if row.stack else None for row in rows),
        op=Text.of(row.op if isinstance(row.op, str) else None for row in rows),
        flops=_counts(row.flops for row in rows),
        bytes=_counts(row.size for row in rows),
        grid=_lists(row.grid for row in rows),
        block=_lists(row.block for row in rows),
        occupancy=np.array([np.nan if row.percent is None else _occupancy(row) for row in rows]),
    )


def _counts(values: Iterable[object]) -> Ints:
    return np.array([MISSING if n is None else n for n in map(whole_number, values)], np.int64)


def _lists(values: Iterable[Raw]) -> Text:
    texts = (str(value, "utf-8") for value in values)
    return Text.of(text if _is_usable_list(text) else None for text in texts)


def _is_usable_list(text: str) -> bool:
    is_endless = len(text) > _MAX_DIGITS and _ENDLESS_NUMBER.search(text)
    return text.startswith("[") and text != "[]" and not is_endless


def _outermost_first(stack: object) -> str | None:
    frames = stack.split(";")[::-1] if isinstance(stack, str) else []
    return ";".join(filter(None, frames)) or None


def _occupancy(row: _Known) -> float:
    if not isinstance(row.percent, int | float) or not 0 <= row.percent <= 100:
        return np.nan
    # Kineto also writes 0 when its calculator fails, as for kernels that opt in to more shared
    # memory. A true 0 has almost no warps.
    has_warps = isinstance(row.warps, int | float) and row.warps >= _WARPS_FOR_ONE_PERCENT
    return np.nan if row.percent == 0 and has_warps else row.percent / 100


def stated_devices(args: Text) -> Text:
    """The `device` argument of each row."""
    return args.relabelled(lambda text: label(_known(text).device))
