"""Reads Paddle's JSON: a Chrome trace with a time in every name and every set of arguments.

Those times are removed from each batch during the scan, so that names and arguments can be
interned.
"""

import re
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from steplens.core.arrays import MISSING, take_or
from steplens.readers.builder.arguments import KEY_CODES, Arg
from steplens.readers.builder.capture import RawCapture
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.readers.chrome.records import is_needed, to_capture
from steplens.readers.paddle.arguments import RESERVED_MEMORY_NAME, add_window_args, convert_args
from steplens.readers.reader import Encoding, Reader, ReaderInput
from steplens.readers.scan.fields import json_objects
from steplens.readers.scan.scanners import EventBatch
from steplens.readers.scan.trace import RawTrace, ScanOptions, scan_trace
from steplens.store.columns import Text
from steplens.store.schema import decode_args

FORMAT = "paddle"
_HEADER_SIGNATURE = re.compile(rb'"span_inde?x"\s*:')
_HEADER_KEYS = ("deviceProperties", "span_indx", "span_index", "ExtraInfo")
_EVENT_SIGNATURES = (
    re.compile(rb'"start_time"\s*:\s*"[0-9.]+ us"'),
    re.compile(rb'"name"\s*:\s*"[^"]*\[[0-9.]+ [num]?s\]"'),
)
_LIFTED_ARGS = {
    "correlation id": Arg.CORRELATION,
    "increase_bytes": Arg.BYTES,
    "current_allocated": Arg.ALLOCATED,
    "current_reserved": Arg.RESERVED,
    "addr": Arg.ADDRESS,
    "peak_allocated": "peak_allocated",
    "peak_reserved": "peak_reserved",
    Arg.RECORDED_DURATION: Arg.RECORDED_DURATION,
}
_ADDRESS, _RECORDED_DURATION = map(list(_LIFTED_ARGS).index, ("addr", Arg.RECORDED_DURATION))
_EXACT_START = len(_LIFTED_ARGS)
_EXACT_END = len(_LIFTED_ARGS) + 1
_DURATION_SUFFIX = re.compile(rb'\[[0-9.]+ [num]?s\]"(?=\0|\Z)')
_TIMES = re.compile(
    rb'"(?:start_time"\s*:\s*"([0-9]{1,15})\.([0-9]{3}) us"'
    rb'|end_time"\s*:\s*"(?:([0-9]{1,15})\.([0-9]{3}) us|[^"]*)"'
    rb'|addr"\s*:\s*"([0-9]{1,18})")\s*(,?)'
)
_TIMES_FIRST = re.compile(
    rb'\0\{?(?:\s*+"start_time": ?"([0-9]{1,15}+\.[0-9]{3}) us",'
    rb'\s*+"end_time": ?"([0-9]{1,15}+\.[0-9]{3}) us",?)?'
)
_TRAILING_COMMA = re.compile(rb",\s*}$")
_THREAD_SUFFIX = re.compile(r"\((Python|C\+\+)\)$")


def is_paddle_json(start: bytes, name: str) -> bool:
    """Recognizes Paddle's header, or its events if a tool has moved the header to the end."""
    header, _, events = start.partition(b'"traceEvents"')
    has_events = all(signature.search(events) for signature in _EVENT_SIGNATURES)
    return has_events or bool(_HEADER_SIGNATURE.search(header))


def read_paddle_json(source: ReaderInput) -> list[RawCapture]:
    wanted = ScanOptions(_HEADER_KEYS, list(_LIFTED_ARGS), is_needed, _lift_times)
    raw = scan_trace(source.stream, wanted, source.threads, source.notes)
    _keep_recorded_durations(raw)
    _use_exact_starts(raw)
    span = raw.header.get("span_indx", raw.header.get("span_index"))
    add_window_args(raw, raw.rows_with("X"), span, raw.header.get("ExtraInfo"))
    codes = np.arange(256, dtype=np.uint8)
    codes[: len(_LIFTED_ARGS)] = [KEY_CODES[key] for key in _LIFTED_ARGS.values()]
    is_reserving = raw.by_head(lambda head: (head.category or "").startswith("Reserved"), bool)
    raw.name.codes[is_reserving] = len(raw.name.values)
    raw.name = Text(raw.name.codes, [*raw.name.values, RESERVED_MEMORY_NAME])
    raw.args = raw.args.map_text(_convert_json_args)
    raw.value_key = codes[raw.value_key]
    raw.heads = [head._replace(tid=_THREAD_SUFFIX.sub("", head.tid)) for head in raw.heads]
    accelerators = list(map(_device_properties, json_objects(raw.header.get("deviceProperties"))))
    return [to_capture(raw, CaptureMetadata(accelerators=accelerators), FORMAT)]


READER = Reader(FORMAT, is_paddle_json, read_paddle_json, Encoding.JSON)


def _lift_times(batch: EventBatch) -> EventBatch:
    # The times nearly always come first, and what follows them repeats.
    pieces = _TIMES_FIRST.split(_join_texts(batch.arg_texts))
    known = {rest: code for code, rest in enumerate(dict.fromkeys(pieces[3::3]))}
    parts = [_split_times(b"{" + rest) for rest in known]
    codes = np.fromiter(map(known.__getitem__, pieces[3::3]), np.int32)
    starts, ends, addresses = np.array([p[1:] for p in parts], np.int64).reshape(-1, 3)[codes].T
    for column, texts in ((starts, pieces[1::3]), (ends, pieces[2::3])):
        digits = b" ".join([text or b"-1" for text in texts]).replace(b".", b"")
        first = np.fromstring(digits, np.int64, sep=" ")
        np.copyto(column, first, where=first >= 0)
    rows = [batch.value_row]
    keys = [batch.value_key]
    values = [batch.value]
    for key, column in ((_EXACT_START, starts), (_EXACT_END, ends), (_ADDRESS, addresses)):
        value = take_or(column, batch.args, MISSING)
        rows.append(np.flatnonzero(value != MISSING).astype(np.int32))
        keys.append(np.full(len(rows[-1]), key, np.uint8))
        values.append(value[rows[-1]])
    return replace(
        batch,
        names=_DURATION_SUFFIX.sub(b'"', _join_texts(batch.names)).split(b"\0")[1:],
        args=take_or(codes, batch.args),
        arg_texts=[part[0] for part in parts],
        value_row=np.concatenate(rows),
        value_key=np.concatenate(keys),
        value=np.concatenate(values),
    )


def _join_texts(texts: list[bytes]) -> bytes:
    """Joins the texts, each after a zero byte, so that one search covers them all."""
    joined = b"\0".join([b"", *texts])
    if joined.count(b"\0") == len(texts):
        return joined
    return _join_texts([text.replace(b"\0", rb"\u0000") for text in texts])


def _split_times(text: bytes) -> tuple[bytes, int, int, int]:
    """Returns the remaining arguments, the start, the end and the address."""
    pieces = _TIMES.split(text)
    start = MISSING
    end = MISSING
    address = MISSING
    for at in range(1, len(pieces), 7):
        if pieces[at]:
            start = int(pieces[at] + pieces[at + 1])
        elif pieces[at + 2]:
            end = int(pieces[at + 2] + pieces[at + 3])
        elif pieces[at + 4]:
            address = int(pieces[at + 4])
    return _TRAILING_COMMA.sub(b"}", b"".join(pieces[::7])), start, end, address


def _keep_recorded_durations(raw: RawTrace) -> None:
    """Keeps the duration from `start_time` to `end_time` where it differs from `dur`."""
    is_start = raw.value_key == _EXACT_START
    ends = np.flatnonzero(raw.value_key == _EXACT_END)
    start = np.full(len(raw.start), -1)
    start[raw.value_row[is_start]] = raw.value[is_start]
    rows = raw.value_row[ends]
    raw.value[ends] -= start[rows]
    differs = (start[rows] >= 0) & (raw.value[ends] != raw.duration[rows])
    raw.value_key[ends[differs]] = _RECORDED_DURATION


def _use_exact_starts(raw: RawTrace) -> None:
    """Refines `ts`, which is in whole microseconds, with the nanoseconds in `start_time`."""
    is_start = raw.value_key == _EXACT_START
    is_usable = is_start & (raw.start[raw.value_row] != MISSING)
    rows = raw.value_row[is_usable]
    exact = raw.value[is_usable]
    if len(rows):
        origins = raw.start[rows] - exact
        agrees = np.abs(origins - np.sort(origins)[len(rows) // 2]) < 1000
        raw.start[rows[agrees]] = origins[agrees].max() + exact[agrees]
    order = np.flatnonzero(~is_start & (raw.value_key != _EXACT_END))
    raw.keep_values(order[np.argsort(raw.value_row[order], kind="stable")])


def _convert_json_args(text: str) -> str | None:
    args = convert_args(decode_args(text))
    return msgspec.json.encode(args).decode() if args else None


def _device_properties(stated: dict[str, Any]) -> DeviceProperties:
    known = DeviceProperties.from_stored(stated)
    return known._replace(multiprocessors=stated.get("smCount", known.multiprocessors))
