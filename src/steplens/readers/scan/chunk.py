"""Scans one chunk: natively where that works, and in Python where it does not."""

from collections.abc import Sequence

import numpy as np

from steplens.core import limits
from steplens.core.extension import use_native
from steplens.readers.rows import COLUMN_DTYPES
from steplens.readers.scan.batch import Batch, Scanned
from steplens.readers.scan.portable import scan_portably
from steplens.readers.scan.syntax import BOUNDARY

# The least that the Python scanner takes before the native one tries again.
_REPAIR_BYTES = 512


def scan_natively(data: memoryview, keys: Sequence[str]) -> tuple[Batch, int]:
    """The events up to the first thing that is not a sound one, and where that is."""
    from steplens.core import _native

    quoted = tuple(f'"{key}"'.encode() for key in keys)
    stop, buffers, texts = _native.scan(data, quoted, limits.NESTING_DEPTH)
    columns = [np.frombuffer(b, dtype) for b, dtype in zip(buffers, COLUMN_DTYPES, strict=True)]
    return Batch.of(columns, texts), stop


def scan_chunk(data: memoryview, keys: Sequence[str], is_last: bool) -> Scanned:
    """`keys` are the integer arguments to lift. Stops early only at a cut event or the end."""
    if not use_native():
        return scan_portably(bytes(data), keys, is_last)
    outcome, window = Scanned(), _REPAIR_BYTES
    while not outcome.closed:
        batch, length = scan_natively(data[outcome.stop :], keys)
        outcome.batches.append(batch)
        outcome.stop += length
        if outcome.stop == len(data):
            break
        # Where trouble is everywhere, switching back and forth would cost more than it saves.
        window = _REPAIR_BYTES if length else 2 * window
        repaired = _scan_past_trouble(data[outcome.stop :], keys, is_last, window)
        if not repaired.stop:
            break
        outcome.batches += repaired.batches
        outcome.salvaged += repaired.salvaged
        outcome.skipped_at += [outcome.stop + at for at in repaired.skipped_at]
        outcome.stop += repaired.stop
        outcome.closed = repaired.closed
    return outcome


def _scan_past_trouble(data: memoryview, keys: Sequence[str], is_last: bool, size: int) -> Scanned:
    while True:
        boundary = BOUNDARY.search(data, size)
        end = boundary.end() if boundary else len(data)
        outcome = scan_portably(bytes(data[:end]), keys, is_last and not boundary)
        if outcome.stop or not boundary:
            return outcome
        size = 4 * end
