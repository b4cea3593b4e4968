"""Paddle's JSON. Every name and every set of arguments holds a time, which is taken out first."""

import re
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from steplens.core.arrays import MISSING, follow
from steplens.readers.builder.arguments import KEY_CODES, Arg
from steplens.readers.builder.capture import (
    RawCapture,
)
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.readers.chrome.records import is_needed, to_capture
from steplens.readers.paddle.arguments import RESERVING, add_window_args, translated
from steplens.readers.reader import Encoding, Reader, ReaderInput
from steplens.readers.scan.batch import Batch
from steplens.readers.scan.raw import RawTrace, Wanted, read_raw
from steplens.store.args import decode_args
from steplens.store.columns import Text

FORMAT = "paddle"
_MARK = re.compile(rb'"span_inde?x"\s*:')
_HEADER_KEYS = ("deviceProperties", "span_indx", "span_index", "ExtraInfo")
_EVENT_SIGNS = (
    re.compile(rb'"start_time"\s*:\s*"[0-9.]+ us"'),
    re.compile(rb'"name"\s*:\s*"[^"]*\[[0-9.]+ [num]?s\]"'),
)
_RENAMED = {
    "correlation id": Arg.CORRELATION,
    "increase_bytes": Arg.BYTES,
    "current_allocated": Arg.ALLOCATED,
    "current_reserved": Arg.RESERVED,
    "addr": Arg.ADDRESS,
    "peak_allocated": "peak_allocated",
    "peak_reserved": "peak_reserved",
    Arg.RECORDED_DURATION: Arg.RECORDED_DURATION,
}
_ADDRESS, _LENGTH = map(list(_RENAMED).index, ("addr", Arg.RECORDED_DURATION))
_EXACT_START, _EXACT_END = len(_RENAMED), len(_RENAMED) + 1
_LABEL = re.compile(rb'\[[0-9.]+ [num]?s\]"(?=\0|\Z)')
_TIMES = re.compile(
    rb'"(?:start_time"\s*:\s*"([0-9]{1,15})\.([0-9]{3}) us"'
    rb'|end_time"\s*:\s*"(?:([0-9]{1,15})\.([0-9]{3}) us|[^"]*)"'
    rb'|addr"\s*:\s*"([0-9]{1,18})")\s*(,?)'
)
_TIMES_FIRST = re.compile(
    rb'\0\{?(?:\s*+"start_time": ?"([0-9]{1,15}+\.[0-9]{3}) us",'
    rb'\s*+"end_time": ?"([0-9]{1,15}+\.[0-9]{3}) us",?)?'
)
_DANGLING = re.compile(rb",\s*}$")
_LANE = re.compile(r"\((Python|C\+\+)\)$")


def is_paddle_json(start: bytes, name: str) -> bool:
    """By its header, or if a tool has moved that to the end, by its events."""
    header, _, events = start.partition(b'"traceEvents"')
    return bool(_MARK.search(header) or all(sign.search(events) for sign in _EVENT_SIGNS))


def read_paddle_json(source: ReaderInput) -> list[RawCapture]:
    wanted = Wanted(_HEADER_KEYS, list(_RENAMED), is_needed, _without_times)
    raw = read_raw(source.stream, wanted, source.threads, source.notes)
    _keep_other_lengths(raw)
    _use_exact_starts(raw)
    span = raw.header.get("span_indx", raw.header.get("span_index"))
    add_window_args(raw, raw.rows_with("X"), span, raw.header.get("ExtraInfo"))
    codes = np.arange(256, dtype=np.uint8)
    codes[: len(_RENAMED)] = [KEY_CODES[key] for key in _RENAMED.values()]
    is_reserving = raw.by_head(lambda head: (head.category or "").startswith("Reserved"), bool)
    raw.name.codes[is_reserving] = len(raw.name.values)
    devices = raw.header.get("deviceProperties")
    raw.name = Text(raw.name.codes, [*raw.name.values, RESERVING])
    raw.args = raw.args.relabelled(_translated)
    raw.value_key = codes[raw.value_key]
    raw.heads = [head._replace(tid=_LANE.sub("", head.tid)) for head in raw.heads]
    listed = devices if isinstance(devices, list) else []
    metadata = CaptureMetadata(accelerators=[_device(d) for d in listed if isinstance(d, dict)])
    return [to_capture(raw, metadata, FORMAT)]


READER = Reader(FORMAT, is_paddle_json, read_paddle_json, Encoding.JSON)


def _without_times(batch: Batch) -> Batch:
    # The times nearly always come first, and what follows them repeats.
    pieces = _TIMES_FIRST.split(_joined(batch.arg_texts))
    known = {rest: code for code, rest in enumerate(dict.fromkeys(pieces[3::3]))}
    parts = [_taken_apart(b"{" + rest) for rest in known]
    codes = np.fromiter(map(known.__getitem__, pieces[3::3]), np.int32)
    starts, ends, addresses = np.array([p[1:] for p in parts], np.int64).reshape(-1, 3)[codes].T
    for column, texts in ((starts, pieces[1::3]), (ends, pieces[2::3])):
        digits = b" ".join([text or b"-1" for text in texts]).replace(b".", b"")
        first = np.fromstring(digits, np.int64, sep=" ")
        np.copyto(column, first, where=first >= 0)
    rows, keys, values = [batch.value_row], [batch.value_key], [batch.value]
    for key, column in ((_EXACT_START, starts), (_EXACT_END, ends), (_ADDRESS, addresses)):
        value = follow(column, batch.args, MISSING)
        rows.append(np.flatnonzero(value != MISSING).astype(np.int32))
        keys.append(np.full(len(rows[-1]), key, np.uint8))
        values.append(value[rows[-1]])
    return replace(
        batch,
        names=_LABEL.sub(b'"', _joined(batch.names)).split(b"\0")[1:],
        args=follow(codes, batch.args),
        arg_texts=[part[0] for part in parts],
        value_row=np.concatenate(rows),
        value_key=np.concatenate(keys),
        value=np.concatenate(values),
    )


def _joined(texts: list[bytes]) -> bytes:
    """Each after a zero byte, so that one search does for all."""
    joined = b"\0".join([b"", *texts])
    if joined.count(b"\0") == len(texts):
        return joined
    return _joined([text.replace(b"\0", rb"\u0000") for text in texts])


def _taken_apart(text: bytes) -> tuple[bytes, int, int, int]:
    """The other arguments, the start, the end and the address."""
    pieces, start, end, address = _TIMES.split(text), MISSING, MISSING, MISSING
    for at in range(1, len(pieces), 7):
        if pieces[at]:
            start = int(pieces[at] + pieces[at + 1])
        elif pieces[at + 2]:
            end = int(pieces[at + 2] + pieces[at + 3])
        elif pieces[at + 4]:
            address = int(pieces[at + 4])
    return _DANGLING.sub(b"}", b"".join(pieces[::7])), start, end, address


def _keep_other_lengths(raw: RawTrace) -> None:
    """The two times are rounded more coarsely than `dur`. The length that they give is kept too."""
    is_start, ends = raw.value_key == _EXACT_START, np.flatnonzero(raw.value_key == _EXACT_END)
    start = np.full(len(raw.start), -1)
    start[raw.value_row[is_start]] = raw.value[is_start]
    rows = raw.value_row[ends]
    raw.value[ends] -= start[rows]
    raw.value_key[ends[(start[rows] >= 0) & (raw.value[ends] != raw.duration[rows])]] = _LENGTH


def _use_exact_starts(raw: RawTrace) -> None:
    """`ts` is cut to whole microseconds. The arguments have nanoseconds from the first event."""
    is_start = raw.value_key == _EXACT_START
    rows, exact = raw.value_row[is_start], raw.value[is_start]
    rows, exact = rows[raw.start[rows] != MISSING], exact[raw.start[rows] != MISSING]
    if len(rows):
        origins = raw.start[rows] - exact
        agrees = np.abs(origins - np.sort(origins)[len(rows) // 2]) < 1000
        raw.start[rows[agrees]] = origins[agrees].max() + exact[agrees]
    order = np.flatnonzero(~is_start & (raw.value_key != _EXACT_END))
    order = order[np.argsort(raw.value_row[order], kind="stable")]
    raw.value_row, raw.value_key = raw.value_row[order], raw.value_key[order]
    raw.value = raw.value[order]


def _translated(text: str) -> str | None:
    args = translated(decode_args(text))
    return msgspec.json.encode(args).decode() if args else None


def _device(stated: dict[str, Any]) -> DeviceProperties:
    known = DeviceProperties.from_stored(stated)
    return known._replace(multiprocessors=stated.get("smCount", known.multiprocessors))
