"""A run as one Chrome trace-event file, for Perfetto and for steplens to read again."""

from collections.abc import Iterator
from typing import IO, Any

import msgspec

from steplens.analysis.platforms import device_title
from steplens.core.numbers import whole_number
from steplens.core.progress import Progress
from steplens.export.chrome_lanes import IdPool, Lanes, assign_lanes
from steplens.export.chrome_records import counter_records, event_records, flow_records
from steplens.readers.chrome.exported import (
    EXPORT_KEY,
    EXPORT_VERSION,
    Exported,
    ExportedCapture,
    ExportedStep,
)
from steplens.readers.chrome.header import DISTRIBUTED_KEYS
from steplens.store.capture import CUT_NOTE, STEP_MARKER_NOTE, Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part

_encode = msgspec.json.encode
# Perfetto reports an empty name as an error.
_UNNAMED = "unnamed"
_OPENING = b'{"displayTimeUnit":"ms","baseTimeNanoseconds":'
_AFTER_EVENTS = b'\n],"%s":' % EXPORT_KEY.encode()


def is_chrome_export(file: IO[bytes]) -> bool:
    """Whether `write_chrome` wrote it. A profiler's own trace is never taken for one."""
    if file.read(len(_OPENING)) != _OPENING:
        return False
    tail = b""
    while chunk := file.read(1 << 20):
        if _AFTER_EVENTS in tail + chunk:
            return True
        tail = chunk[-len(_AFTER_EVENTS) :]
    return False


def write_chrome(dataset: Dataset, file: IO[bytes], progress: Progress) -> None:
    file.write(b"%s%d," % (_OPENING, dataset.origin_ns))
    dataset = dataset.with_helpers()
    ids = IdPool()
    captures = []
    flow_id = 1
    for index, part in enumerate(dataset.parts):
        tables = part.load()
        header = _header(part, tables)
        if len(dataset.parts) == 1:
            # Where other tools that read PyTorch traces look for them.
            file.write(b'"schemaVersion":1,' + _encode(header)[1:-1] + b",")
        file.write(b",\n" if index else b'"traceEvents":[\n')
        lanes = assign_lanes(tables, ids)
        names = b",\n".join(map(_encode, _name_records(dataset, part, tables, lanes)))
        file.write(names)
        for text, count in event_records(tables, lanes):
            file.write(text)
            progress.advance(part.info.entries * count // len(tables.events))
        file.writelines(flow_records(tables, lanes, flow_id))
        file.write(counter_records(tables, lanes))
        flow_id += len(tables.links) + len(tables.events)
        keeps_steps = any(note.kind in (CUT_NOTE, STEP_MARKER_NOTE) for note in part.info.notes)
        captures.append(
            ExportedCapture(
                header=header,
                tracks=lanes.tracks,
                notes=list(part.info.notes),
                measured=bool(tables.devices.measured.all()),
                steps=_steps(tables) if keeps_steps else None,
                format=None if part.info.format in ("pytorch", "chrome") else part.info.format,
                job=part.job,
                is_helper=part.rank < 0,
            )
        )
    file.write(b"\n]," + _encode({EXPORT_KEY: Exported(EXPORT_VERSION, captures)})[1:] + b"\n")


def _name_records(
    dataset: Dataset, part: Part, tables: Tables, lanes: Lanes
) -> Iterator[dict[str, Any]]:
    prefix = f"rank {part.rank}" if part.rank >= 0 else f"helper {-part.rank}"
    prefix += f" capture {part.capture}" if part.capture else ""
    processes = {}
    for track, device in zip(lanes.tracks, tables.tracks.device.tolist(), strict=True):
        process = device_title(tables, device) if device else track.process or track.pid or _UNNAMED
        processes[track.lanes[0][0]] = f"{prefix}: {process}" if len(dataset.parts) > 1 else process
        for index, (pid, tid) in enumerate(track.lanes):
            name = (track.name or track.tid or _UNNAMED) + (" (overlapping)" if index else "")
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
    for pid, name in processes.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}


def _header(part: Part, tables: Tables) -> dict[str, Any]:
    metadata = dict(part.info.metadata)
    distributed: dict[str, Any] = {k: metadata.pop(k) for k in DISTRIBUTED_KEYS if k in metadata}
    # A helper's number only keeps its captures together.
    distributed["rank"] = part.rank - part.job if part.rank >= 0 else -part.rank
    if part.info.world_size:
        distributed["world_size"] = part.info.world_size
    groups = tables.groups
    devices = tables.devices
    distributed["pg_config"] = [
        {
            "pg_name": groups.name[row],
            "pg_desc": groups.description[row],
            "pg_size": whole_number(int(groups.size[row])),
            "ranks": msgspec.json.decode(groups.ranks[row] or "[]"),
        }
        for row in range(len(groups))
    ]
    properties = [
        {"id": whole_number(label) if whole_number(label) is not None else label}
        | msgspec.json.decode(devices.properties[row] or "{}")
        for row, label in enumerate(devices.device.tolist())
        if (devices.properties.codes >= 0).any()
    ]
    return {**metadata, "distributedInfo": distributed, "deviceProperties": properties}


def _steps(tables: Tables) -> list[ExportedStep]:
    columns: dict[str, Text | Any] = tables.steps.columns()
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [ExportedStep(**dict(zip(columns, row, strict=True))) for row in rows]
