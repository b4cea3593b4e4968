"""What a file's first bytes say about it, so that it need not be parsed or downloaded.

Answers are cached, and the readers are imported only for one that is not.
"""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, TypeAlias

import msgspec

from steplens.core import limits
from steplens.core.errors import NotATraceError, SteplensError, UnsupportedFormatError
from steplens.core.notes import Notes, valid_utf8
from steplens.core.patterns import lazy_regex
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.fs.failures import ObjectError
from steplens.fs.files import read_if_small
from steplens.fs.url import Location, Url
from steplens.ingest.captures import CaptureMeta
from steplens.ingest.object_cache import object_entry, read_cached
from steplens.store.cache import Cache
from steplens.store.capture import ProcessInfo

if TYPE_CHECKING:
    from steplens.readers.streams import Stream

HEAD_BYTES = 64 * 1024
# A larger archive is downloaded only if its name or its first bytes suggest a trace.
_MAX_UNKNOWN_ARCHIVE_BYTES = 64 << 20
_ZIP_NAME_AT = 30
# `torch.save`, and so each piece of a DCP shard, and NumPy's `savez`.
_TENSORS = lazy_regex(rb"[^\0]*?(/data\.pkl|\.npy|\.weights\.h5)$")
_MAY_BE_TRACE = lazy_regex(
    rb"\.(json|pb|sqlite|pickle|nsys-rep|db|rpd|pftrace|perfetto-trace)(\.\w+)?$"
)
_SECOND_LINE = lazy_regex(rb"\s*\{.*\}\r?\n\{")

_Identity: TypeAlias = tuple[int | None, int | None, int, int | None]
"""A trace's rank, world size, time in ns and pid. The time is 0 if only the file's end can tell."""


@dataclass(frozen=True)
class Sniff:
    """What the first bytes of a file show it to be."""

    kind: Literal["trace", "other", "archive", "json"]
    """An archive or JSON shows no trace so far, but may hold one further on."""
    reason: str = ""
    """Why it is no trace."""
    is_unsupported: bool = False
    identity: _Identity | None = None

    @classmethod
    def of_error(cls, error: NotATraceError) -> Self:
        return cls("other", valid_utf8(str(error)), isinstance(error, UnsupportedFormatError))

    def to_error(self) -> NotATraceError:
        return (UnsupportedFormatError if self.is_unsupported else NotATraceError)(self.reason)


def preview(
    file: Location, name: PurePosixPath, cache: Cache
) -> CaptureMeta | NotATraceError | None:
    """Returns a trace's rank and time, or why it is no trace, or None if only parsing can tell."""
    try:
        found = _sniff_file(file, cache) if isinstance(file, Path) else sniff_object(file, cache)
    except (OSError, ObjectError):
        return None  # parsing will report it
    if found.kind == "other" or (isinstance(file, Url) and is_bulk_archive(file, found)):
        return found.to_error()
    identity = found.identity
    return identity and CaptureMeta(name, *identity[:3], process=ProcessInfo(identity[3]))


def _sniff_file(path: Path, cache: Cache) -> Sniff:
    def sniff() -> bytes:
        try:
            return msgspec.json.encode(Sniff("trace", identity=_identify(path)))
        except NotATraceError as error:
            return msgspec.json.encode(Sniff.of_error(error))

    data = cache.get_or_compute(cache.entry(path, "sniff"), sniff)
    return msgspec.json.decode(data, type=Sniff)


def read_unless_trace(file: Location, max_bytes: int) -> bytes:
    """Returns the content of a small file, such as a baseline, but downloads no trace for it."""

    def read(listed: Location) -> bytes:
        if isinstance(listed, Path):
            return listed.read_bytes()
        cache = Cache()
        return read_cached(cache, listed) if sniff_object(listed, cache).kind == "other" else b""

    return read_if_small(file, max_bytes, read) or b""


def sniff_object(url: Url, cache: Cache) -> Sniff:
    """Downloads as much of an object's start as it takes to tell, and caches the answer."""
    from steplens.fs import stores

    def sniff() -> bytes:
        length = HEAD_BYTES
        while True:
            data = stores.read_head(url, length)
            is_whole = len(data) < length or length == url.size
            with cache.scratch() as folder:
                (head := stores.download_path(folder, url)).write_bytes(data)
                found = sniff_head(head, is_whole or length >= limits.MAX_METADATA_BYTES)
            if found.kind != "json":
                stores.require_unchanged(url)
                return msgspec.msgpack.encode(found)
            length *= 32

    data = cache.get_or_compute(object_entry(cache, "sniff", url), sniff)
    return msgspec.msgpack.decode(data, type=Sniff)


def is_bulk_archive(url: Url, found: Sniff) -> bool:
    """Whether it is a large archive that merely shares the prefix, such as a data set's shard."""
    is_meant = not url.parts or re.search("trace|prof", url.name, re.IGNORECASE)
    return found.kind == "archive" and not is_meant and url.size > _MAX_UNKNOWN_ARCHIVE_BYTES


def sniff_head(head: Path, is_whole: bool) -> Sniff:
    """Sniffs a local file that has an object's name and its first bytes."""
    from steplens.readers.streams import iter_documents

    with head.open("rb") as file:
        start = file.read(1024)
    if start.startswith(b"PK\x03\x04"):
        # A zip's directory is at its end, but its first member's name is here.
        name = start[_ZIP_NAME_AT:][: int.from_bytes(start[26:28], "little")]
        if _TENSORS.match(name):
            return Sniff("other", "it is an archive with no trace in it")
        return Sniff("trace" if _MAY_BE_TRACE.search(name) else "archive")
    try:
        for document in iter_documents(head, lambda _: None, Notes()):
            found = _sniff_stream(document.stream, is_whole)
            if not document.member:
                break
            if found.kind == "trace":
                return Sniff("trace")
        else:
            return Sniff("archive")
    except SteplensError:
        return Sniff("trace")  # parsing will report it
    return replace(found, identity=found.identity and (_identify(head) or found.identity))


def _sniff_stream(stream: "Stream", is_whole: bool) -> Sniff:
    from steplens.readers.chrome.reader import HEADER_KEYS, parse_header
    from steplens.readers.registry import is_other_format
    from steplens.readers.scan.trace import decode_members, open_array
    from steplens.readers.streams import decode_to_utf8
    from steplens.readers.unsupported import refuse_unsupported

    if is_other_format(stream) or is_other_format(stream := decode_to_utf8(stream)):
        return Sniff("trace")
    start = stream.peek(HEAD_BYTES)
    if start.startswith(b"PK\x03\x04"):
        return Sniff("archive")
    try:
        refuse_unsupported(start, stream.label)
    except NotATraceError as error:
        return Sniff.of_error(error)
    try:
        header = parse_header(decode_members(open_array(stream).before, b"", HEADER_KEYS))
    except NotATraceError as error:
        # bzip2 gives nothing until it has a whole block.
        is_open = start.lstrip()[:1] in (b"{", b"") and not _SECOND_LINE.match(start)
        return Sniff("json") if is_open and not is_whole else Sniff.of_error(error)
    has_rank = header.rank is not None
    return Sniff("trace", identity=(header.rank, header.world_size, 0, None) if has_rank else None)


def _identify(path: Path) -> _Identity | None:
    """Reads the start of a plain trace file. Raises only if the file is no trace."""
    from steplens.readers.chrome.reader import preview as preview_stream
    from steplens.readers.registry import is_other_format
    from steplens.readers.streams import iter_documents
    from steplens.readers.unsupported import refuse_unsupported

    try:
        for document in iter_documents(path, lambda _: None, Notes()):
            if document.member or is_other_format(document.stream):
                break
            refuse_unsupported(document.stream.peek(HEAD_BYTES), document.stream.label)
            if found := preview_stream(document.stream):
                header, time_ns, pid = found
                return header.rank, header.world_size, time_ns, pid
            break
    except NotATraceError:
        raise
    except SteplensError:
        pass  # parsing will report it
    return None
