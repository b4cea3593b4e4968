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
from steplens.views.steps import step_label

Records: TypeAlias = NDArray[np.void]

SLICE = np.dtype(
    [("x0", "<f4"), ("x1", "<f4"), ("row", "<i4"), ("count", "<u2"), ("busy", "u1"), ("look", "u1")]
)
# A slice's `look` is its colour, plus these flags.
MATCHES = 64
CRITICAL = 128
# The page's palette has each hue in this many shades.
_SHADES = 6
_OTHER_HUE = 8
_STEP_HUE = 9
_HUES = {
    Kind.KERNEL: 0,
    Kind.COLLECTIVE: 1,
    Kind.HOST_COLLECTIVE: 1,
    Kind.COPY: 2,
    Kind.MEMSET: 2,
    Kind.LOADER: 3,
    Kind.OP: 4,
    Kind.LAUNCH: 5,
    Kind.RUNTIME: 5,
    Kind.MODULE: 6,
    Kind.PYTHON: 7,
    Kind.STEP: _STEP_HUE,
}
_HUE_OF_KIND = np.array([_HUES.get(kind, _OTHER_HUE) for kind in Kind])
_MIN_LABEL_PIXELS = 24
_MAX_LABEL_BYTES = 60


def pack_slices(buckets: Buckets, start: int, scale: float) -> Records:
    """Converts times to pixels from `start`, position `scale` pixels per nanosecond."""
    packed = np.zeros(len(buckets.row), SLICE)
    packed["x0"], packed["x1"] = (
        ((t - start) * scale).clip(-1e6, 1e6) for t in (buckets.start, buckets.end)
    )
    packed["row"] = buckets.row
    packed["count"] = buckets.count.clip(max=2**16 - 1)
    packed["busy"] = 255 * (buckets.busy + 1) / (buckets.end - buckets.start + 1)
    return packed


def colour_and_label(
    packed: Records, index: Index, track: Track, max_labels: int, width: int
) -> dict[int, str]:
    """Sets the colour of each slice, and returns labels for the widest, by their index."""
    events = index.tables.events
    rows = packed["row"]
    pixels = (packed["x1"].clip(max=width) - packed["x0"].clip(0)) * (packed["count"] == 1)
    wide = np.flatnonzero(pixels >= _MIN_LABEL_PIXELS)
    wide = wide[np.argsort(-pixels[wide])[:max_labels]].tolist()
    if track.kind == "steps":
        steps = index.tables.steps
        packed["look"] = _STEP_HUE * _SHADES + rows % 2 * 3
        labels = {
            position: step_label(int(steps.step[rows[position]]), steps.kind[rows[position]])
            for position in wide
        }
        return {
            position: text if steps.complete[rows[position]] else f"{text} (incomplete)"
            for position, text in labels.items()
        }
    kind = events.kind[rows]
    packed["look"] = _HUE_OF_KIND[kind] * _SHADES + events.name.codes[rows] % _SHADES
    is_device_work = among(kind, *DEVICE_WORK)
    return {
        position: slice_label(events.name[rows[position]] or "", bool(is_device_work[position]))
        for position in wide
    }


@lru_cache(maxsize=4096)
def slice_label(name: str, is_device_work: bool) -> str:
    text = short_kernel(name) if is_device_work else name
    return text.encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")


def to_base64(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()
