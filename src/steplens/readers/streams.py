"""From a file to the documents in it, as byte streams that can be peeked into.

Compression and archives are recognized by content, and are unpacked while they are read.
"""

import bz2
import codecs
import copy
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any, Protocol, cast

from isal import igzip_lib

from steplens.core import limits
from steplens.core.errors import LimitError, SteplensError, os_reason
from steplens.core.notes import Notes, valid_utf8
from steplens.core.patterns import lazy_regex
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.fs.files import is_ignored

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Small enough to stay in the processor's cache between being made and being copied.
PIECE_BYTES = 256 * 1024

_GZIP = partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP)
# The default window is too small for what `zstd --long=30` writes.
_MAX_WINDOW_LOG = limits.MAX_DECOMPRESSOR_BYTES.bit_length() - 1
_ZSTD = partial(
    zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
)

_TAR_MAGIC_OFFSET = 257
_MAX_READS_AT_THE_END = 8
_MAX_NAME_CHARS = 1024
# LZMA expands 7,000-fold at the most.
_LZMA_READ_BYTES = 512
_BAD_ARCHIVE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
# What `zipfile` raises for passwords, unknown methods and mangled directories.
_UNSUPPORTED_ZIP = (RuntimeError, NotImplementedError, ValueError, OSError, OverflowError)


# The main table of an nsys-jax archive. Archives that were combined have a folder of that name.
BUNDLE_TABLE = lazy_regex(r"(|.*/)nvtx_gpu_proj_trace/trace\.parquet(?:/([^/]+))?")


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


class BundledStream(Stream):
    """A member of a zip that can be read only together with the other members."""

    def __init__(self, stream: Stream, name: str, members: Mapping[str, Callable[[], bytes]]):
        super().__init__(stream.label, stream.fill)
        self.name = name
        """Its own key in `members`."""
        self.members = members
        """For each member's name, a function that reads and decompresses it."""


@dataclass(frozen=True)
class Document:
    member: str
    """Its path in the archive, or "" if the file is not an archive."""
    stream: Stream
    notes: Notes
    """Collects the problems that are found while the stream is read."""
    path: Path | None = None
    """The file, if it holds the document with no compression or archive around it."""


def iter_documents(path: Path, on_read: Callable[[int], None], notes: Notes) -> Iterator[Document]:
    """Yields the documents in a file. Each can be read only until the next is requested.

    `on_read` gets the size of each read from the file, and `notes` gets any damage to an archive.
    """
    budget = ExpansionBudget()
    unpacker = _Unpacker(path.name, budget, notes)

    def count(size: int) -> None:
        budget.read_bytes += size
        on_read(size)

    with _translate_os_errors(), _CountedFile(path, count) as file:
        if file.read(4) == b"PK\x03\x04":
            yield from unpacker.unpack_zip(io.BufferedReader(file), "", 1)
        else:
            file.seek(0)
            stream = Stream(path.name, file.readinto)
            for document in unpacker.unpack(stream, "", 0, Notes()):
                yield replace(document, path=path) if document.stream is stream else document


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteplensError(f"it cannot be read ({os_reason(error)})") from error


class _CheckedTarInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """Translates what `tarfile` raises for chained extended headers or bad numbers in them."""
        try:
            return super().fromtarfile(archive)
        except (RecursionError, ValueError, IndexError, OverflowError):
            raise tarfile.ReadError("a header is damaged") from None


def _open_tar(stream: Stream) -> tarfile.TarFile:
    """Limits reads past the end, which `tarfile` repeats for as long as a member's size says."""
    ends = iter(range(_MAX_READS_AT_THE_END))

    def read(size: int) -> bytes:
        if not (data := stream.read(size)) and next(ends, None) is None:
            raise tarfile.ReadError("unexpected end of data")
        return data

    file: Any = SimpleNamespace(read=read)
    return tarfile.open(fileobj=file, mode="r|", bufsize=PIECE_BYTES, tarinfo=_CheckedTarInfo)


def _open_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    """Opens a member so that it expands in bounded pieces. `zipfile` does so only for deflate."""
    if entry.compress_type == zipfile.ZIP_BZIP2:
        # It comes out still compressed, as one more layer. That has checksums of its own.
        entry.compress_type = zipfile.ZIP_STORED
        entry.file_size = entry.compress_size
        del entry.CRC
    file: Any = archive.open(entry)
    if entry.compress_type == zipfile.ZIP_LZMA:
        file.MIN_READ_SIZE = _LZMA_READ_BYTES
        file.read1 = lambda size, read1=file.read1: read1(min(size, _LZMA_READ_BYTES))
    return cast(IO[bytes], file)


class _CountedFile(io.FileIO):
    def __init__(self, path: Path, count: Callable[[int], None]) -> None:
        super().__init__(path)
        self._count = count

    def readinto(self, buffer: Any) -> int:
        with _translate_os_errors():
            size = super().readinto(buffer) or 0
        self._count(size)
        return size


@dataclass(frozen=True)
class _Unpacker:
    file_name: str
    budget: ExpansionBudget
    archive_notes: Notes

    def unpack(self, stream: Stream, member: str, depth: int, notes: Notes) -> Iterator[Document]:
        if depth > limits.MAX_WRAPPING_DEPTH:
            raise LimitError(f"it is packed more than {limits.MAX_WRAPPING_DEPTH} layers deep")
        if inner := decompress_stream(stream, self.budget, notes):
            yield from self.unpack(inner, member, depth + 1, notes)
        elif stream.peek(_TAR_MAGIC_OFFSET + 5)[_TAR_MAGIC_OFFSET:] == b"ustar":
            yield from self._unpack_tar(stream, member, depth + 1)
            self.archive_notes.extend(notes.templates())
        elif stream.peek(4) == b"PK\x03\x04":
            # A zip's directory is at its end, and this stream cannot seek.
            yield from self.unpack_zip(io.BytesIO(stream.read_rest()), member, depth + 1)
        else:
            yield Document(member, stream, notes)

    def unpack_zip(self, file: IO[bytes], folder: str, depth: int) -> Iterator[Document]:
        try:
            archive = zipfile.ZipFile(file)
        except (*_BAD_ARCHIVE, *_UNSUPPORTED_ZIP):
            self._note_damage(folder, "the zip's directory is missing")
            return
        entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]

        def unpack_entry(entry: zipfile.ZipInfo) -> Iterator[Document]:
            extract = partial(_open_member, archive, copy.copy(entry))
            return self._unpack_member(folder, entry.filename, extract, depth)

        def read_entry(entry: zipfile.ZipInfo) -> bytes:
            return next((bytes(each.stream.read_rest()) for each in unpack_entry(entry)), b"")

        # Some of Windows's tools separate folders with backslashes.
        names = {entry: entry.filename.replace("\\", "/") for entry in entries}
        tables = [entry for entry in entries if BUNDLE_TABLE.fullmatch(names[entry])]
        members = {names[entry]: partial(read_entry, entry) for entry in entries if tables}
        for entry in tables or entries:
            for document in unpack_entry(entry):
                if tables:
                    stream = BundledStream(document.stream, names[entry], members)
                    document = replace(document, stream=stream)
                yield document

    def _unpack_tar(self, stream: Stream, folder: str, depth: int) -> Iterator[Document]:
        try:
            with _open_tar(stream) as archive:
                for entry in archive:
                    if entry.isfile():
                        extract = partial(archive.extractfile, entry)
                        yield from self._unpack_member(folder, entry.name, extract, depth)
        except _BAD_ARCHIVE as error:
            self._note_damage(folder, str(error))

    def _unpack_member(
        self, folder: str, name: str, extract: Callable[[], Any], depth: int
    ) -> Iterator[Document]:
        name = valid_utf8(name[-_MAX_NAME_CHARS:]).replace("\\", "/")
        parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")]
        if parts and not any(map(is_ignored, parts)):
            member = PurePosixPath(folder, *parts).as_posix()
            pieces = self._read_member(member, extract)
            stream = Stream.of_pieces(f"{self.file_name}/{member}", pieces)
            yield from self.unpack(stream, member, depth, Notes())

    def _read_member(self, member: str, extract: Callable[[], Any]) -> Iterator[bytes]:
        try:
            with extract() as file:
                # An error loses the piece that it hits, so the first ones are small.
                size = 1024
                while piece := file.read1(size):
                    self.budget.spend(len(piece))
                    yield piece
                    size = min(size + size // 8, PIECE_BYTES)
        except (*_BAD_ARCHIVE, *_UNSUPPORTED_ZIP) as error:
            self._note_damage(member, "it needs a password" if "password" in str(error) else error)
        except MemoryError:
            self._note_damage(member, "its dictionary does not fit in memory")

    def _note_damage(self, member: str, cause: object) -> None:
        where = f"{self.file_name}/{member}" if member else self.file_name
        self.archive_notes.warn(
            "archive", f"cannot unpack all of {where} ({cause}); copy it again or unpack it first"
        )
