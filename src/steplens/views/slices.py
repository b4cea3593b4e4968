"""The slices of the timeline as packed records, whose layout `static/paint.js` must match."""

import base64
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from steplens.analysis.timeline import LaneBuckets, Track
from steplens.core.arrays import Ints
from steplens.store.capture import Tables
from steplens.store.schema import Kind, Steps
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


def pack_slices(buckets: LaneBuckets, start: int, scale: float) -> Records:
    """Converts times to pixels from `start`, at `scale` pixels per nanosecond."""
    packed = np.zeros(len(buckets.row), SLICE)
    packed["x0"], packed["x1"] = (
        ((t - start) * scale).clip(-1e6, 1e6) for t in (buckets.start, buckets.end)
    )
    packed["row"] = buckets.row
    packed["count"] = buckets.count.clip(max=2**16 - 1)
    packed["busy"] = 255 * (buckets.busy + 1) / (buckets.end - buckets.start + 1)
    return packed


def colours(tables: Tables, track: Track, rows: Ints) -> Ints:
    """The place in the page's palette of each of a track's events or steps."""
    if track.kind == "steps":
        return _STEP_HUE * _SHADES + rows % 2 * 3
    events = tables.events
    return np.asarray(_HUE_OF_KIND[events.kind[rows]] * _SHADES + events.name.codes[rows] % _SHADES)


def label(tables: Tables, track: Track, row: int) -> str:
    if track.kind == "steps":
        return label_of_step(tables.steps, row)
    return shorten_label(tables.events.display_name(row))


def labels(
    packed: Records, tables: Tables, track: Track, max_labels: int, width: int
) -> dict[int, str]:
    """The labels of the widest slices, by their index."""
    pixels = (packed["x1"].clip(max=width) - packed["x0"].clip(0)) * (packed["count"] == 1)
    wide = np.flatnonzero(pixels >= _MIN_LABEL_PIXELS)
    wide = wide[np.argsort(-pixels[wide])[:max_labels]].tolist()
    return {position: label(tables, track, packed["row"][position]) for position in wide}


def label_of_step(steps: Steps, row: int) -> str:
    text = step_label(int(steps.step[row]), steps.kind[row])
    return text if steps.complete[row] else f"{text} (incomplete)"


def shorten_label(name: str) -> str:
    encoded = name.encode()
    if len(encoded) <= _MAX_LABEL_BYTES:
        return name
    return f"{encoded[: _MAX_LABEL_BYTES - 3].decode(errors='ignore')}…"


def to_base64(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()
