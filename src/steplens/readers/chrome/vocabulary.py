"""What Kineto's categories, names and argument keys mean, in all its eras."""

import re
from enum import IntEnum

from steplens.readers.scan.raw import Head, RawTrace
from steplens.store.schema import DEVICE_WORK, Kind
from steplens.taxonomy.accelerators import CATEGORY_PREFIXES
from steplens.taxonomy.calls import LAUNCHES, call_pattern

SPAN_PHASES = ("X", "B", "b")
END_PHASES = ("E", "e")
INSTANT_PHASES = ("i", "I", "n", "R")
FLOW_PHASES = ("s", "t", "f")
# Arrows from launch to kernel. Correlation ids say the same, and are there when these are not.
LAUNCH_FLOWS = ("ac2g", "async_cpu_to_gpu", "async_gpu", "async")
BACKWARD_FLOWS = ("fwdbwd", "forward_backward")

# Categories and arguments for what other formats have and Kineto has no word for.
STEP, INFERRED_STEP, LOADER, PROGRAM = "step_marker", "iteration", "data_loader", "xla_module"
COLLECTIVE, HOST_COLLECTIVE = "device_collective", "host_collective"
FRAMEWORK_OP, PROGRESS, LARGEST_FREE = "framework op", "collective state", "Largest Free Block"

OUT_OF_MEMORY, SNAPSHOT = "[OutOfMemory]", "[snapshot]"

DEVICE_KINDS = (*DEVICE_WORK, Kind.DEVICE_ANNOTATION, Kind.SYNC)
_KINDS = {
    "cpu_op": Kind.OP,
    "operator": Kind.OP,
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.PYTHON,
    "runtime": Kind.RUNTIME,
    "kernel": Kind.KERNEL,
    "memcpy": Kind.COPY,
    "memset": Kind.MEMSET,
    "cuda_event": Kind.SYNC,
    "cuda_profiler_range": Kind.DEVICE_ANNOTATION,
    "mtia_ccp_events": Kind.DEVICE_ANNOTATION,
    "trace": Kind.PROFILER,
    "overhead": Kind.PROFILER,
    STEP: Kind.STEP,
    INFERRED_STEP: Kind.PROFILER,
    LOADER: Kind.LOADER,
    PROGRAM: Kind.DEVICE_ANNOTATION,
    COLLECTIVE: Kind.COLLECTIVE,
    HOST_COLLECTIVE: Kind.HOST_COLLECTIVE,
    # Paddle's. It shares `operator`, `kernel`, `memcpy` and `memset` with early Kineto.
    "profilestep": Kind.STEP,
    "dataloader": Kind.LOADER,
    "cudaruntime": Kind.RUNTIME,
    "pythonop": Kind.OP,
    "pythonuserdefined": Kind.ANNOTATION,
}
# Other traces use these words too, in lower case.
_PADDLES_OWN = dict.fromkeys(("Backward", "Optimization", "Communication"), Kind.ANNOTATION)
_PADDLES_OWN["Forward"] = Kind.MODULE
_VENDOR_CATEGORY = re.compile(rf"(?:{CATEGORY_PREFIXES})_(\w+)")
_VENDOR_KINDS = {
    "runtime": Kind.RUNTIME,
    "driver": Kind.RUNTIME,
    "memcpy": Kind.COPY,
    "memset": Kind.MEMSET,
    "sync": Kind.SYNC,
    "user_annotation": Kind.DEVICE_ANNOTATION,
}
# What `torch.autograd.profiler` wrote, with no category, before Kineto.
_LEGACY_PID = "CPU functions"
OP_NAME = re.compile(r"::|Backward\d*$|^(detach_?|record_param_comms)$")
_ARGS_SAMPLED = 100

_HOST_NAMES = (
    (re.compile(r"ProfilerStep#"), Kind.STEP),
    (re.compile(r"enumerate\(Data(Loader|Pipe)\)#"), Kind.LOADER),
    (re.compile(r"(\[pl\]\[profile\])?\[\w+\]\.\w+_dataloader_next"), Kind.LOADER),
    (re.compile(r"(gloo|mpi|ucc):\w"), Kind.HOST_COLLECTIVE),
    # Older files have no category for annotations.
    (re.compile(r"Optimizer\.\w+#|nccl:\w|DistributedDataParallel\.|## "), Kind.ANNOTATION),
)
# Copies and memsets are left out: those of zero bytes rightly have no device work.
_LAUNCH = call_pattern(*LAUNCHES)


class Key(IntEnum):
    """Integer arguments that differ from event to event. Left in, they would defeat interning."""

    CORRELATION = 0
    EXTERNAL_ID = 1
    OLD_EXTERNAL_ID = 2
    SEQUENCE = 3
    ADDRESS = 4
    BYTES = 5
    ALLOCATED = 6
    RESERVED = 7
    RECORDED_DURATION = 8
    EVENT_RECORD = 9
    COLLECTIVE_NUMBER = 10


XPLANE_KEYS = (
    *("step_num", "group_id", "run_id", "id", "parent_id", "iter_num", "flow", "_p", "_c"),
    *("device_offset_ps", "device_duration_ps", "scope_range_id", "element_id", "program_counter"),
    *("bytes_available", "bytes_reserved", "peak_bytes_in_use", "requested_bytes"),
)
LIFTED_KEYS = (
    *("correlation", "External id", "external id", "Sequence number"),
    *("Addr", "Bytes", "Total Allocated", "Total Reserved", "recorded duration ns"),
    *("wait_on_cuda_event_record_corr_id", "Seq"),
    *("Ev Idx", "Record function id", "Python id", "Python parent id", "Profiler Event Index"),
    *("external ts", "cid", "Comms Id", "seq_num"),
    *("peak_allocated", "peak_reserved", *XPLANE_KEYS),
)


def files_ranges_as_ops(raw: RawTrace) -> bool:
    """Kineto had no category for a user's ranges while it named the trace in every op."""
    return any('"Trace iteration"' in text for text in raw.args.values[:_ARGS_SAMPLED])


def is_needed(head: Head) -> bool:
    if head.phase in FLOW_PHASES:
        return head.category not in LAUNCH_FLOWS
    return bool(head.phase)


def kind_of(head: Head) -> Kind:
    """An event's kind, as far as it does not depend on its name."""
    category = (head.category or "").lower()
    if head.phase not in (*SPAN_PHASES, *END_PHASES):
        return Kind.INSTANT
    if (vendors := _VENDOR_CATEGORY.fullmatch(category)) and vendors[1] in _VENDOR_KINDS:
        return _VENDOR_KINDS[vendors[1]]
    if head.category in _PADDLES_OWN:
        return _PADDLES_OWN[head.category]
    return _KINDS.get(category, Kind.OP if head.pid == _LEGACY_PID else Kind.SPAN)


def refined(kind: Kind, name: str) -> Kind:
    if kind == Kind.PYTHON:
        return Kind.MODULE if name.startswith("nn.Module: ") else kind
    if kind == Kind.RUNTIME:
        return Kind.LAUNCH if _LAUNCH.search(name) else kind
    if kind == Kind.INSTANT:
        return Kind.ALLOCATION if name == "[memory]" else kind
    return next((found for pattern, found in _HOST_NAMES if pattern.match(name)), kind)
