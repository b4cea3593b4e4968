"""Reads Paddle's protobuf, which lists each thread's host events with what happened inside them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from steplens.core.errors import SteplensError
from steplens.core.wire import Message, WireError, fields
from steplens.readers.builder.arguments import Arg
from steplens.readers.builder.capture import (
    CaptureBuilder,
    EventType,
    RawCapture,
    TimedEvent,
    TrackId,
    kind_of_category,
)
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.readers.paddle.arguments import RESERVED_MEMORY_NAME, add_window_args, convert_args
from steplens.readers.reader import Reader, ReaderInput
from steplens.store.schema import Kind

FORMAT = "paddle-protobuf"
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
    builder = CaptureBuilder(FORMAT)
    for track, events in by_track.items():
        builder.add_events(track, events)
        builder.name_track(track, extra_info.get(str(track.id)))
    capture = builder.finish(CaptureMetadata(accelerators=devices), is_truncated=is_cut)
    add_window_args(capture, capture.rows_where(lambda head: head.is_span), span, extra_info)
    return [capture]


READER = Reader(FORMAT, lambda head, name: _START.match(head), read_paddle_proto)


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
        return [[n for n in shape.values[1] if type(n) is int] for shape in listed.messages(1)]

    def dtypes(listed: Message) -> list[str]:
        return [str(name, "utf-8", "replace") for name in listed.each(1)]

    args = {
        "input_shapes": by_argument(supplement.message(5), shapes),
        "input_dtypes": by_argument(supplement.message(6), dtypes),
        "callstack": supplement.text(7),
    }
    return convert_args(args)
