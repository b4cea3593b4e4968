"""Opens an Nsight export, whose tables are all optional and may be damaged, and reads columns."""

import re
import shlex
import shutil
import sqlite3
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from steplens.core.arrays import NONE, Ints
from steplens.core.errors import NotATraceError, SteplensError, os_reason
from steplens.core.notes import Notes
from steplens.readers.reader import ReaderInput
from steplens.readers.unsupported import refuse_unsupported_tables

_FETCH_ROWS = 256
_SQLITE_MAGIC = b"SQLite format 3\0"
_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
REPORT_SUFFIXES = (".nsys-rep", ".qdrep")


def _is_truncated(path: Path) -> bool:
    """Checks the file's size, because SQLite silently reads the missing part of a page as zeros."""
    with path.open("rb") as file:
        page_bytes, pages = struct.unpack(">16xH10xI", file.read(32))
    return bool(path.stat().st_size < pages * (65536 if page_bytes == 1 else page_bytes))


class Database:
    def __init__(self, path: Path, connection: sqlite3.Connection, notes: Notes) -> None:
        self._notes = notes
        self.is_damaged = False
        self._connection = connection
        connection.text_factory = lambda data: data.decode(errors="replace")
        try:
            # This is SQLite's way to read on in a file that is shorter than its header says.
            connection.execute("pragma writable_schema = on")
            connection.execute("pragma trusted_schema = off")
            listed = "select name from sqlite_master where type = 'table' and rootpage > 0"
            self.tables = sorted(str(name) for (name,) in connection.execute(listed))
        except (sqlite3.Error, UnicodeError):
            raise SteplensError("it is a damaged SQLite file; copy or export it again") from None
        refuse_unsupported_tables(self.tables)
        if not any(name.startswith(("CUPTI_", "NVTX_", "StringIds")) for name in self.tables):
            raise NotATraceError("it is a database, but no export of Nsight Systems")
        if _is_truncated(path):
            self._note_damage("the export")

    def _note_damage(self, where: str) -> None:
        self.is_damaged = True
        self._notes.warn(
            "truncated",
            f"{where} is truncated or damaged; the rows before that were read. Copy or export it "
            "again for the rest",
        )

    def table(self, name: str) -> str | None:
        """The table of this name, to which later versions add a suffix, as in `NVTX_EVENTS_V2`."""
        found = [t for t in self.tables if re.fullmatch(rf"{name}(_V\d+)?", t) and t.isidentifier()]
        return found[-1] if found else None

    def rows(self, name: str, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Yields as many rows as can be read. A column that this version lacks is null."""
        if not (table := self.table(name)):
            return
        try:
            present = {row[1] for row in self._connection.execute(f"pragma table_info({table})")}
            chosen = ", ".join(f'"{each}"' if each in present else "null" for each in columns)
            cursor = self._connection.execute(f"select {chosen} from {table}")
            while rows := cursor.fetchmany(_FETCH_ROWS):
                yield from rows
        except (sqlite3.Error, UnicodeError):
            if not self.is_damaged:
                self._note_damage(f"the table {table}")

    def columns(self, name: str, columns: Sequence[str]) -> dict[str, Ints]:
        """Reads integer columns. Any other value becomes `NONE`."""
        cells = (c if type(c) is int else NONE for row in self.rows(name, columns) for c in row)
        table = np.fromiter(cells, np.int64).reshape(-1, len(columns))
        return dict(zip(columns, table.T, strict=True))


def is_nsight_file(head: bytes, name: str) -> bool:
    is_named_report = name.endswith(REPORT_SUFFIXES) and bool(head)
    return is_named_report or head.startswith((_SQLITE_MAGIC, _REPORT_MAGIC))


def connect(path: Path) -> sqlite3.Connection:
    # `immutable` takes no lock and writes no journal, so the folder may be read-only.
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)


@contextmanager
def as_database(source: ReaderInput) -> Iterator[Path]:
    """The document as an SQLite file on disk. A report is first exported with `nsys`."""
    is_database = source.stream.peek(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC
    if source.path and is_database:
        yield source.path
        return
    with tempfile.TemporaryDirectory(prefix="steplens-") as scratch:
        path = source.path or Path(scratch, "unpacked" if is_database else "unpacked.nsys-rep")
        try:
            if not source.path:
                with path.open("wb") as file:
                    file.writelines(source.stream.pieces())
        except OSError as error:
            raise SteplensError(f"it cannot be unpacked ({os_reason(error)}); set TMPDIR") from None
        if not is_database:
            shown = source.path or Path(PurePosixPath(source.stream.label).name)
            _export_report(path, shown, exported := Path(scratch, "export.sqlite"))
            path = exported
        yield path


def _export_report(report: Path, shown_as: Path, output: Path) -> None:
    """Runs `nsys`, the only reader of a `.nsys-rep`. Messages call the report `shown_as`."""
    command_line = shlex.join(_command("nsys", shown_as, shown_as.with_suffix(".sqlite")))
    if not (tool := shutil.which("nsys")):
        raise SteplensError(
            f"it is an Nsight report, and nsys is not installed here; run `{command_line}` where "
            "it is, and pass the result"
        )
    try:
        command = _command(tool, report.absolute(), output)
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise SteplensError(
            f"nsys cannot be run ({os_reason(error)}); try `{command_line}`"
        ) from None
    if result.returncode or not output.exists():
        printed = (result.stderr or result.stdout).decode(errors="replace")
        last_line = printed.strip().rpartition("\n")[2]
        raise SteplensError(f"nsys could not export it ({last_line[:200]}); try `{command_line}`")


def _command(tool: str, report: Path, output: Path) -> list[str]:
    return [tool, "export", "--type", "sqlite", "--output", str(output), str(report)]
