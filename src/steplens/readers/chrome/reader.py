"""Reads a Chrome trace: Kineto's or another tool's, a merged one, or a steplens export."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from steplens.core.arrays import NONE, sorted_unique
from steplens.core.errors import SteplensError
from steplens.readers.builder.arguments import LIFTED_KEYS
from steplens.readers.builder.capture import RawCapture
from steplens.readers.builder.exported import EXPORT_KEY, ExportManifest, parse_export
from steplens.readers.builder.metadata import (
    DISTRIBUTED_KEYS,
    PROFILER_KEYS,
    CaptureMetadata,
    DeviceProperties,
    ProcessGroupInfo,
)
from steplens.readers.chrome.merged import split_merged
from steplens.readers.chrome.records import is_needed, to_capture
from steplens.readers.reader import HEAD_BYTES, Encoding, Reader, ReaderInput
from steplens.readers.scan import document
from steplens.readers.scan.fields import json_objects
from steplens.readers.scan.trace import RawTrace, ScanOptions, scan_trace
from steplens.readers.streams import Stream, decode_to_utf8
from steplens.readers.xplane.text import is_xplane_json, read_xplane_json

# No other top-level key is ever decoded.
HEADER_KEYS = (*PROFILER_KEYS, "baseTimeNanoseconds", "distributedInfo", "deviceProperties")
_SCAN = ScanOptions((*HEADER_KEYS, EXPORT_KEY), LIFTED_KEYS, is_needed)
_GROUP_KEYS = ("pg_name", "pg_desc", "pg_size", "ranks")

_FIRST_TIME = re.compile(rb'"ts"\s*:\s*([1-9]\d{0,15})\b')
_FIRST_PID = re.compile(
    rb'"cat"\s*:\s*"(?:cpu_op|user_annotation)",[^{}]{0,500}"pid"\s*:\s*([1-9]\d{0,15})\b'
)
# Microseconds since 1970 are above this from 2001 on. Those since boot or a base time are not.
_MIN_EPOCH_US = 10**15


def read_chrome_trace(source: ReaderInput) -> Iterable[RawCapture]:
    raw = scan_trace(source.stream, _SCAN, source.threads, source.notes)
    # Only the process names, which may come last, tell the JSON form of an XPlane.
    if is_xplane_json(raw):
        return [read_xplane_json(raw, source.notes)]
    if (member := raw.header.get(EXPORT_KEY)) is not None:
        return _split_export(raw, parse_export(member))
    return (
        replace(to_capture(part, parse_header(part.header)), section=name, is_merged=bool(name))
        for name, part in split_merged(raw)
    )


READER = Reader("chrome", lambda head, name: True, read_chrome_trace, Encoding.JSON)


def parse_header(members: Mapping[str, Any]) -> CaptureMetadata:
    """Reads the top-level keys of a trace, which may hold values of any type."""
    distributed = next(iter(json_objects([members.get("distributedInfo")])), {})
    groups = json_objects(distributed.get("pg_config"))
    devices = json_objects(members.get("deviceProperties"))
    return CaptureMetadata(
        base_ns=members.get("baseTimeNanoseconds"),
        rank=distributed.get("rank"),
        world_size=distributed.get("world_size"),
        settings={**members, **{key: distributed.get(key) for key in DISTRIBUTED_KEYS}},
        process_groups=[ProcessGroupInfo._make(map(group.get, _GROUP_KEYS)) for group in groups],
        accelerators=list(map(DeviceProperties.from_stored, devices)),
    )


def _split_export(raw: RawTrace, export: ExportManifest) -> Iterator[RawCapture]:
    """Yields each capture of an export, with its original pids and tids restored."""
    base = {"baseTimeNanoseconds": raw.header.get("baseTimeNanoseconds")}
    owners = {
        (str(pid), str(tid)): (number, track)
        for number, capture in enumerate(export.captures)
        for track in capture.tracks
        for pid, tid in track.lanes
    }
    owner = raw.by_head(lambda head: owners.get((head.pid, head.tid), (NONE,))[0], np.int32)
    if not (owner != NONE).any():
        raise SteplensError("it is an export with no events; export it again")
    for number in sorted_unique(owner[owner != NONE]).tolist():
        exported = export.captures[number]
        part = raw.filter(owner == number)
        lanes = ((head, owners[head.pid, head.tid][1]) for head in part.heads)
        part.heads = [head._replace(pid=track.pid, tid=track.tid) for head, track in lanes]
        if len(export.captures) > 1:
            part.entries = len(part.start)
        capture = to_capture(part, parse_header(exported.header | base), exported.format)
        capture.exported = exported
        yield capture


def preview(stream: Stream) -> tuple[CaptureMetadata, int, int | None] | None:
    """Reads only the start of a trace, so that older runs in a folder need not be parsed.

    Returns the metadata, and the time in nanoseconds and the pid of an early event. Returns None if
    the rest of the file could change them.
    """
    stream = decode_to_utf8(stream)
    before = document.open_array(stream).before
    metadata = parse_header(document.decode_members(before, b"", HEADER_KEYS))
    head = stream.peek(HEAD_BYTES)
    first = _FIRST_TIME.search(head)
    if metadata.rank is None or not first:
        return None
    if metadata.base_ns is None and int(first[1]) < _MIN_EPOCH_US:
        return None
    pid = _FIRST_PID.search(head)
    return metadata, (metadata.base_ns or 0) + int(first[1]) * 1000, int(pid[1]) if pid else None
