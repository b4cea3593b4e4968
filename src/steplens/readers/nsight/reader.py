"""Reads an Nsight Systems export into one capture for each process."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from steplens.core.arrays import NONE, Ints, group_ids, split_by
from steplens.core.errors import SteplensError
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
from steplens.readers.nsight.database import Database, as_database, connect, is_nsight_file
from steplens.readers.reader import Reader, ReaderInput
from steplens.readers.scan.fields import inner_json
from steplens.store.schema import Kind
from steplens.taxonomy.events import is_nvtx_op
from steplens.taxonomy.steps import NVTX_STEP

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
