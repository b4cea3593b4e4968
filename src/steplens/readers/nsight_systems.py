"""Reads an SQLite export of Nsight Systems into one capture for each process.

All of its tables are optional and may be damaged. A report is exported first, with `nsys`.
"""

import re
import shlex
import shutil
import sqlite3
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from steplens.core.arrays import NONE, Ints, group_ids, split_by
from steplens.core.errors import NotATraceError, SteplensError, os_reason
from steplens.core.notes import Notes, format_list
from steplens.readers.builder.arguments import Arg
from steplens.readers.builder.capture import (
    CaptureBuilder,
    EventType,
    RawCapture,
    TrackId,
    sparse_values,
)
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.readers.reader import Reader, ReaderInput
from steplens.readers.scan.fields import inner_json
from steplens.readers.unsupported import refuse_unsupported_tables
from steplens.store.schema import Kind
from steplens.taxonomy.events import is_nvtx_op
from steplens.taxonomy.steps import NVTX_STEP

_FETCH_ROWS = 256
_SQLITE_MAGIC = b"SQLite format 3\0"
_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
REPORT_SUFFIXES = (".nsys-rep", ".qdrep")

FORMAT = "nsight"
_CUPTI = "CUPTI_ACTIVITY_KIND_"
_CALL_TABLES = ("RUNTIME", "DRIVER")
# `CUDA_EVENT` holds no work, so leaving it out deserves no note.
_DEVICE_TABLES = ("KERNEL", "GRAPH_TRACE", "MEMCPY", "MEMSET", "SYNCHRONIZATION", "CUDA_EVENT")
_ID_BITS = 24
_ID_MASK = (1 << _ID_BITS) - 1
_VERSION = re.compile(r"(_v\d+|_pt[sd][zs]){1,4}$")
# By CUPTI's `copyKind`. The last three are those of unified memory.
_COPY_KINDS = "HtoD DtoH HtoA AtoH AtoA AtoD DtoA DtoD HtoH PtoP HtoD DtoH DtoD"
_DIRECTIONS = dict(enumerate(_COPY_KINDS.split(), 1))
_MEMORY = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device", "Managed")))
_NO_EVENTS = "has no CUDA or NVTX events; record with nsys profile --trace=cuda,nvtx"
_KERNEL_COLUMNS = (
    *("demangledName", "shortName", "registersPerThread"),
    *("staticSharedMemory", "dynamicSharedMemory"),
    *(f"{part}{axis}" for part in ("grid", "block") for axis in "XYZ"),
)
# In the order of the fields of `DeviceProperties`.
_GPU_COLUMNS = ("name", "totalMemory", "computeMajor", "computeMinor", "smCount")
# The values of `eventType` in the NVTX table.
_MARKS = (34, 65)
_RANGES = (59, 60, 70, 71)
_NUMBERS = re.compile(r", (stashed seq|seq|op_id) = (-?\d{1,18})")
_LISTS = re.compile(r", (sizes|input_op_ids) = ")
_Columns = dict[str, Ints]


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


@dataclass
class _ExportReader:
    database: Database
    strings: dict[int, str]
    processes: dict[int, CaptureBuilder] = field(default_factory=dict)
    entries: Counter[int] = field(default_factory=Counter)
    devices: dict[int, set[int]] = field(default_factory=dict)

    def add(
        self,
        process: Ints,
        track: tuple[Ints, Ints],
        columns: _Columns,
        type_index: Ints,
        types: list[EventType],
        lifted: dict[str, str],
    ) -> None:
        """Adds events to their processes' tracks. `lifted` maps each argument to its column."""
        lane, _ = group_ids(process, *track)
        for rows in split_by(np.arange(len(lane)), lane):
            builder = self.processes.setdefault(int(process[rows[0]]), CaptureBuilder(FORMAT))
            used, lane_types = np.unique(type_index[rows], return_inverse=True)
            values = {key: columns[name][rows] for key, name in lifted.items()}
            start = columns["start"][rows].clip(-(2**61), 2**61)
            builder.add_columns(
                TrackId(track[0][rows[0]], track[1][rows[0]]),
                start,
                columns["end"][rows].clip(-(2**61), 2**61) - start,
                [types[code] for code in used.tolist()],
                lane_types,
                sparse_values(values, null=NONE),
            )
            self.entries[int(process[rows[0]])] += len(rows)

    def add_on_host(
        self, columns: _Columns, type_index: Ints, types: list[EventType], lifted: dict[str, str]
    ) -> None:
        process, thread = np.divmod(columns["globalTid"], 1 << _ID_BITS)
        self.add(process, (process & _ID_MASK, thread), columns, type_index, types, lifted)

    def add_on_device(
        self, table: str, shared: tuple[str, ...], make_type: Callable[..., EventType]
    ) -> None:
        """Adds a table of device events, with a type for each distinct row of `shared`."""
        per_event = ("start", "end", "globalPid", "deviceId", "streamId", "correlationId")
        columns = self.database.columns(_CUPTI + table, (*per_event, *shared))
        codes, firsts = group_ids(*(columns[name] for name in shared))
        examples = zip(*(columns[name][firsts].tolist() for name in shared), strict=True)
        types = [make_type(*example) for example in examples]
        process = columns["globalPid"] >> _ID_BITS
        track = (columns["deviceId"], columns["streamId"])
        self.add(process, track, columns, codes, types, {Arg.CORRELATION: "correlationId"})
        for first in group_ids(process, columns["deviceId"])[1].tolist():
            self.devices.setdefault(int(process[first]), set()).add(int(track[0][first]))

    def kernel_type(self, full: int, short: int, registers: int, *sizes: int) -> EventType:
        args: dict[str, Any] = {Arg.REGISTERS: registers} if registers >= 0 else {}
        if min(sizes[2:]) > 0:
            args |= {Arg.SHARED_MEMORY: sum(sizes[:2]), Arg.GRID: sizes[2:5], Arg.BLOCK: sizes[5:]}
        name = self.strings.get(full) or self.strings.get(short, "unnamed")
        return EventType(Kind.KERNEL, name, args)


def _copy_type(size: int, kind: int, source: int, target: int) -> EventType:
    name = f"Memcpy {_DIRECTIONS.get(kind, '')}".strip()
    if source in _MEMORY and target in _MEMORY:
        name += f" ({_MEMORY[source]} -> {_MEMORY[target]})"
    return EventType(Kind.COPY, name, {Arg.BYTES_MOVED: size} if size >= 0 else None)


def _graph_type(graph: int) -> EventType:
    return EventType(Kind.KERNEL, f"Graph {graph}")


def _sync_type(sync: int) -> EventType:
    return EventType(Kind.SYNC, "Sync", {"type": sync})


def _memset_type(size: int) -> EventType:
    return EventType(Kind.MEMSET, "Memset", {Arg.BYTES_MOVED: size} if size >= 0 else None)


def read_export(source: ReaderInput) -> Iterator[RawCapture]:
    """Yields the capture of each process, those with devices first."""
    notes = source.notes
    with as_database(source) as path, closing(connect(path)) as connection:
        database = Database(path, connection, notes)
        # The rest of this table holds the environment, so only what events name is ever used.
        strings = {k: str(text) for k, text in database.rows("StringIds", ("id", "value"))}
        export = _ExportReader(database, strings)
        for table in _CALL_TABLES:
            _add_calls(export, table)
        ranges, types = _read_ranges(database, strings)
        lifted: dict[str, str] = {Arg.EXTERNAL_ID: "op_id", Arg.SEQUENCE: "seq"}
        export.add_on_host(ranges, ranges["type"], types, lifted)
        export.add_on_device("KERNEL", _KERNEL_COLUMNS, export.kernel_type)
        export.add_on_device("MEMCPY", ("bytes", "copyKind", "srcKind", "dstKind"), _copy_type)
        export.add_on_device("GRAPH_TRACE", ("graphId",), _graph_type)
        export.add_on_device("MEMSET", ("bytes",), _memset_type)
        # What `syncType` means changes between versions. The call that it belongs to says it.
        export.add_on_device("SYNCHRONIZATION", ("syncType",), _sync_type)
        metadata = _read_metadata(export)
        _name_threads(export)
        _note_unread(database, notes)
    if not export.processes:
        cause = "is cut short or damaged; copy it again" if database.is_damaged else _NO_EVENTS
        raise SteplensError(f"it is an Nsight export that {cause}")
    # Launchers and loader workers are in it too. They have no device, and come last.
    working = sorted(export.devices, key=lambda p: (sorted(export.devices[p]), p))
    processes = [*working, *sorted(export.processes.keys() - export.devices.keys())]
    # The ranks' entries add up to the file's.
    for process in processes[len(working) :] if working else ():
        export.entries[working[0]] += export.entries[process]
    for number, process in enumerate(processes):
        is_only = number == 0 and len(working or processes) == 1
        name = "" if is_only else f"process{number}-pid{process & _ID_MASK}"
        builder = export.processes.pop(process)
        yield builder.finish(metadata[process], export.entries[process], database.is_damaged, name)


READER = Reader(FORMAT, is_nsight_file, read_export)


def _add_calls(export: _ExportReader, table: str) -> None:
    names = ("start", "end", "globalTid", "correlationId", "nameId")
    columns = export.database.columns(_CUPTI + table, names)
    ids, type_index = np.unique(columns["nameId"], return_inverse=True)
    call_names = (_VERSION.sub("", export.strings.get(each, "unnamed")) for each in ids.tolist())
    types = [EventType(Kind.RUNTIME, name) for name in call_names]
    export.add_on_host(columns, type_index, types, {Arg.CORRELATION: "correlationId"})


def _read_metadata(export: _ExportReader) -> dict[int, CaptureMetadata]:
    database = export.database
    gpus = {row[0]: row[1:] for row in database.rows("TARGET_INFO_GPU", ("id", *_GPU_COLUMNS))}
    # CUDA_VISIBLE_DEVICES gives each process its own numbering.
    visible = list(database.rows("TARGET_INFO_CUDA_DEVICE", ("pid", "cudaId", "gpuId")))
    starts = database.columns("TARGET_INFO_SESSION_START_TIME", ("utcEpochNs",))["utcEpochNs"]
    base_ns = int(starts[:1].max(initial=0))
    metadata = {}
    for process in export.processes:
        mapping = {cuda: gpu for pid, cuda, gpu in visible if pid == process & _ID_MASK}
        numbers = mapping or {number: number for number in gpus}
        known = [DeviceProperties(cuda, *gpus[gpu]) for cuda, gpu in numbers.items() if gpu in gpus]
        metadata[process] = CaptureMetadata(base_ns, accelerators=known)
    return metadata


def _name_threads(export: _ExportReader) -> None:
    for thread, name in export.database.rows("ThreadNames", ("globalTid", "nameId")):
        if type(thread) is int and (builder := export.processes.get(thread >> _ID_BITS)):
            track = TrackId((thread >> _ID_BITS) & _ID_MASK, thread & _ID_MASK)
            builder.name_track(track, export.strings.get(name))


def _note_unread(database: Database, notes: Notes) -> None:
    read = {database.table(_CUPTI + name) for name in (*_CALL_TABLES, *_DEVICE_TABLES)}
    others = [
        t for t in database.tables if t.startswith((_CUPTI, "OSRT_API", "MPI_")) and t not in read
    ]
    if filled := [name for name in others if next(database.rows(re.escape(name), ["start"]), None)]:
        notes.info("unread_tables", f"these tables are not read: {format_list(filled)}")
    if next(database.rows(f"{_CUPTI}GRAPH_TRACE", ["start"]), None):
        notes.info(
            "whole_graphs",
            "each CUDA graph counts as one kernel; to see into them, record with "
            "--cuda-graph-trace=node",
        )


def _read_ranges(database: Database, strings: dict[int, str]) -> tuple[_Columns, list[EventType]]:
    """Reads NVTX ranges and marks, and splits off what PyTorch appends to their names."""
    types: dict[tuple[str, bool, bool], int] = {}
    cells: list[int] = []
    columns = ("start", "end", "eventType", "globalTid", "text", "textId")
    for start, end, kind, thread, text, text_id in database.rows("NVTX_EVENTS", columns):
        is_range = type(end) is int and kind not in _MARKS
        if type(start) is not int or kind not in (*_MARKS, *_RANGES, None):
            continue
        head, *rest = _NUMBERS.split(text if type(text) is str else strings.get(text_id, ""))
        numbers = dict(zip(rest[::3], rest[1::3], strict=True))
        key = (head + "".join(rest[2::3]), bool(numbers), is_range)
        cells += (start, end if is_range else start, thread if type(thread) is int else NONE)
        cells.append(types.setdefault(key, len(types)))
        cells += (int(numbers.get("op_id", NONE)), int(numbers.get("seq", NONE)))
    table = np.array(cells, np.int64).reshape(-1, 6).T
    names = ("start", "end", "globalTid", "type", "op_id", "seq")
    return dict(zip(names, table, strict=True)), [_range_type(*key) for key in types]


def _range_type(text: str, is_numbered: bool, is_range: bool) -> EventType:
    name, *rest = _LISTS.split(text)
    sizes = inner_json(dict(zip(rest[::2], rest[1::2], strict=True)).get("sizes", ""))
    args: dict[str, Any] = {} if sizes is None else {Arg.SHAPES: sizes}
    if not is_range:
        return EventType(Kind.INSTANT, name, args, category="nvtx")
    if NVTX_STEP.fullmatch(name):
        return EventType(Kind.STEP, name, args)
    return EventType(Kind.OP if is_nvtx_op(name, is_numbered) else Kind.ANNOTATION, name, args)
