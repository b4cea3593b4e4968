"""Puts a TPU plane on the chip's own clock.

The profiler maps device times to the host's clock in pieces, which can stretch one op and squeeze
the next by tens of milliseconds. Ops also carry their times as the chip took them.
"""

from dataclasses import replace

import numpy as np

from steplens.core.arrays import Ints
from steplens.readers.xplane.space import Events


def on_device_clock(lines: list[Events]) -> list[Events]:
    """Lines without device times move with the ops around them."""
    own = [_device_times(line) for line in lines]
    if not (timed := [(a, b) for a, b in zip(lines, own, strict=True) if b is not None]):
        return lines
    line, (start, end) = max(timed, key=lambda pair: len(pair[0].start))
    host = np.concatenate([line.start, line.start + line.duration])
    lead, order = host - np.concatenate([start, end]), host.argsort(kind="stable")
    shift, first = int(np.sort(lead)[len(lead) // 2]), host.min()
    points = host[order] - first, lead[order] - shift

    def moved(times: Ints) -> Ints:
        return times - np.interp(times - first, *points).round().astype(np.int64)

    spans = [
        (moved(line.start), moved(line.start + line.duration))
        if times is None
        else (times[0] + shift, times[1] + shift)
        for line, times in zip(lines, own, strict=True)
    ]
    return [
        replace(line, start=start, duration=np.maximum(end - start, 0))
        for line, (start, end) in zip(lines, spans, strict=True)
    ]


def _device_times(line: Events) -> tuple[Ints, Ints] | None:
    found = [line.values.get(key) for key in ("device_offset_ps", "device_duration_ps")]
    columns = [pair[1] for pair in found if pair and len(pair[1]) == len(line.start)]
    if len(columns) < 2 or any(c.min() < 0 or c.max() >= 2**61 for c in columns):
        return None
    return (columns[0] + 500) // 1000, (columns[0] + columns[1] + 500) // 1000
