"""A span as a seekable file, for parsers and for data that must be decoded from its start."""

import gzip
import io
import sys
import zlib
from collections.abc import Mapping
from typing import IO, Any, cast

from steplens.checkpoint._errors import DamageError
from steplens.checkpoint._model import Span
from steplens.checkpoint._storage import BaseFolder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAX_DECODE_BYTES = 1 << 20


class SpanFile(io.RawIOBase):
    """The stored bytes of a span as a file. Reads inside `ahead`, by file offset, cost nothing."""

    def __init__(self, folder: BaseFolder, span: Span, ahead: Mapping[int, bytes] | None = None):
        self._folder = folder
        self._span = span
        self._at = 0
        self._ahead = {span.start: span.inline} if span.inline is not None else ahead or {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._span.length)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        start = min(self._span.start + self._at, self._span.stop)
        stop = self._span.stop if size < 0 else min(start + size, self._span.stop)
        self._at += stop - start
        for base, data in self._ahead.items():
            if base <= start and stop <= base + len(data):
                return data[start - base : stop - base]
        return self._folder.read(self._span.file, start, stop) if start < stop else b""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class SpanDecoder:
    """The decompressed bytes of a span, in bounded memory. Seeking back starts it again."""

    def __init__(self, folder: BaseFolder, span: Span) -> None:
        self._where = folder.where(span.file)
        self.file = cast(IO[bytes], SpanFile(folder, span))
        if span.codec:
            buffered = io.BufferedReader(SpanFile(folder, span), min(32 * folder.gap, 1 << 20))
            self.file = cast(IO[bytes], (zstd if span.codec == "zstd" else gzip).open(buffered))

    def read_into(self, start: int, buffer: memoryview) -> None:
        try:
            self.file.seek(start)
            for at in range(0, len(buffer), _MAX_DECODE_BYTES):
                part = buffer[at : at + _MAX_DECODE_BYTES]
                part[:] = self.file.read(len(part))
        except (zstd.ZstdError, zlib.error, gzip.BadGzipFile, EOFError, ValueError):
            raise self._damage() from None

    def length(self) -> int:
        try:
            return self.file.seek(0, io.SEEK_END)
        except (zstd.ZstdError, zlib.error, gzip.BadGzipFile, EOFError):
            raise self._damage() from None

    def whole(self) -> bytes:
        data = bytearray(self.length())
        self.read_into(0, memoryview(data))
        return bytes(data)

    def _damage(self) -> DamageError:
        return DamageError(f"{self._where} has a chunk that is short or damaged; copy it again")
