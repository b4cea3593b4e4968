"""Paddle's protobuf: for each thread a flat list of nodes, each with what happened inside it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from steplens.core.errors import SteplensError
from steplens.core.notes import Notes
from steplens.core.wire import Message, WireError, fields
from steplens.readers.paddle.window import with_window
from steplens.readers.paddle.words import RESERVING, translated
from steplens.readers.scan.raw import RawTrace
from steplens.readers.streams import Stream
from steplens.readers.translation import Case, Records

FORMAT = "paddle-protobuf"
# A version such as 1.0.2, and then the span's number.
_START = re.compile(rb"\n[\x05-\x0a]\d+\.\d+\.\d+\x10")
_SPAN, _THREAD, _EXTRA, _DEVICE = 2, 3, 4, 5
_TYPES = (
    *("Operator", "Dataloader", "ProfileStep", "CudaRuntime", "Kernel", "Memcpy", "Memset"),
    *("UserDefined", "OperatorInner", "Forward", "Backward", "Optimization", "Communication"),
    *("PythonOp", "PythonUserDefined", "DygraphKernelLaunch"),
)
_MEMORY_TYPES = ("Allocate", "Free", "ReservedAllocate", "ReservedFree")
_MEMORY_FIELDS = {3: "Addr", 6: "Bytes", 8: "Total Allocated", 9: "Total Reserved"}
_MEMORY_FIELDS |= {10: "peak_allocated", 11: "peak_reserved"}
_DEVICE_FIELDS = {1: "id", 3: "totalGlobalMem", 4: "computeMajor", 5: "computeMinor", 13: "numSms"}

_Record = tuple[tuple[int, int], tuple[int, int, Case]]


def is_paddle_proto(start: bytes) -> bool:
    return bool(_START.match(start))


def read_paddle_proto(stream: Stream, notes: Notes) -> RawTrace:
    records, is_cut = Records(FORMAT), False
    by_place = defaultdict(list)
    extra_info, devices, span = {}, [], None
    try:
        data = stream.read_rest()
        for number, value in fields(data, keep_cut=True):
            if not isinstance(value, memoryview):
                span = value if number == _SPAN else span
            elif number == _THREAD:
                for node in (v for n, v in fields(value) if n == 2 and isinstance(v, memoryview)):
                    for place, record in _node(Message(node)):
                        by_place[place].append(record)
            elif number == _EXTRA:
                extra_info[Message(value).text(1)] = Message(value).text(2)
            elif number == _DEVICE:
                device = Message(value)
                known = {key: device.whole(at) for at, key in _DEVICE_FIELDS.items()}
                devices.append(known | {"name": device.text(2)})
    except WireError:
        is_cut = True
        if not by_place:
            raise SteplensError("it is a Paddle trace that is cut short; copy it again") from None
        notes.warn(
            "truncated",
            f"{stream.label} is truncated or damaged; the events before that were read. Copy or "
            "record it again for the rest",
        )
    for place, own in by_place.items():
        records.add_each(place, own)
        records.name(place, extra_info.get(str(place[1])), None)
        records.entries += len(own)
    records.header["deviceProperties"] = devices
    return with_window(records.finish(is_cut), span, extra_info)


def _span(event: Message, start: int, case: Case) -> tuple[int, int, Case]:
    """The end is the field after the start."""
    begun, ended = (min(max(event.whole(at), 0), 2**62) for at in (start, start + 1))
    return begun, ended - begun, case


def _type(event: Message, names: tuple[str, ...] = _TYPES) -> str:
    return names[number] if 0 <= (number := event.whole(2)) < len(names) else f"Type{number}"


def _node(node: Message) -> Iterator[_Record]:
    host = node.message(3)
    if node.whole(2) >= 0:
        args = _supplement(node.message(6).message(1)) if 6 in node.values else None
        yield (host.whole(5), host.whole(6)), _span(host, 3, Case(_type(host), host.text(1), args))
    for runtime in node.messages(4):
        call = runtime.message(1)
        case = Case("CudaRuntime", call.text(1), {"correlation": call.whole(6)})
        yield (call.whole(4), call.whole(5)), _span(call, 2, case)
        for work in (each.message(1) for each in runtime.messages(2)):
            case = Case(_type(work), work.text(1), _work_args(work))
            yield (work.whole(5), work.whole(7)), _span(work, 3, case)
    for memory in (each.message(1) for each in node.messages(5)):
        kind = _type(memory, _MEMORY_TYPES)
        sizes = {key: memory.whole(at) for at, key in _MEMORY_FIELDS.items()}
        name = RESERVING if kind.startswith("Reserved") else "[memory]"
        case = Case(kind, name, translated({"place": memory.text(7)}) | sizes, "i")
        yield (memory.whole(4), memory.whole(5)), (min(max(memory.whole(1), 0), 2**62), 0, case)


def _work_args(work: Message) -> dict[str, Any]:
    args: dict[str, Any] = {"correlation": work.whole(8), "context": work.whole(6)}
    if 9 in work.values:
        kernel = work.message(9)
        args["block"], args["grid"] = ([kernel.whole(at + n) for n in range(3)] for at in (1, 4))
        args["shared memory"] = kernel.whole(7) + kernel.whole(8)
        args["registers per thread"] = kernel.whole(9)
        args["blocks per SM"], args["warps per SM"] = kernel.real(15), kernel.real(16)
        if (occupancy := kernel.real(17)) is not None:
            args["est. achieved occupancy %"] = 100 * occupancy
    elif copy := next((at for at in (10, 11) if at in work.values), None):
        args["bytes"] = work.message(copy).whole(1)
    return args


def _supplement(supplement: Message) -> dict[str, Any]:
    def by_argument(table: Message, read: Any) -> dict[str, Any]:
        keys = (str(key, "utf-8", "replace") for key in table.each(1))
        return dict(zip(keys, map(read, table.messages(2)), strict=False))

    def shapes(listed: Message) -> list[list[int]]:
        return [[n for n in shape.values[1] if type(n) is int] for shape in listed.messages(1)]

    def dtypes(listed: Message) -> list[str]:
        return [str(name, "utf-8", "replace") for name in listed.each(1)]

    return translated(
        {
            "input_shapes": by_argument(supplement.message(5), shapes),
            "input_dtypes": by_argument(supplement.message(6), dtypes),
            "callstack": supplement.text(7),
        }
    )
