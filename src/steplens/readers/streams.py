"""Byte streams that can be peeked into, and decompressed or transcoded while they are read."""

import bz2
import codecs
import lzma
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

from isal import igzip_lib

from steplens.core import limits
from steplens.core.errors import LimitError
from steplens.core.notes import Notes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Small enough to stay in the processor's cache between being made and being copied.
PIECE_BYTES = 256 * 1024


class Stream:
    """A stream over a function that fills a buffer and returns its count of bytes, 0 at the end."""

    def __init__(self, label: str, read_into: Callable[[memoryview], int]) -> None:
        self.label = label
        self._read_into = read_into
        self._ahead = memoryview(b"")

    @classmethod
    def of_pieces(cls, label: str, pieces: Iterator[bytes]) -> "Stream":
        rest = memoryview(b"")

        def read_into(buffer: memoryview) -> int:
            nonlocal rest
            rest = rest or memoryview(next(filter(None, pieces), b""))
            size = min(len(rest), len(buffer))
            buffer[:size] = rest[:size]
            rest = rest[size:]
            return size

        return cls(label, read_into)

    def fill(self, buffer: memoryview) -> int:
        """Fills all of the buffer, unless the stream ends first."""
        size = min(len(self._ahead), len(buffer))
        buffer[:size] = self._ahead[:size]
        self._ahead = self._ahead[size:]
        while size < len(buffer) and (more := self._read_into(buffer[size:])):
            size += more
        return size

    def read(self, size: int) -> bytes:
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.fill(buffer)])

    def pieces(self) -> Iterator[bytes]:
        return iter(partial(self.read, PIECE_BYTES), b"")

    def read_rest(self) -> bytes:
        return b"".join(self.pieces())

    def peek(self, size: int) -> bytes:
        data = self.read(size)
        self.unread(data)
        return data

    def unread(self, data: bytes) -> None:
        """Puts these bytes back, to be read next."""
        self._ahead = memoryview(data + self._ahead)


class ExpansionBudget:
    """Refuses a file that expands implausibly far, over all its layers of compression."""

    def __init__(self) -> None:
        self.read_bytes = 0
        self._expanded_bytes = 0

    def spend(self, size: int) -> None:
        self._expanded_bytes += size
        if self._expanded_bytes > limits.MAX_DECOMPRESSED_BYTES:
            raise LimitError(f"it expands past {limits.MAX_DECOMPRESSED_BYTES >> 30} GiB")
        allowed = limits.MAX_COMPRESSION_RATIO * self.read_bytes
        if self._expanded_bytes > max(allowed, limits.MIN_BYTES_FOR_RATIO):
            raise LimitError(f"it expands more than {limits.MAX_COMPRESSION_RATIO}-fold")


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /, max_length: int = ...) -> bytes: ...


_GZIP = partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP)
# The default window is too small for what `zstd --long=30` writes.
_MAX_WINDOW_LOG = limits.MAX_DECOMPRESSOR_BYTES.bit_length() - 1
_ZSTD = partial(
    zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
)
_DECOMPRESSORS: dict[bytes, Callable[[], _Decompressor]] = {
    b"\x1f\x8b": _GZIP,
    b"\x28\xb5\x2f\xfd": _ZSTD,
    b"\x50\x2a\x4d\x18": _ZSTD,
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\x00": partial(lzma.LZMADecompressor, memlimit=limits.MAX_DECOMPRESSOR_BYTES),
}
# bz2 reports bad data as an OSError.
_BAD_DATA: tuple[Any, ...] = (igzip_lib.IsalError, zstd.ZstdError, lzma.LZMAError, OSError)


def decompress_stream(stream: Stream, budget: ExpansionBudget, notes: Notes) -> Stream | None:
    """Returns the decompressed stream, or None if the stream is not compressed."""
    start = stream.peek(8)
    for magic, make_decompressor in _DECOMPRESSORS.items():
        if start.startswith(magic):
            pieces = _decompress_pieces(stream, make_decompressor, budget, notes)
            return Stream.of_pieces(stream.label, pieces)
    return None


def _decompress_pieces(
    stream: Stream,
    make_decompressor: Callable[[], _Decompressor],
    budget: ExpansionBudget,
    notes: Notes,
) -> Iterator[bytes]:
    decompressor = make_decompressor()
    consumed = 0
    while True:
        data = b""
        if decompressor.eof:
            # Parallel compressors write many members back to back; tapes add zeros.
            if not (data := (decompressor.unused_data or stream.read(PIECE_BYTES)).lstrip(b"\0")):
                return
            decompressor = make_decompressor()
        elif decompressor.needs_input:
            # An error loses the output of its call, so a small file is fed in small pieces.
            data = stream.read(min(max(64, consumed // 16), PIECE_BYTES))
            consumed += len(data)
        try:
            was_drained = decompressor.needs_input and not data
            piece = decompressor.decompress(data, PIECE_BYTES)
        except _BAD_DATA as error:
            # Neither xz nor zstd has a class of error for this.
            if "memory" in str(error).lower():
                raise LimitError(
                    "its compression's dictionary or window is over the limit of "
                    f"{limits.MAX_DECOMPRESSOR_BYTES >> 30} GiB of memory; decompress it first"
                ) from None
            problem = "is corrupt"
            break
        if was_drained and not piece:
            problem = "ends early"
            break
        budget.spend(len(piece))
        yield piece
    notes.warn("compression", f"the compressed data of {stream.label} {problem}; copy it again")


def decode_to_utf8(stream: Stream) -> Stream:
    """Removes a byte order mark and transcodes UTF-16, as Windows editors and shells write them."""
    start = stream.peek(3)
    if start == codecs.BOM_UTF8:
        stream.read(3)
    elif start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        texts = codecs.iterdecode(stream.pieces(), "utf-16", errors="replace")
        return Stream.of_pieces(stream.label, (text.encode() for text in texts))
    return stream
