"""What an XPlane's planes, lines and statistics mean, in the words of a Kineto trace."""

import math
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from steplens.readers.chrome import vocabulary as words
from steplens.readers.translation import Case
from steplens.taxonomy.communication import Communication, hlo_communication, kernel_communication

# Integer statistics that differ from event to event, and the key that each is kept under.
LIFTED = {
    "correlation_id": "correlation",
    "addr": "Addr",
    "allocation_bytes": "Bytes",
    "bytes_allocated": "Total Allocated",
    **{name: name for name in words.XPLANE_KEYS},
}
FREEING = "MemoryDeallocation"

_DEVICE = re.compile(r"/device:(GPU|TPU):(\d+)")
_TF_OP = re.compile(r"[^\s:]+:[A-Z_]\w*$")
_LOADER = re.compile(r"(^|:)(MultiDevice)?IteratorGetNext\w*(::DoCompute)?$")
_TRANSFER = re.compile(
    r"(copy|(dynamic-(update-)?)?slice)-(start|done)|infeed|outfeed|host[ -](send|recv)|async-copy"
)
# Categories that say how an instruction runs. Its name says what it does.
_WRAPPER = re.compile(r"async(-\w+)?|custom[ -](fusion|call)")
_NUMBER = re.compile(r"\.\d+$")
_HOLDS_OTHERS = re.compile(r"^(while|conditional|call)(\.\d+)?$")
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


def describe(line: Line, name: str, stats: Mapping[str, Any], is_instant: bool) -> Case:
    """A statistic that was lifted is in `stats` as None."""
    args = {key: value for key, value in stats.items() if value is not None}
    if line in (Line.THREAD, Line.INPUT_THREAD):
        return _on_host(line, name, stats, args, is_instant)
    if line == Line.STREAM:
        return _on_stream(name, args)
    if line in (Line.OPS, Line.ASYNC_OPS):
        return _hlo(line, name, args)
    return Case(words.PROGRAM if line == Line.MODULES else "gpu_user_annotation", name, args)


def _on_host(
    line: Line, name: str, stats: Mapping[str, Any], args: dict[str, Any], is_instant: bool
) -> Case:
    if name in ("MemoryAllocation", FREEING) and "addr" in stats:
        allocator = str(args.get("allocator_name", args.get("index_on_host", "")))
        device = match[1] if (match := _ALLOCATOR.match(allocator)) else allocator
        return Case(name, "[memory]", args | {"Device Id": device or "unnamed"}, "i")
    if "step_num" in stats:
        return Case(words.STEP, name, args)
    if "correlation_id" in stats:
        return Case("cuda_runtime", name, args)
    if is_instant:
        return Case(None, name, args, "i")
    if name.startswith("$"):
        return Case("python_function", name, args)
    if line == Line.INPUT_THREAD:
        return Case(None, name, args)
    if _LOADER.search(name):
        return Case(words.LOADER, name, args)
    if "hlo_op" in stats and not _HOLDS_OTHERS.match(name):
        collective = _collective(name)
        return Case(words.HOST_COLLECTIVE if collective else "cpu_op", name, args | collective)
    # The JSON form names an op by its type alone.
    if _TF_OP.match(full_name := str(args.get("long_name", name))):
        return Case("cpu_op", full_name, args)
    return Case(None, name, args)


def _on_stream(name: str, args: dict[str, Any]) -> Case:
    args |= _framework_op(args)
    for category, key in (("gpu_memcpy", "Memcpy"), ("gpu_memset", "Memset")):
        details = args.get(f"{key.lower()}_details", args.get(f"{key}_details"))
        if details is not None or name.startswith(key):
            found = dict(_DETAIL.findall(str(details)))
            size = found.get("size", found.get("num_bytes", ""))
            return Case(category, name, args | ({"bytes": int(size)} if _is_count(size) else {}))
    details = dict(_DETAIL.findall(str(args.get("kernel_details", ""))))
    for key in ("grid", "block"):
        if all(map(_is_count, extents := details.get(key, "").split(","))):
            args[key] = list(map(int, extents))
    return Case("kernel", name, args | _collective(str(args.get("hlo_op", ""))))


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


def _framework_op(args: Mapping[str, Any]) -> dict[str, str]:
    """Every version of the profilers puts it somewhere else."""
    names = (str(args.get(key, "")).rstrip(":") for key in ("tf_op", "name", "level 0", "hlo_op"))
    name = next((name for name in names if name not in ("", "XlaModule", "kernel")), None)
    return {words.FRAMEWORK_OP: name} if name else {}


def _hlo(line: Line, name: str, args: dict[str, Any]) -> Case:
    """The name is the whole HLO instruction, or in JSON only its start."""
    text = str(args.setdefault("long_name", name))
    name, sort = name.partition(" = ")[0].removeprefix("%"), str(args.get("hlo_category", ""))
    arrays = _ARRAY.findall(str(args.get("shape_with_layout", "")))
    args |= _framework_op(args) or {words.FRAMEWORK_OP: name}
    is_kernel = sort == "custom-call"
    sort = "" if _WRAPPER.fullmatch(sort) else sort
    collective = _collective(sort or name)
    if is_kernel and not collective:
        collective = _stated(kernel_communication(_NUMBER.sub("", name)))
    # Send and receive also serve to reach the host.
    if collective and not _TRANSFER.match(sort):
        return Case(words.COLLECTIVE, name, args | collective | _message(arrays, text, collective))
    if line == Line.ASYNC_OPS or _HOLDS_OTHERS.match(sort or name):
        return Case("gpu_user_annotation", name, args)
    if "bytes_accessed" in args:
        args["bytes"] = args["bytes_accessed"]
    if "model_flops" in args:
        args.setdefault("flops", args["model_flops"])
    if arrays:
        args["Input type"] = [_dtype(arrays[0][0])]
    return Case("gpu_memcpy" if _TRANSFER.match(sort or name) else "kernel", name, args)


def _collective(name: str) -> dict[str, Any]:
    return _stated(hlo_communication(name))


def _stated(communication: Communication | None) -> dict[str, Any]:
    return {"Collective name": communication.operation or ""} if communication else {}


def collective_of_pair(start: Case, done: Case) -> Case:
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
        found["Group size"] = int(group[2]) if group[2] else group[1].count(",") + 1
    elif mesh := _MESH_GROUP.search(text):
        extents = dict(_MESH_AXIS.findall(mesh[1]))
        # A part of an axis is written otherwise, and leaves the size unknown.
        axes = [axis.strip("' ") for axis in mesh[2].split(",")]
        if all(axis in extents for axis in axes):
            found["Group size"] = math.prod(int(extents[axis]) for axis in axes)
    if len({dtype for dtype, _ in arrays}) != 1 or "-start" in text.partition(" = ")[0]:
        return found
    count = sum(math.prod(int(n) for n in shape.split(",") if n) for _, shape in arrays)
    size, operation = found.get("Group size", 0), what["Collective name"]
    given = {"all_gather": count // size if size else None, "reduce_scatter": count * size or None}
    sizes = {"In msg nelems": given.get(operation, count), "Out msg nelems": count}
    return found | {"dtype": _dtype(arrays[0][0])} | (sizes if count * max(size, 1) < 2**62 else {})


def _dtype(name: str) -> str:
    long = {"f": "float", "s": "int", "u": "uint"}.get(name[0], "") + name[1:]
    return _DTYPES.get(name, long)
