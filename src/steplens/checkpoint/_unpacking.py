"""Compressed chunks that a tensor map reads again and again, kept unpacked in a temporary file.

A chunk can only be decoded from its start. One that has a part of every layer of a stack would
otherwise be decoded once for each layer.
"""

import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from threading import Lock

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._pieces import Piece, Span
from steplens.checkpoint._storage import BaseFolder, SpanDecoder
from steplens.core.errors import os_reason

_STEP_BYTES = 1 << 20


class UnpackedSpans:
    """Shared by a checkpoint's threads. The file has no name, so it goes with the process."""

    def __init__(self) -> None:
        self.scratch: Path | None = None
        """The folder for the file, if not the system's temporary one."""
        self._lock = Lock()
        self._file: int | None = None
        self._size = 0
        self._passes: Counter[Span] = Counter()
        self._locks: dict[Span, Lock] = {}
        self._bases: dict[tuple[Span, int], int] = {}

    def __reduce__(self) -> tuple[type["UnpackedSpans"], tuple[()]]:
        """Another process starts with none."""
        return UnpackedSpans, ()

    def is_repeated(self, span: Span) -> bool:
        """Counts a pass over a span from its start, and tells whether it is not the first."""
        with self._lock:
            self._passes[span] += 1
            return self._passes[span] > 1

    def read_into(
        self,
        folder: BaseFolder,
        piece: Piece,
        itemsize: int,
        starts: Sequence[int],
        into: memoryview,
    ) -> None:
        """Fills the buffer with ranges of equal length of the piece's decoded span."""
        length = len(into) // len(starts)
        try:
            file, base = self._unpacked(folder, piece, itemsize)
            for at, start in zip(range(0, len(into), length), starts, strict=True):
                if os.preadv(file, [into[at : at + length]], base + start) != length:
                    raise OSError("the file is short")
        except OSError as error:
            where = self.scratch or tempfile.gettempdir()
            advice = "make room there" if self.scratch else "make room there, or set TMPDIR"
            raise CheckpointError(
                f"cannot unpack {folder.label} in {where}: {os_reason(error)}; {advice}"
            ) from None

    def _unpacked(self, folder: BaseFolder, piece: Piece, itemsize: int) -> tuple[int, int]:
        """The file, and where the span starts in it."""
        reach = zip(piece.box.shape, piece.byte_strides(itemsize), strict=True)
        size = piece.offset + sum((count - 1) * stride for count, stride in reach) + itemsize
        with self._lock:
            if self._file is None:
                with tempfile.TemporaryFile(dir=self.scratch) as opened:
                    self._file = os.dup(opened.fileno())
                weakref.finalize(self, os.close, self._file)
            file = self._file
            lock = self._locks.setdefault(piece.span, Lock())
        with lock:
            if (piece.span, size) not in self._bases:
                with self._lock:
                    base = self._size
                    self._size += size
                decoder = SpanDecoder(folder, piece.span)
                buffer = memoryview(bytearray(min(size, _STEP_BYTES)))
                for start in range(0, size, _STEP_BYTES):
                    part = buffer[: size - start]
                    decoder.read_into(start, part)
                    done = 0
                    while done < len(part):
                        done += os.pwrite(file, part[done:], base + start + done)
                self._bases[piece.span, size] = base
            return file, self._bases[piece.span, size]
