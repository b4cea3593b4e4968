"""Interprets an XPlane's planes, lines and statistics as devices, event kinds and arguments."""

import math
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from steplens.readers.builder.arguments import XPLANE_KEYS, Arg
from steplens.readers.builder.capture import PROGRAM_CATEGORY, EventType
from steplens.store.schema import Kind
from steplens.taxonomy import events as names
from steplens.taxonomy.communication import Communication, hlo_communication, kernel_communication

# Integer statistics that differ from event to event, and the key that each is kept under.
LIFTED_STATS: dict[str, str] = {
    "correlation_id": Arg.CORRELATION,
    "addr": Arg.ADDRESS,
    "allocation_bytes": Arg.BYTES,
    "bytes_allocated": Arg.ALLOCATED,
    **{name: name for name in XPLANE_KEYS},
}
DEALLOCATION = "MemoryDeallocation"

_DEVICE = re.compile(r"/device:(GPU|TPU):(\d+)")
_NUMBER = re.compile(r"\.\d+$")
_DETAIL = re.compile(r"\b(\w+):(\S+)")
_ARRAY = re.compile(r"\b(pred|bf16|[fsu]\d{1,3})\w*\[([\d,]{0,200})\]")
_DTYPES = {"pred": "bool", "bf16": "bfloat16", "f8": "float8"}
_GROUP = re.compile(r"replica_groups=(?:\{\{([\d,]+)\}|\[\d+,(\d{1,9})\])")
_MESH_GROUP = re.compile(r"replica_groups=mesh\[([^\]]{0,400})\][^{]{0,4000}\{([^}]{0,400})\}")
_MESH_AXIS = re.compile(r"'([^']*)'=(\d{1,6})")
_ALLOCATOR = re.compile(r"GPU_(\d+)_")


class LineKind(Enum):
    THREAD = auto()
    INPUT_THREAD = auto()
    STREAM = auto()
    OPS = auto()
    ASYNC_OPS = auto()
    MODULES = auto()
    STEPS = auto()
    DERIVED = auto()
    """A line that repeats the time of other lines."""


def device_of(plane: str) -> str | None:
    """The device of a plane, if any. Further planes, such as a TPU's sparse cores, count apart."""
    if match := _DEVICE.search(plane):
        return " ".join([match[2], *plane[match.end() :].split()])
    return None


def is_tpu(plane: str) -> bool:
    return "/device:TPU" in plane


def line_kind(plane: str, line: str) -> LineKind:
    if "/device:" not in plane:
        return LineKind.INPUT_THREAD if line.startswith("tf_data") else LineKind.THREAD
    if is_tpu(plane) and line in ("XLA Ops", "Sparse Core Ops"):
        return LineKind.OPS
    if is_tpu(plane) and line == "Async XLA Ops":
        return LineKind.ASYNC_OPS
    kinds = {"Steps": LineKind.STEPS, "XLA Modules": LineKind.MODULES}
    is_stream = line.startswith("Stream") and "/device:GPU" in plane
    return LineKind.STREAM if is_stream else kinds.get(line, LineKind.DERIVED)


def classify_event(
    line: LineKind, name: str, stats: Mapping[str, Any], is_instant: bool
) -> EventType:
    """Decides an event's kind, name and arguments. Lifted statistics are None in `stats`."""
    args = {key: value for key, value in stats.items() if value is not None}
    if line in (LineKind.THREAD, LineKind.INPUT_THREAD):
        return _classify_host_event(line, name, stats, args, is_instant)
    if line == LineKind.STREAM:
        return _classify_stream_event(name, args)
    if line in (LineKind.OPS, LineKind.ASYNC_OPS):
        return _classify_hlo(line, name, args)
    category = PROGRAM_CATEGORY if line == LineKind.MODULES else None
    return EventType(Kind.DEVICE_ANNOTATION, name, args, category)


def _classify_host_event(
    line: LineKind, name: str, stats: Mapping[str, Any], args: dict[str, Any], is_instant: bool
) -> EventType:
    if name in ("MemoryAllocation", DEALLOCATION) and "addr" in stats:
        allocator = str(args.get("allocator_name", args.get("index_on_host", "")))
        device = match[1] if (match := _ALLOCATOR.match(allocator)) else allocator
        return EventType.allocation(args | {Arg.MEMORY_DEVICE: device or "unnamed"}, category=name)
    if "step_num" in stats:
        return EventType(Kind.STEP, name, args)
    if "correlation_id" in stats:
        return EventType(Kind.RUNTIME, name, args)
    if is_instant:
        return EventType(Kind.INSTANT, name, args)
    if name.startswith("$"):
        return EventType(Kind.PYTHON, name, args)
    if line == LineKind.INPUT_THREAD:
        return EventType(Kind.SPAN, name, args)
    if names.TF_LOADER.search(name):
        return EventType(Kind.LOADER, name, args)
    if "hlo_op" in stats and not names.HLO_CONTROL_FLOW.match(name):
        collective = _hlo_collective_args(name)
        return EventType(Kind.HOST_COLLECTIVE if collective else Kind.OP, name, args | collective)
    # The JSON form names an op by its type alone.
    if names.TF_OP.match(full_name := str(args.get("long_name", name))):
        return EventType(Kind.OP, full_name, args)
    return EventType(Kind.SPAN, name, args)


def _classify_stream_event(name: str, args: dict[str, Any]) -> EventType:
    args |= _framework_op(args)
    for kind, key in ((Kind.COPY, "Memcpy"), (Kind.MEMSET, "Memset")):
        details = args.get(f"{key.lower()}_details", args.get(f"{key}_details"))
        if details is not None or name.startswith(key):
            parsed = dict(_DETAIL.findall(str(details)))
            size = parsed.get("size", parsed.get("num_bytes", ""))
            if _is_count(size):
                args[Arg.BYTES_MOVED] = int(size)
            return EventType(kind, name, args)
    details = dict(_DETAIL.findall(str(args.get("kernel_details", ""))))
    for key, arg in (("grid", Arg.GRID), ("block", Arg.BLOCK)):
        if all(map(_is_count, extents := details.get(key, "").split(","))):
            args[arg] = list(map(int, extents))
    return EventType(Kind.KERNEL, name, args | _hlo_collective_args(str(args.get("hlo_op", ""))))


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


def _framework_op(args: Mapping[str, Any]) -> dict[str, str]:
    """The argument for the framework's op, which each profiler version puts somewhere else."""
    texts = (str(args.get(key, "")).rstrip(":") for key in ("tf_op", "name", "level 0", "hlo_op"))
    name = next((text for text in texts if text not in ("", "XlaModule", "kernel")), None)
    return {Arg.FRAMEWORK_OP: name} if name else {}


def _classify_hlo(line: LineKind, name: str, args: dict[str, Any]) -> EventType:
    """Classifies an HLO op, whose name is the whole instruction, or in JSON only its start."""
    text = str(args.setdefault("long_name", name))
    name = name.partition(" = ")[0].removeprefix("%")
    category = str(args.get("hlo_category", ""))
    arrays = _ARRAY.findall(str(args.get("shape_with_layout", "")))
    args[Arg.FRAMEWORK_OP] = _framework_op(args).get(Arg.FRAMEWORK_OP, name)
    is_kernel = category == "custom-call"
    category = "" if names.HLO_WRAPPER_CATEGORY.fullmatch(category) else category
    collective = _hlo_collective_args(category or name)
    if is_kernel and not collective:
        collective = _collective_args(kernel_communication(_NUMBER.sub("", name)))
    # Send and receive also serve to reach the host.
    if collective and not names.HLO_COPY.match(category):
        args |= collective | _message_args(arrays, text, collective)
        return EventType(Kind.COLLECTIVE, name, args)
    if line == LineKind.ASYNC_OPS or names.HLO_CONTROL_FLOW.match(category or name):
        return EventType(Kind.DEVICE_ANNOTATION, name, args)
    if "bytes_accessed" in args:
        args[Arg.BYTES_MOVED] = args["bytes_accessed"]
    if "model_flops" in args:
        args.setdefault(Arg.FLOPS, args["model_flops"])
    if arrays:
        args[Arg.DTYPES] = [_dtype(arrays[0][0])]
    kind = Kind.COPY if names.HLO_COPY.match(category or name) else Kind.KERNEL
    return EventType(kind, name, args)


def _hlo_collective_args(name: str) -> dict[str, Any]:
    return _collective_args(hlo_communication(name))


def _collective_args(communication: Communication | None) -> dict[str, Any]:
    return {Arg.COLLECTIVE: communication.operation or ""} if communication else {}


def merge_async_pair(start: EventType, done: EventType) -> EventType:
    """Merges the group, which the `-start` states, with the shape, which the `-done` states."""
    args = dict(start.args or {})
    ending = done.args or {}
    arrays = _ARRAY.findall(str(ending.get("shape_with_layout", "")))
    text = f"{done.name} = {args['long_name']}"
    return start._replace(args=args | _message_args(arrays, text, args))


def _message_args(
    arrays: list[tuple[str, str]], text: str, collective: dict[str, Any]
) -> dict[str, Any]:
    """A collective's group size and element counts, from its result `arrays` and HLO `text`."""
    args: dict[str, Any] = {}
    if group := _GROUP.search(text):
        args[Arg.GROUP_SIZE] = int(group[2]) if group[2] else group[1].count(",") + 1
    elif mesh := _MESH_GROUP.search(text):
        extents = dict(_MESH_AXIS.findall(mesh[1]))
        # A part of an axis is written otherwise, and leaves the size unknown.
        axes = [axis.strip("' ") for axis in mesh[2].split(",")]
        if all(axis in extents for axis in axes):
            args[Arg.GROUP_SIZE] = math.prod(int(extents[axis]) for axis in axes)
    # The shape of an asynchronous start holds its operands as well as its result.
    if len({dtype for dtype, _ in arrays}) != 1 or "-start" in text.partition(" = ")[0]:
        return args
    count = sum(math.prod(int(n) for n in shape.split(",") if n) for _, shape in arrays)
    size = args.get(Arg.GROUP_SIZE, 0)
    operation = collective[Arg.COLLECTIVE]
    inputs = {"all_gather": count // size if size else None, "reduce_scatter": count * size or None}
    sizes = {Arg.INPUT_ELEMENTS: inputs.get(operation, count), Arg.OUTPUT_ELEMENTS: count}
    args[Arg.COLLECTIVE_DTYPE] = _dtype(arrays[0][0])
    return args | sizes if count * max(size, 1) < 2**62 else args


def _dtype(name: str) -> str:
    long = {"f": "float", "s": "int", "u": "uint"}.get(name[0], "") + name[1:]
    return _DTYPES.get(name, long)
