"""Reads one file, whatever it is wrapped in, into captures and notes."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from steplens.core.errors import LimitError, NotATraceError, SteplensError
from steplens.core.notes import Note, Notes
from steplens.ingest.candidates import Candidate
from steplens.readers.chrome.preview import preview
from steplens.readers.formats import is_other_format, read_document
from steplens.readers.rules import Rules
from steplens.readers.unsupported import is_unsupported, refuse_unsupported
from steplens.readers.unwrap import documents
from steplens.store.capture import Capture, ProcessInfo
from steplens.store.manifest import MANIFEST_NAME

_PEEK_BYTES = 64 * 1024
# A file that is named like a trace and is none deserves a warning; a log beside it does not.
_TRACE_NAME = re.compile(
    r"(trace|rank|worker)[^/]{0,255}\.json(\.\w+)?$|\.json\.(gz|zst)$|\.(xplane|paddle_trace)\.pb",
    re.IGNORECASE,
)


def read_file(
    path: Path, rules: Rules, threads: int, on_read: Callable[[int], None]
) -> Iterator[Capture | Note]:
    """Raises if the file gives nothing, with a cause that reads on from its name."""
    notes = Notes()
    found = False
    for document in documents(path, on_read, notes):
        if PurePosixPath(document.member).name == MANIFEST_NAME:
            notes.warn(
                "packed_run", f"{path.name} holds a saved run; unpack it and pass the folder"
            )
            continue
        try:
            yield from read_document(document, rules, threads)
            found = True
        except SteplensError as error:
            damage = next(iter(document.notes.worded()), None)
            if damage and damage.kind == "compression" and not isinstance(error, LimitError):
                error = SteplensError("its compressed data is cut short or corrupt; copy it again")
            if not document.member:
                raise error from None
            notes.extend([left_out(document.stream.label, error)])
    if not found:
        problems = [note.message for note in notes.worded() if note.level == "warning"]
        if problems:
            raise SteplensError(problems[0])
        if unsupported := [note.message for note in notes.worded() if is_unsupported(note.message)]:
            raise NotATraceError(unsupported[0].removeprefix("passed over "))
        raise NotATraceError("it is an archive with no trace in it")
    yield from notes.templates()


def left_out(name: str, error: SteplensError) -> Note:
    """The note for one bad file among others."""
    if isinstance(error, NotATraceError) and (
        is_unsupported(error) or not _TRACE_NAME.search(name)
    ):
        return Note("other_file", f"passed over {name}: {error}", level="info")
    return Note("bad_file", f"left out {name}: {error}")


def preview_file(path: Path, location: PurePosixPath) -> Candidate | None:
    """Which rank and time a plain trace file has, if its first bytes tell."""
    try:
        for document in documents(path, lambda _: None, Notes()):
            if document.member or is_other_format(document.stream):
                break
            refuse_unsupported(document.stream.peek(_PEEK_BYTES), document.stream.label)
            if found := preview(document.stream):
                header, time_ns, pid = found
                process = ProcessInfo(pid)
                return Candidate(location, header.rank, header.world_size, time_ns, process=process)
            break
    except NotATraceError:
        raise
    except SteplensError:
        pass  # the full read will report it
    return None
