"""What an XPlane's planes, lines and statistics mean, in the words of a Kineto trace."""

import math
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from steplens.readers.builder.arguments import XPLANE_KEYS, Arg
from steplens.readers.builder.capture import (
    PROGRAM_CATEGORY,
    EventType,
)
from steplens.store.schema import Kind
from steplens.taxonomy.communication import Communication, hlo_communication, kernel_communication
from steplens.taxonomy.events import (
    HLO_CONTROL_FLOW,
    HLO_COPY,
    HLO_WRAPPER_CATEGORY,
    TF_LOADER,
    TF_OP,
)

# Integer statistics that differ from event to event, and the key that each is kept under.
LIFTED: dict[str, str] = {
    "correlation_id": Arg.CORRELATION,
    "addr": Arg.ADDRESS,
    "allocation_bytes": Arg.BYTES,
    "bytes_allocated": Arg.ALLOCATED,
    **{name: name for name in XPLANE_KEYS},
}
FREEING = "MemoryDeallocation"

_DEVICE = re.compile(r"/device:(GPU|TPU):(\d+)")
_NUMBER = re.compile(r"\.\d+$")
_DETAIL = re.compile(r"\b(\w+):(\S+)")
_ARRAY = re.compile(r"\b(pred|bf16|[fsu]\d{1,3})\w*\[([\d,]{0,200})\]")
_DTYPES = {"pred": "bool", "bf16": "bfloat16", "f8": "float8"}
_GROUP = re.compile(r"replica_groups=(?:\{\{([\d,]+)\}|\[\d+,(\d{1,9})\])")
_MESH_GROUP = re.compile(r"replica_groups=mesh\[([^\]]{0,400})\][^{]{0,4000}\{([^}]{0,400})\}")
_MESH_AXIS = re.compile(r"'([^']*)'=(\d{1,6})")
_ALLOCATOR = re.compile(r"GPU_(\d+)_")


class Line(Enum):
    THREAD = auto()
    INPUT_THREAD = auto()
    STREAM = auto()
    OPS = auto()
    ASYNC_OPS = auto()
    MODULES = auto()
    STEPS = auto()
    DERIVED = auto()
    """It repeats the time of other lines."""


def device_of(plane: str) -> str | None:
    """Further planes of one device, such as a TPU's sparse cores, are devices of their own."""
    if match := _DEVICE.search(plane):
        return " ".join([match[2], *plane[match.end() :].split()])
    return None


def is_tpu(plane: str) -> bool:
    return "/device:TPU" in plane


def line_kind(plane: str, line: str) -> Line:
    if "/device:" not in plane:
        return Line.INPUT_THREAD if line.startswith("tf_data") else Line.THREAD
    kinds = {"Steps": Line.STEPS, "XLA Modules": Line.MODULES}
    if is_tpu(plane):
        kinds |= {"XLA Ops": Line.OPS, "Sparse Core Ops": Line.OPS, "Async XLA Ops": Line.ASYNC_OPS}
    is_stream = line.startswith("Stream") and "/device:GPU" in plane
    return Line.STREAM if is_stream else kinds.get(line, Line.DERIVED)


def describe(line: Line, name: str, stats: Mapping[str, Any], is_instant: bool) -> EventType:
    """A statistic that was lifted is in `stats` as None."""
    args = {key: value for key, value in stats.items() if value is not None}
    if line in (Line.THREAD, Line.INPUT_THREAD):
        return _on_host(line, name, stats, args, is_instant)
    if line == Line.STREAM:
        return _on_stream(name, args)
    if line in (Line.OPS, Line.ASYNC_OPS):
        return _hlo(line, name, args)
    return EventType(
        Kind.DEVICE_ANNOTATION, name, args, PROGRAM_CATEGORY if line == Line.MODULES else None
    )


def _on_host(
    line: Line, name: str, stats: Mapping[str, Any], args: dict[str, Any], is_instant: bool
) -> EventType:
    if name in ("MemoryAllocation", FREEING) and "addr" in stats:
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
    if line == Line.INPUT_THREAD:
        return EventType(Kind.SPAN, name, args)
    if TF_LOADER.search(name):
        return EventType(Kind.LOADER, name, args)
    if "hlo_op" in stats and not HLO_CONTROL_FLOW.match(name):
        collective = _collective(name)
        return EventType(Kind.HOST_COLLECTIVE if collective else Kind.OP, name, args | collective)
    # The JSON form names an op by its type alone.
    if TF_OP.match(full_name := str(args.get("long_name", name))):
        return EventType(Kind.OP, full_name, args)
    return EventType(Kind.SPAN, name, args)


def _on_stream(name: str, args: dict[str, Any]) -> EventType:
    args |= _framework_op(args)
    for kind, key in ((Kind.COPY, "Memcpy"), (Kind.MEMSET, "Memset")):
        details = args.get(f"{key.lower()}_details", args.get(f"{key}_details"))
        if details is not None or name.startswith(key):
            found = dict(_DETAIL.findall(str(details)))
            size = found.get("size", found.get("num_bytes", ""))
            return EventType(
                kind, name, args | ({Arg.BYTES_MOVED: int(size)} if _is_count(size) else {})
            )
    details = dict(_DETAIL.findall(str(args.get("kernel_details", ""))))
    for key, arg in (("grid", Arg.GRID), ("block", Arg.BLOCK)):
        if all(map(_is_count, extents := details.get(key, "").split(","))):
            args[arg] = list(map(int, extents))
    return EventType(Kind.KERNEL, name, args | _collective(str(args.get("hlo_op", ""))))


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


def _framework_op(args: Mapping[str, Any]) -> dict[str, str]:
    """Every version of the profilers puts it somewhere else."""
    names = (str(args.get(key, "")).rstrip(":") for key in ("tf_op", "name", "level 0", "hlo_op"))
    name = next((name for name in names if name not in ("", "XlaModule", "kernel")), None)
    return {Arg.FRAMEWORK_OP: name} if name else {}


def _hlo(line: Line, name: str, args: dict[str, Any]) -> EventType:
    """The name is the whole HLO instruction, or in JSON only its start."""
    text = str(args.setdefault("long_name", name))
    name, sort = name.partition(" = ")[0].removeprefix("%"), str(args.get("hlo_category", ""))
    arrays = _ARRAY.findall(str(args.get("shape_with_layout", "")))
    args[Arg.FRAMEWORK_OP] = _framework_op(args).get(Arg.FRAMEWORK_OP, name)
    is_kernel = sort == "custom-call"
    sort = "" if HLO_WRAPPER_CATEGORY.fullmatch(sort) else sort
    collective = _collective(sort or name)
    if is_kernel and not collective:
        collective = _stated(kernel_communication(_NUMBER.sub("", name)))
    # Send and receive also serve to reach the host.
    if collective and not HLO_COPY.match(sort):
        return EventType(
            Kind.COLLECTIVE, name, args | collective | _message(arrays, text, collective)
        )
    if line == Line.ASYNC_OPS or HLO_CONTROL_FLOW.match(sort or name):
        return EventType(Kind.DEVICE_ANNOTATION, name, args)
    if "bytes_accessed" in args:
        args[Arg.BYTES_MOVED] = args["bytes_accessed"]
    if "model_flops" in args:
        args.setdefault(Arg.FLOPS, args["model_flops"])
    if arrays:
        args[Arg.DTYPES] = [_dtype(arrays[0][0])]
    return EventType(Kind.COPY if HLO_COPY.match(sort or name) else Kind.KERNEL, name, args)


def _collective(name: str) -> dict[str, Any]:
    return _stated(hlo_communication(name))


def _stated(communication: Communication | None) -> dict[str, Any]:
    return {Arg.COLLECTIVE: communication.operation or ""} if communication else {}


def collective_of_pair(start: EventType, done: EventType) -> EventType:
    """The group is stated on the `-start`, and the result's shape on the `-done`."""
    args = dict(start.args or {})
    ending = done.args or {}
    arrays = _ARRAY.findall(str(ending.get("shape_with_layout", "")))
    text = f"{done.name} = {args['long_name']}"
    return start._replace(args=args | _message(arrays, text, args))


def _message(arrays: list[tuple[str, str]], text: str, what: dict[str, Any]) -> dict[str, Any]:
    """The shape is the result's, and that of an asynchronous start holds its operands as well."""
    found: dict[str, Any] = {}
    if group := _GROUP.search(text):
        found[Arg.GROUP_SIZE] = int(group[2]) if group[2] else group[1].count(",") + 1
    elif mesh := _MESH_GROUP.search(text):
        extents = dict(_MESH_AXIS.findall(mesh[1]))
        # A part of an axis is written otherwise, and leaves the size unknown.
        axes = [axis.strip("' ") for axis in mesh[2].split(",")]
        if all(axis in extents for axis in axes):
            found[Arg.GROUP_SIZE] = math.prod(int(extents[axis]) for axis in axes)
    if len({dtype for dtype, _ in arrays}) != 1 or "-start" in text.partition(" = ")[0]:
        return found
    count = sum(math.prod(int(n) for n in shape.split(",") if n) for _, shape in arrays)
    size, operation = found.get(Arg.GROUP_SIZE, 0), what[Arg.COLLECTIVE]
    given = {"all_gather": count // size if size else None, "reduce_scatter": count * size or None}
    sizes = {Arg.INPUT_ELEMENTS: given.get(operation, count), Arg.OUTPUT_ELEMENTS: count}
    return (
        found
        | {Arg.COLLECTIVE_DTYPE: _dtype(arrays[0][0])}
        | (sizes if count * max(size, 1) < 2**62 else {})
    )


def _dtype(name: str) -> str:
    long = {"f": "float", "s": "int", "u": "uint"}.get(name[0], "") + name[1:]
    return _DTYPES.get(name, long)
