"""Reads the event array in bounded chunks, and scans them on all cores.

A chunk is cut where an event seems to start. That guess is proved when the scan of the chunk
before ends exactly there; if it does not, the two are scanned again as one.
"""

import mmap
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle

from steplens.core import limits
from steplens.core.extension import use_native
from steplens.readers.scan.batch import Batch, Scanned
from steplens.readers.scan.chunk import scan_chunk
from steplens.readers.scan.syntax import BOUNDARY, RESTART
from steplens.readers.scan.texts import too_long
from steplens.readers.streams import Stream

CHUNK_BYTES = 4 * limits.MB
_BOUNDARY_WITHIN = 64 * 1024


@dataclass
class ArrayEnd:
    """How the array ended, and what was wrong on the way. Offsets count from its start."""

    closed: bool = False
    cut_inside_event: bool = False
    length: int = 0
    salvaged: int = 0
    skipped_at: list[int] = field(default_factory=list)


def scan_array(
    stream: Stream, keys: Sequence[str], threads: int, take: Callable[[Batch], None]
) -> ArrayEnd:
    """Hands `take` the events in order.

    `stream` stands just past the opening bracket, and is left just past the closing one.
    """
    end = ArrayEnd()
    unread = b""
    chunks = _scanned_ahead(stream, keys, threads if use_native() else 1, end)
    for chunk, is_last, guess in chunks:
        if end.closed:
            unread += chunk
            continue
        data = memoryview(unread + chunk) if unread else chunk
        outcome = scan_chunk(data, keys, is_last) if unread else guess.result()
        for batch in outcome.batches:
            take(batch)
        end.salvaged += outcome.salvaged
        end.skipped_at += [end.length + at for at in outcome.skipped_at]
        end.length += outcome.stop
        unread = bytes(data[outcome.stop :])
        if outcome.closed:
            end.closed = True
        elif len(unread) > limits.EVENT_BYTES:
            unread = _without_zeroed_stretch(unread, end)
    if end.closed:
        stream.unread(unread)
    else:
        end.cut_inside_event = bool(unread.strip(b"\0"))
    return end


def _without_zeroed_stretch(unread: bytes, end: ArrayEnd) -> bytes:
    """A crash can leave megabytes of zeros in a file. Anything else this long is refused."""
    if unread.count(0) < len(unread) // 2:
        raise too_long()
    restart = RESTART.search(unread, unread.rindex(0))
    skipped = restart.end() if restart else len(unread)
    end.skipped_at.append(end.length)
    end.length += skipped
    return unread[skipped:]


def _scanned_ahead(
    stream: Stream, keys: Sequence[str], threads: int, end: ArrayEnd
) -> Iterator[tuple[memoryview, bool, Future[Scanned]]]:
    waiting: deque[tuple[memoryview, bool, Future[Scanned]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk, is_last in _chunks(stream, threads + 2, end):
            waiting.append((chunk, is_last, pool.submit(scan_chunk, chunk, keys, is_last)))
            if len(waiting) > threads + 1:
                yield waiting.popleft()
        yield from waiting


def _chunks(stream: Stream, alive: int, end: ArrayEnd) -> Iterator[tuple[memoryview, bool]]:
    """Reuses `alive` buffers, because fresh pages cost as much as scanning them."""
    carried = b""
    for buffer in cycle(memoryview(mmap.mmap(-1, CHUNK_BYTES)) for _ in range(alive)):
        buffer[: len(carried)] = carried
        size = len(carried) + stream.fill(buffer[len(carried) :])
        if size < len(buffer):
            yield buffer[:size], True
            return
        boundary = BOUNDARY.search(buffer, max(size // 2, size - _BOUNDARY_WITHIN))
        cut = boundary.end() if boundary else size
        carried = bytes(buffer[cut:])
        yield buffer[:cut], False
        if end.closed:
            stream.unread(carried)
            return
