"""What a file's first bytes say about it, so that a checkpoint is not fetched to find out."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from steplens.core.errors import NotATraceError, SteplensError
from steplens.core.notes import Notes
from steplens.ingest.read import preview_file
from steplens.readers.chrome.header import HEADER_KEYS, Header
from steplens.readers.formats import is_other_format
from steplens.readers.scan.document import known_members, open_array
from steplens.readers.streams import Stream, as_utf8
from steplens.readers.unsupported import refuse_unsupported
from steplens.readers.unwrap import documents

HEAD_BYTES = 64 * 1024
_ZIP_NAME_AT = 30
# `torch.save`, and so each piece of a DCP shard, and NumPy's `savez`.
_TENSORS = re.compile(rb"[^\0]*?(/data\.pkl|\.npy|\.weights\.h5)$")
_MAY_BE_TRACE = re.compile(rb"\.(json|pb|sqlite|pickle|nsys-rep)(\.\w+)?$")
_SECOND_LINE = re.compile(rb"\s*\{.*\}\r?\n\{")


@dataclass(frozen=True)
class Glance:
    kind: Literal["trace", "other", "archive", "json"]
    """An archive or JSON shows no trace so far, but may hold one further on."""
    reason: str = ""
    """Why it is some other file."""
    preview: tuple[int | None, int | None, int, int | None] | None = None
    """Its rank, world size, time and pid. The time is 0 if only the file's end can tell."""


def glance_at(head: Path, is_whole: bool) -> Glance:
    """`head` has the file's name, and its first bytes."""
    with head.open("rb") as file:
        start = file.read(1024)
    if start.startswith(b"PK\x03\x04"):
        # Its directory is at its end, but its first member's name is here.
        name = start[_ZIP_NAME_AT:][: int.from_bytes(start[26:28], "little")]
        if _TENSORS.match(name):
            return Glance("other", "it is an archive with no trace in it")
        return Glance("trace" if _MAY_BE_TRACE.search(name) else "archive")
    found = Glance("archive")
    try:
        for document in documents(head, lambda _: None, Notes()):
            found = _of_stream(document.stream, is_whole)
            if not document.member:
                break
            if found.kind == "trace":
                return Glance("trace")
            found = Glance("archive")
    except SteplensError:
        return Glance("trace")  # the full read will report it
    if found.preview and (seen := preview_file(head, PurePosixPath())):
        return Glance("trace", preview=(seen.rank, seen.world_size, seen.time_ns, seen.process.pid))
    return found


def _of_stream(stream: Stream, is_whole: bool) -> Glance:
    if is_other_format(stream) or is_other_format(stream := as_utf8(stream)):
        return Glance("trace")
    start = stream.peek(HEAD_BYTES)
    if start.startswith(b"PK\x03\x04"):
        return Glance("archive")
    try:
        refuse_unsupported(start, stream.label)
    except NotATraceError as error:
        return Glance("other", str(error))
    try:
        header = Header(known_members(open_array(stream).before, b"", HEADER_KEYS))
    except NotATraceError as error:
        # bzip2 gives nothing until it has a whole block.
        is_open = start.lstrip()[:1] in (b"{", b"") and not _SECOND_LINE.match(start)
        return Glance("json") if is_open and not is_whole else Glance("other", str(error))
    is_ranked = header.rank is not None
    return Glance("trace", preview=(header.rank, header.world_size, 0, None) if is_ranked else None)
