"""Slices as the records that the page paints; `static/paint.js` reads this layout."""

import base64
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from steplens.analysis.short_names import short_kernel
from steplens.analysis.timeline.index import Index, Track
from steplens.analysis.timeline.lanes import Buckets
from steplens.store.schema import DEVICE_WORK, Kind, among
from steplens.views.summary import step_label

Records: TypeAlias = NDArray[np.void]

SLICE = np.dtype(
    [("x0", "<f4"), ("x1", "<f4"), ("row", "<i4"), ("count", "<u2"), ("busy", "u1"), ("look", "u1")]
)
_SHADES, MATCHES, CRITICAL = 6, 64, 128
# The page's palette has this many hues, each in some shades.
_HUES = {Kind.KERNEL: 0, Kind.COLLECTIVE: 1, Kind.HOST_COLLECTIVE: 1, Kind.COPY: 2, Kind.MEMSET: 2}
_HUES |= {
    Kind.LOADER: 3,
    Kind.OP: 4,
    Kind.LAUNCH: 5,
    Kind.RUNTIME: 5,
    Kind.MODULE: 6,
    Kind.PYTHON: 7,
}
_OTHER_HUE, _STEP_HUE = 8, 9
_HUE_OF = np.array(
    [_HUES.get(kind, _STEP_HUE if kind == Kind.STEP else _OTHER_HUE) for kind in Kind]
)
_LABEL_PIXELS, _LONGEST_LABEL = 24, 60


def records_of(buckets: Buckets, start: int, scale: float) -> Records:
    packed = np.zeros(len(buckets.row), SLICE)
    packed["x0"], packed["x1"] = (
        ((t - start) * scale).clip(-1e6, 1e6) for t in (buckets.start, buckets.end)
    )
    packed["row"], packed["count"] = buckets.row, buckets.count.clip(max=2**16 - 1)
    packed["busy"] = 255 * (buckets.busy + 1) / (buckets.end - buckets.start + 1)
    return packed


def dress(packed: Records, index: Index, track: Track, most: int, width: int) -> dict[int, str]:
    """Colours the slices, and gives names for the widest."""
    events, rows = index.tables.events, packed["row"]
    pixels = (packed["x1"].clip(max=width) - packed["x0"].clip(0)) * (packed["count"] == 1)
    wide = np.flatnonzero(pixels >= _LABEL_PIXELS)
    wide = wide[np.argsort(-pixels[wide])[:most]].tolist()
    if track.kind == "steps":
        steps = index.tables.steps
        packed["look"] = _STEP_HUE * _SHADES + rows % 2 * 3
        labels = {at: step_label(int(steps.step[rows[at]]), steps.kind[rows[at]]) for at in wide}
        return {
            at: text if steps.complete[rows[at]] else f"{text} (incomplete)"
            for at, text in labels.items()
        }
    kind, codes = events.kind[rows], events.name.codes[rows]
    packed["look"] = _HUE_OF[kind] * _SHADES + codes % _SHADES
    is_work = among(kind, *DEVICE_WORK)
    return {at: label(events.name[rows[at]] or "", bool(is_work[at])) for at in wide}


@lru_cache(maxsize=4096)
def label(name: str, is_work: bool) -> str:
    return (
        (short_kernel(name) if is_work else name).encode()[:_LONGEST_LABEL].decode(errors="ignore")
    )


def encoded(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()
