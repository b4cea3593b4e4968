"""A capture for each process of an Nsight Systems export."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from steplens.core.arrays import NONE, Ints, follow, group_ids, split_by
from steplens.core.errors import SteplensError
from steplens.core.notes import Notes, listed
from steplens.readers.nsight.database import Database
from steplens.readers.nsight.nvtx import read_ranges
from steplens.readers.scan.raw import RawTrace
from steplens.readers.translation import Case, Records

FORMAT = "nsight"
SQLITE_MAGIC = b"SQLite format 3\0"
_CUPTI = "CUPTI_ACTIVITY_KIND_"
_CALLS = ("RUNTIME", "DRIVER")
# `CUDA_EVENT` holds no work, so leaving it out deserves no note.
_KNOWN = (*_CALLS, "KERNEL", "GRAPH_TRACE", "MEMCPY", "MEMSET", "SYNCHRONIZATION", "CUDA_EVENT")
_ID_BITS = 24
_VERSION = re.compile(r"(_v\d+|_pt[sd][zs]){1,4}$")
# By CUPTI's `copyKind`. The last three are those of unified memory.
_COPY_KINDS = "HtoD DtoH HtoA AtoH AtoA AtoD DtoA DtoD HtoH PtoP HtoD DtoH DtoD"
_DIRECTIONS = dict(enumerate(_COPY_KINDS.split(), 1))
_MEMORY = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device", "Managed")))
_NO_EVENTS = "has no CUDA or NVTX events; record with nsys profile --trace=cuda,nvtx"
_KERNEL = (
    *("demangledName", "shortName", "registersPerThread"),
    *("staticSharedMemory", "dynamicSharedMemory"),
    *(f"{part}{axis}" for part in ("grid", "block") for axis in "XYZ"),
)
_GPU = {"name": "name", "totalMemory": "totalGlobalMem", "smCount": "numSms"}
_GPU |= {"computeMajor": "computeMajor", "computeMinor": "computeMinor"}


@dataclass
class _Export:
    database: Database
    strings: dict[int, str] = field(default_factory=dict)
    processes: dict[int, Records] = field(default_factory=dict)
    devices: dict[int, set[int]] = field(default_factory=dict)

    def add(
        self,
        process: Ints,
        place: tuple[Ints, Ints],
        columns: dict[str, Ints],
        case: Ints,
        cases: list[Case],
        lifted: dict[str, str],
    ) -> None:
        """`lifted` names the column behind each argument."""
        lane, _ = group_ids(process, *place)
        for rows in split_by(np.arange(len(lane)), lane):
            records = self.processes.setdefault(int(process[rows[0]]), Records(FORMAT))
            used, own_case = np.unique(case[rows], return_inverse=True)
            own = {key: columns[name][rows] for key, name in lifted.items()}
            start = columns["start"][rows].clip(-(2**61), 2**61)
            records.add(
                (place[0][rows[0]], place[1][rows[0]]),
                start,
                columns["end"][rows].clip(-(2**61), 2**61) - start,
                [cases[code] for code in used.tolist()],
                own_case,
                {key: (np.flatnonzero(v != NONE), v[v != NONE]) for key, v in own.items()},
            )
            records.entries += len(rows)

    def add_on_host(
        self, columns: dict[str, Ints], case: Ints, cases: list[Case], lifted: dict[str, str]
    ) -> None:
        process, thread = np.divmod(columns["globalTid"], 1 << _ID_BITS)
        self.add(process, (process % (1 << _ID_BITS), thread), columns, case, cases, lifted)

    def add_on_device(self, table: str, shared: tuple[str, ...], case: Callable[..., Case]) -> None:
        """Rows that are alike in the `shared` columns are one case."""
        own = ("start", "end", "globalPid", "deviceId", "streamId", "correlationId")
        columns = self.database.columns(_CUPTI + table, (*own, *shared))
        codes, firsts = group_ids(*(columns[name] for name in shared))
        examples = zip(*(columns[name][firsts].tolist() for name in shared), strict=True)
        cases = [case(*example) for example in examples]
        process, place = (
            columns["globalPid"] >> _ID_BITS,
            (columns["deviceId"], columns["streamId"]),
        )
        self.add(process, place, columns, codes, cases, {"correlation": "correlationId"})
        for first in group_ids(process, columns["deviceId"])[1].tolist():
            self.devices.setdefault(int(process[first]), set()).add(int(place[0][first]))

    def kernel(self, full: int, short: int, registers: int, *sizes: int) -> Case:
        args: dict[str, Any] = {"registers per thread": registers} if registers >= 0 else {}
        if min(sizes[2:]) > 0:
            args |= {"shared memory": sum(sizes[:2]), "grid": sizes[2:5], "block": sizes[5:]}
        return Case("kernel", self.strings.get(full) or self.strings.get(short, "unnamed"), args)


def _copy(size: int, kind: int, source: int, target: int) -> Case:
    ends = (
        f" ({_MEMORY[source]} -> {_MEMORY[target]})" if {source, target} <= _MEMORY.keys() else ""
    )
    name = f"Memcpy {_DIRECTIONS.get(kind, '')}".strip() + ends
    return Case("gpu_memcpy", name, {"bytes": size} if size >= 0 else None)


def _fill(size: int) -> Case:
    return Case("gpu_memset", "Memset", {"bytes": size} if size >= 0 else None)


def read_export(path: Path, notes: Notes) -> Iterator[tuple[str, RawTrace]]:
    """Each process's records, with a name that tells it from the others."""
    with closing(Database(path, notes)) as database:
        export = _Export(database)
        # The rest of this table holds the environment, so only what events name is ever used.
        export.strings = {k: str(text) for k, text in database.rows("StringIds", ("id", "value"))}
        for table in _CALLS:
            _add_calls(export, table)
        ranges, cases = read_ranges(database, export.strings)
        lifted = {"External id": "op_id", "Sequence number": "seq"}
        export.add_on_host(ranges, ranges["case"], cases, lifted)
        export.add_on_device("KERNEL", _KERNEL, export.kernel)
        export.add_on_device("MEMCPY", ("bytes", "copyKind", "srcKind", "dstKind"), _copy)
        export.add_on_device("GRAPH_TRACE", ("graphId",), lambda n: Case("kernel", f"Graph {n}"))
        export.add_on_device("MEMSET", ("bytes",), _fill)
        # What `syncType` means changes between versions. The call that it belongs to says it.
        export.add_on_device(
            "SYNCHRONIZATION", ("syncType",), lambda kind: Case("cuda_sync", "Sync", {"type": kind})
        )
        _add_headers(export)
        _note_unread(database, notes)
    if not export.processes:
        cause = "is cut short or damaged; copy it again" if database.is_damaged else _NO_EVENTS
        raise SteplensError(f"it is an Nsight export that {cause}")
    # Launchers and loader workers are in it too. They have no device, and come last.
    working = sorted(export.devices, key=lambda p: (sorted(export.devices[p]), p))
    processes = [*working, *sorted(export.processes.keys() - export.devices.keys())]
    # The ranks' entries add up to the file's.
    for process in processes[len(working) :] if working else ():
        export.processes[working[0]].entries += export.processes[process].entries
    for number, process in enumerate(processes):
        is_only = number == 0 and len(working or processes) == 1
        name = "" if is_only else f"process{number}-pid{process % (1 << _ID_BITS)}"
        yield name, export.processes.pop(process).finish(database.is_damaged)


def _add_calls(export: _Export, table: str) -> None:
    names = ("start", "end", "globalTid", "correlationId", "nameId")
    columns = export.database.columns(_CUPTI + table, names)
    ids, case = np.unique(columns["nameId"], return_inverse=True)
    spelled = (_VERSION.sub("", export.strings.get(each, "unnamed")) for each in ids.tolist())
    cases = [Case("cuda_runtime", name) for name in spelled]
    export.add_on_host(columns, case, cases, {"correlation": "correlationId"})


def _add_headers(export: _Export) -> None:
    database = export.database
    gpus = {
        row[0]: dict(zip(_GPU.values(), row[1:], strict=True))
        for row in database.rows("TARGET_INFO_GPU", ("id", *_GPU))
    }
    # CUDA_VISIBLE_DEVICES gives each process its own numbering.
    seen = list(database.rows("TARGET_INFO_CUDA_DEVICE", ("pid", "cudaId", "gpuId")))
    starts = database.columns("TARGET_INFO_SESSION_START_TIME", ("utcEpochNs",))["utcEpochNs"]
    for process, records in export.processes.items():
        own = {cuda: gpu for pid, cuda, gpu in seen if pid == process % (1 << _ID_BITS)}
        numbers = own or {number: number for number in gpus}
        known = [{"id": cuda, **gpus[gpu]} for cuda, gpu in numbers.items() if gpu in gpus]
        base = int(follow(starts, np.zeros(1, int), 0)[0])
        records.header = {"deviceProperties": known, "baseTimeNanoseconds": max(base, 0)}
    for thread, name in database.rows("ThreadNames", ("globalTid", "nameId")):
        if type(thread) is int and (named := export.processes.get(thread >> _ID_BITS)):
            place = ((thread >> _ID_BITS) % (1 << _ID_BITS), thread % (1 << _ID_BITS))
            named.name(place, export.strings.get(name), None)


def _note_unread(database: Database, notes: Notes) -> None:
    read = {database.table(_CUPTI + name) for name in _KNOWN}
    others = [
        t for t in database.tables if t.startswith((_CUPTI, "OSRT_API", "MPI_")) and t not in read
    ]
    if filled := [name for name in others if next(database.rows(re.escape(name), ["start"]), None)]:
        notes.inform("unread_tables", f"these tables are not read: {listed(filled)}")
    if next(database.rows(f"{_CUPTI}GRAPH_TRACE", ["start"]), None):
        notes.inform(
            "whole_graphs",
            "each CUDA graph counts as one kernel; to see into them, record with "
            "--cuda-graph-trace=node",
        )
