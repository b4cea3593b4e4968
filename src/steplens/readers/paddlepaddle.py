"""Reads the JSON and the protobuf that PaddlePaddle's profiler writes.

The JSON is a Chrome trace with a time in every name and every set of arguments. Those are removed
from each batch during the scan, so that names and arguments can be interned. The protobuf lists
each thread's host events with what happened inside them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from steplens.core.arrays import MISSING, Ints, take_or
from steplens.core.errors import SteplensError
from steplens.core.numbers import whole_number
from steplens.core.wire import Message, WireError, fields
from steplens.readers.builder.arguments import KEY_CODES, Arg, memory_device_args
from steplens.readers.builder.capture import (
    CaptureBuilder,
    EventType,
    RawCapture,
    TimedEvent,
    TrackId,
    kind_of_category,
)
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.readers.chrome.records import is_needed, to_capture
from steplens.readers.reader import Encoding, Reader, ReaderInput
from steplens.readers.rows import EventRows
from steplens.readers.scan.fields import json_objects
from steplens.readers.scan.scanners import EventBatch
from steplens.readers.scan.trace import RawTrace, ScanOptions, scan_trace
from steplens.store.columns import Text
from steplens.store.schema import Args, Kind, decode_args

RESERVED_MEMORY_NAME = "[reserved memory]"
_PLACE = re.compile(r"Place\((\w+?)(?::(\d+))?\)")
_DTYPES = {"FP16": "half", "BF16": "bfloat16", "FP32": "float", "FP64": "double"}
_STACK_LINE = re.compile(r'File "([^"]*)", line (\d+), in (\S+)')
SPAN = "profiler span"
PROCESS_LOAD = "Process Cpu Utilization"
SYSTEM_LOAD = "System Cpu Utilization"

JSON_FORMAT = "paddle"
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
    rb'\0\{?(?:\s*"start_time": ?"([0-9]{1,15}\.[0-9]{3}) us",'
    rb'\s*"end_time": ?"([0-9]{1,15}\.[0-9]{3}) us",?)?'
)
_TRAILING_COMMA = re.compile(rb",\s*}$")
_THREAD_SUFFIX = re.compile(r"\((Python|C\+\+)\)$")

PROTO_FORMAT = "paddle-protobuf"
# A version such as 1.0.2, and then the span's number.
_START = re.compile(rb"\n[\x05-\x0a]\d+\.\d+\.\d+\x10")
# The numbers of the top-level fields.
_SPAN = 2
_THREAD = 3
_EXTRA = 4
_DEVICE = 5
_TYPES = (
    *("Operator", "Dataloader", "ProfileStep", "CudaRuntime", "Kernel", "Memcpy", "Memset"),
    *("UserDefined", "OperatorInner", "Forward", "Backward", "Optimization", "Communication"),
    *("PythonOp", "PythonUserDefined", "DygraphKernelLaunch"),
)
_MEMORY_TYPES = ("Allocate", "Free", "ReservedAllocate", "ReservedFree")
_MEMORY_FIELDS: dict[int, str] = {3: Arg.ADDRESS, 6: Arg.BYTES, 8: Arg.ALLOCATED, 9: Arg.RESERVED}
_MEMORY_FIELDS |= {10: "peak_allocated", 11: "peak_reserved"}

_kind_of = lru_cache(kind_of_category)


def convert_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps Paddle's non-empty arguments, and adds the `Arg` equivalents of those that have one."""
    converted = {key: value for key, value in args.items() if value not in ({}, "")}
    if place := _PLACE.fullmatch(str(args.get("place"))):
        device = place[2] if place[1] == "gpu" else ":".join(filter(None, place.groups()))
        converted |= memory_device_args(device, is_host=device == "cpu")
    if shapes := _flatten(args.get("input_shapes")):
        converted[Arg.SHAPES] = shapes
    if dtypes := _flatten(args.get("input_dtypes")):
        converted[Arg.DTYPES] = [_DTYPES.get(str(each), str(each).lower()) for each in dtypes]
    if frames := _STACK_LINE.findall(str(args.get("callstack"))):
        converted[Arg.STACK] = ";".join("{}({}): {}".format(*frame) for frame in reversed(frames))
    if (occupancy := args.get("theoretical achieved occupancy %")) is not None:
        converted[Arg.OCCUPANCY_PERCENT] = occupancy
    return converted


def _flatten(by_argument: object) -> list[Any]:
    lists = by_argument.values() if isinstance(by_argument, dict) else ()
    return [item for items in lists if isinstance(items, list) for item in items]


def add_window_args(raw: EventRows[Any], rows: Ints, span: object, extra_info: object) -> None:
    """Stores the window's number and CPU loads as arguments of the longest of `rows`.

    There they survive an export. As metadata they would count as settings, in which two runs would
    always differ.
    """
    if not len(rows):
        return
    stated = extra_info if isinstance(extra_info, dict) else {}
    facts = {key: _fraction(stated.get(key)) for key in (PROCESS_LOAD, SYSTEM_LOAD)}
    row = rows[raw.duration[rows].argmax()]
    args = decode_args(raw.args[row]) | {SPAN: whole_number(span)} | facts
    raw.args.codes[row] = len(raw.args.values)
    raw.args = Text(raw.args.codes, [*raw.args.values, msgspec.json.encode(args).decode()])


def window_args(args: Args) -> dict[str, Any]:
    """The stored `SPAN`, `PROCESS_LOAD` and `SYSTEM_LOAD`, each of which may be null."""
    return decode_args(next((text for text in args.json.values if f'"{SPAN}"' in text), None))


def _fraction(value: Any) -> float | None:
    try:
        return fraction if math.isfinite(fraction := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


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
    return [to_capture(raw, CaptureMetadata(accelerators=accelerators), JSON_FORMAT)]


JSON_READER = Reader(JSON_FORMAT, is_paddle_json, read_paddle_json, Encoding.JSON)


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


def read_paddle_proto(source: ReaderInput) -> list[RawCapture]:
    is_cut = False
    by_track = defaultdict(list)
    extra_info = {}
    devices = []
    span = None
    try:
        for number, value in fields(source.stream.read_rest(), keep_cut=True):
            if not isinstance(value, memoryview):
                span = value if number == _SPAN else span
            elif number == _THREAD:
                for node in (v for n, v in fields(value) if n == 2 and isinstance(v, memoryview)):
                    for track, event in _read_node(Message(node)):
                        by_track[track].append(event)
            elif number == _EXTRA:
                extra_info[Message(value).text(1)] = Message(value).text(2)
            elif number == _DEVICE:
                device = Message(value)
                index, memory, major, minor, sms = map(device.whole, (1, 3, 4, 5, 13))
                devices.append(DeviceProperties(index, device.text(2), memory, major, minor, sms))
    except WireError:
        is_cut = True
        if not by_track:
            raise SteplensError("it is a Paddle trace that is cut short; copy it again") from None
        source.note_truncation("events")
    builder = CaptureBuilder(PROTO_FORMAT)
    for track, events in by_track.items():
        builder.add_events(track, events)
        builder.name_track(track, extra_info.get(str(track.id)))
    capture = builder.finish(CaptureMetadata(accelerators=devices), is_truncated=is_cut)
    add_window_args(capture, capture.rows_where(lambda head: head.is_span), span, extra_info)
    return [capture]


PROTO_READER = Reader(PROTO_FORMAT, lambda head, name: _START.match(head), read_paddle_proto)


def _event_type(category: str, name: str, args: dict[str, Any] | None) -> EventType:
    """Events keep Paddle's own type as their category, as they do in its JSON."""
    return EventType(_kind_of(category), name, args, category)


def _timed_event(event: Message, start: int, event_type: EventType) -> TimedEvent:
    """Reads an event's start from the field number `start`, and its end from the next field."""
    begun, ended = (min(max(event.whole(at), 0), 2**62) for at in (start, start + 1))
    return begun, ended - begun, event_type


def _type_name(event: Message, names: tuple[str, ...] = _TYPES) -> str:
    return names[number] if 0 <= (number := event.whole(2)) < len(names) else f"Type{number}"


def _read_node(node: Message) -> Iterator[tuple[TrackId, TimedEvent]]:
    host = node.message(3)
    if node.whole(2) >= 0:
        args = _op_args(node.message(6).message(1)) if 6 in node.values else None
        event_type = _event_type(_type_name(host), host.text(1), args)
        yield TrackId(host.whole(5), host.whole(6)), _timed_event(host, 3, event_type)
    for runtime in node.messages(4):
        call = runtime.message(1)
        event_type = _event_type("CudaRuntime", call.text(1), {Arg.CORRELATION: call.whole(6)})
        yield TrackId(call.whole(4), call.whole(5)), _timed_event(call, 2, event_type)
        for work in (each.message(1) for each in runtime.messages(2)):
            event_type = _event_type(_type_name(work), work.text(1), _work_args(work))
            yield TrackId(work.whole(5), work.whole(7)), _timed_event(work, 3, event_type)
    for memory in (each.message(1) for each in node.messages(5)):
        kind = _type_name(memory, _MEMORY_TYPES)
        sizes = {key: memory.whole(at) for at, key in _MEMORY_FIELDS.items()}
        event_type = EventType.allocation(convert_args({"place": memory.text(7)}) | sizes, kind)
        if kind.startswith("Reserved"):
            event_type = event_type._replace(kind=Kind.INSTANT, name=RESERVED_MEMORY_NAME)
        time = min(max(memory.whole(1), 0), 2**62)
        yield TrackId(memory.whole(4), memory.whole(5)), (time, 0, event_type)


def _work_args(work: Message) -> dict[str, Any]:
    args: dict[str, Any] = {Arg.CORRELATION: work.whole(8), "context": work.whole(6)}
    if 9 in work.values:
        kernel = work.message(9)
        args[Arg.BLOCK] = list(map(kernel.whole, (1, 2, 3)))
        args[Arg.GRID] = list(map(kernel.whole, (4, 5, 6)))
        args[Arg.SHARED_MEMORY] = kernel.whole(7) + kernel.whole(8)
        args[Arg.REGISTERS] = kernel.whole(9)
        args[Arg.BLOCKS_PER_SM] = kernel.real(15)
        args[Arg.WARPS_PER_SM] = kernel.real(16)
        if (occupancy := kernel.real(17)) is not None:
            args[Arg.OCCUPANCY_PERCENT] = 100 * occupancy
    elif copy := next((at for at in (10, 11) if at in work.values), None):
        args[Arg.BYTES_MOVED] = work.message(copy).whole(1)
    return args


def _op_args(supplement: Message) -> dict[str, Any]:
    def by_argument(table: Message, read: Any) -> dict[str, Any]:
        keys = (str(key, "utf-8", "replace") for key in table.each(1))
        return dict(zip(keys, map(read, table.messages(2)), strict=False))

    def shapes(listed: Message) -> list[list[int]]:
        return [
            [n for n in shape.values.get(1, ()) if type(n) is int] for shape in listed.messages(1)
        ]

    def dtypes(listed: Message) -> list[str]:
        return [str(name, "utf-8", "replace") for name in listed.each(1)]

    args = {
        "input_shapes": by_argument(supplement.message(5), shapes),
        "input_dtypes": by_argument(supplement.message(6), dtypes),
        "callstack": supplement.text(7),
    }
    return convert_args(args)
