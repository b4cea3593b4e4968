"""The tables of one capture. Every reader fills these, and every analysis reads only these."""

from collections.abc import Callable
from dataclasses import field, replace
from enum import IntEnum
from functools import cache, cached_property, partial
from typing import Any

import msgspec
import numpy as np

from steplens.core.arrays import NONE, Flags, Floats, Ints, take_or
from steplens.core.intervals import Intervals
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.store.columns import (
    DURATION,
    FLAG,
    INTEGER,
    ORDINAL,
    REAL,
    TEXT,
    TIME,
    Table,
    Text,
    choice,
    column,
    reference,
)
from steplens.taxonomy.tags import Tag, tag_pattern

# What a memory snapshot says of the allocator's state.
POOLED_FREE_ARG = "Free In Pools"
DEVICE_FREE_ARG = "Device Free"
EXPANDABLE_ARG = "Expandable Segments"


def decode_args(text: str | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError:
        return {}  # a number too large for a float


def input_shapes(args: dict[str, Any]) -> object:
    return args.get("Input Dims", args.get("Input dims"))


HOST = "cpu"


class Kind(IntEnum):
    """What an event is. Of two events with the same span, the earlier kind encloses the later."""

    STEP = 0
    LOADER = 1
    ANNOTATION = 2
    SPAN = 3
    OP = 4
    HOST_COLLECTIVE = 5
    LAUNCH = 6
    RUNTIME = 7
    MODULE = 8
    PYTHON = 9
    DEVICE_ANNOTATION = 10
    KERNEL = 11
    COLLECTIVE = 12
    COPY = 13
    MEMSET = 14
    SYNC = 15
    PROFILER = 16
    ALLOCATION = 17
    INSTANT = 18
    # Copies of what ran while a graph was captured. They take no time, and are in no step.
    CAPTURED_OP = 19
    CAPTURED_RANGE = 20
    CAPTURED_MODULE = 21
    CAPTURED_FRAME = 22
    CAPTURED_LAUNCH = 23


KIND_NAMES = [kind.name.lower() for kind in Kind]
KERNELS = (Kind.KERNEL, Kind.COLLECTIVE)
DEVICE_WORK = (*KERNELS, Kind.COPY, Kind.MEMSET)
FRAMES = (Kind.MODULE, Kind.PYTHON)
RUNTIME_CALLS = (Kind.LAUNCH, Kind.RUNTIME)
NAMED_SPANS = (Kind.LOADER, Kind.ANNOTATION, Kind.SPAN, Kind.OP, Kind.HOST_COLLECTIVE)
HOST_SPANS = (Kind.STEP, *NAMED_SPANS, *RUNTIME_CALLS)
POINTS = (Kind.ALLOCATION, Kind.INSTANT)
CAPTURED_SPANS = (Kind.CAPTURED_OP, Kind.CAPTURED_RANGE)
CAPTURED_FRAMES = (Kind.CAPTURED_MODULE, Kind.CAPTURED_FRAME)
CAPTURED = (*CAPTURED_SPANS, *CAPTURED_FRAMES, Kind.CAPTURED_LAUNCH)
OPS = (Kind.OP, Kind.CAPTURED_OP)
# These can tell what the kernels inside them are for.
KERNEL_SCOPES = (*OPS, Kind.ANNOTATION, Kind.CAPTURED_RANGE, Kind.MODULE, Kind.CAPTURED_MODULE)


def among(kind: Ints, *kinds: IntEnum) -> Flags:
    """Which rows are of these kinds. Compares ranges of bytes, far faster than `np.isin`."""
    found = None
    for first, last in _ranges_of(kinds):
        inside: Flags = (kind == first) if first == last else (kind >= first) & (kind <= last)
        found = inside if found is None else np.logical_or(found, inside, out=found)
    return np.zeros(len(kind), bool) if found is None else found


@cache
def _ranges_of(kinds: tuple[IntEnum, ...]) -> list[tuple[int, int]]:
    wanted = set(map(int, kinds))
    firsts = sorted(kind for kind in wanted if kind - 1 not in wanted)
    lasts = sorted(kind for kind in wanted if kind + 1 not in wanted)
    return list(zip(firsts, lasts, strict=True))


class Phase(IntEnum):
    """A part of a training step. Where two apply, the later one wins."""

    OTHER = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    INPUT = 4


class StepSource(IntEnum):
    MARKER = 0
    OPTIMIZER = 1
    SERVING = 2
    REPETITION = 3
    WINDOW = 4
    TRAINER = 5
    GRAPH = 6


TRAIN = "train"
EVAL = "eval"
PREFILL = "prefill"
DECODE = "decode"
MIXED = "mixed"
PAUSE = "pause"
SERVING_KINDS = (PREFILL, DECODE, MIXED)
STEP_KINDS = (TRAIN, EVAL, *SERVING_KINDS, PAUSE)


@dataclass(frozen=True)
class Devices(Table):
    """The devices that a rank used. On a CPU-only run that is the host."""

    device: Text = column(TEXT, "The device's number as the trace gives it, or `cpu`")
    measured: Flags = column(FLAG, "False if the trace does not show this device's work")
    name: Text = column(TEXT, "Product name")
    memory_bytes: Ints = column(INTEGER, "Total memory")
    multiprocessors: Ints = column(INTEGER, "SMs or compute units")
    properties: Text = column(TEXT, "All known properties, as a JSON object")


@dataclass(frozen=True)
class Groups(Table):
    """The process groups that a rank belongs to."""

    name: Text = column(TEXT, "The name that collectives refer to")
    description: Text = column(TEXT, "Such as `default_pg` or `mesh_tp`")
    size: Ints = column(INTEGER, "Number of ranks")
    ranks: Text = column(TEXT, "Global ranks, as a JSON list")


@dataclass(frozen=True)
class Tracks(Table):
    """Host threads and device streams."""

    device: Text = column(TEXT, "The stream's device; null for a host thread")
    pid: Text = column(TEXT, "Process id in the trace")
    tid: Text = column(TEXT, "Thread or stream id in the trace")
    process: Text = column(TEXT, "Name of the process")
    name: Text = column(TEXT, "Name of the thread or stream")


@dataclass(frozen=True)
class NameTraits(Table):
    """What each distinct event name means. From `short_name` on, only of device work."""

    name: Text = column(TEXT, "A name in `events`")
    tags: Text = column(TEXT, "Such as `stream_sync` or `matmul`, split by spaces; null if none")
    role: Text = column(TEXT, "The family that an op, range or module gives the kernels inside it")
    op_family: Text = column(TEXT, "For an op, the family of its work, such as `matmul`")
    short_name: Text = column(TEXT, "Without namespaces, template arguments and parameters")
    family: Text = column(TEXT, "Such as `matmul`, unless `compiled_kernels` has the kernel")
    tensor_cores: Ints = column(ORDINAL, "If it multiplies matrices: 1 on tensor cores, else 0")
    takes_fp32: Flags = column(FLAG, "The name says that the inputs are fp32")
    rounds_to_tf32: Flags = column(FLAG, "It would round fp32 inputs to TF32")
    stays_in_fp32: Flags = column(FLAG, "It would multiply fp32 inputs in full precision")


@dataclass(frozen=True)
class CompiledKernels(Table):
    """The families of the kernels whose category XLA states."""

    name: Text = column(TEXT, "A name in `events`")
    op: Text = column(TEXT, "The `op` in `args`")
    category: Text = column(TEXT, "The argument `hlo_category`")
    family: Text = column(TEXT, "Such as `matmul`")


@dataclass(eq=False)
class NameIndex:
    """The two tables about a capture's names, which are loaded on first use."""

    load: Callable[[], tuple[NameTraits, CompiledKernels]]
    _tagged: dict[tuple[Tag, ...], Flags] = field(default_factory=dict)

    @cached_property
    def tables(self) -> tuple[NameTraits, CompiledKernels]:
        return self.load()

    @cached_property
    def compiled_families(self) -> dict[tuple[str | None, ...], str | None]:
        """The family for each name, op and category."""
        columns = (text.tolist() for text in self.tables[1].columns().values())
        return {row[:-1]: row[-1] for row in zip(*columns, strict=True)}

    def tagged(self, tags: tuple[Tag, ...]) -> Flags:
        """Which rows of `NameTraits` have any of these tags."""
        if tags not in self._tagged:
            labels = {tag.name.lower() for tag in tags}
            self._tagged[tags] = self.tables[0].tags.where(lambda text: labels & {*text.split()})
        return self._tagged[tags]

    def take(self, rows: Ints) -> tuple[NameTraits, CompiledKernels]:
        return self.tables[0].take(rows), self.tables[1]


@dataclass(frozen=True)
class NameColumn(Text):
    """The `name` column of events that are in `Tables`. Its codes are rows of `NameTraits`."""

    index: NameIndex

    def _with_values(self, values: list[str], new_codes: Ints) -> Self:
        used = np.flatnonzero(new_codes >= 0)
        rows = np.empty(len(values), np.int32)
        rows[new_codes[used]] = used
        index = NameIndex(partial(self.index.take, rows))
        return replace(super()._with_values(values, new_codes), index=index)


@dataclass(frozen=True)
class Events(Table):
    """Everything that happened, sorted by track and then by start, outer events first."""

    track: Ints = column(reference("tracks"), "The thread or stream")
    kind: Ints = column(choice(Kind), "What it is")
    name: Text = column(TEXT, "Its name in the trace")
    category: Text = column(TEXT, "Its category in the trace")
    start_ns: Ints = column(TIME, "Start")
    duration_ns: Ints = column(DURATION, "Length; 0 for an instant")
    parent: Ints = column(
        reference("events"),
        "The enclosing host span; for a Python frame its caller; for device work the host span "
        "that launched it",
    )
    frame: Ints = column(
        reference("events"),
        "The innermost Python frame around a host span; for work that a graph replayed, the "
        "`captured_launch` that made its node",
    )
    launch: Ints = column(reference("events"), "The runtime call behind device work or a sync")
    step: Ints = column(ORDINAL, "The step in which it started; for device work, was launched")
    phase: Ints = column(choice(Phase), "Its phase; for device work, that of its launch")
    args: Ints = column(reference("args"), "Its arguments, except those in `arg_values`")

    @property
    def name_index(self) -> NameIndex:
        assert isinstance(self.name, NameColumn), "these events are not in `Tables` yet"
        return self.name.index

    def names_of(self, rows: Ints) -> NameTraits:
        """What the name of each of these events means. No row may be none."""
        return self.name_index.tables[0].take(self.name.codes.take(rows))

    def display_name(self, row: int) -> str:
        """An event's name, which is shortened if it is device work."""
        if int(self.kind[row]) not in DEVICE_WORK:
            return self.name[row] or ""
        return self.name_index.tables[0].short_name[self.name.codes[row]] or ""

    def has_tag(self, rows: Ints, *tags: Tag) -> Flags:
        """Which of these events have any of the tags. A row that is none has no tag."""
        names = self.name.take(rows)
        if not isinstance(self.name, NameColumn):
            # A reader is still building the table.
            return names.where(tag_pattern(*tags).search)
        return take_or(self.name.index.tagged(tags), names.codes, False)

    def with_tag(self, rows: Ints, *tags: Tag) -> Ints:
        """Those of these events that have any of the tags."""
        return rows[self.has_tag(rows, *tags)]

    def with_name(self, rows: Ints, test: Callable[[str], object]) -> Ints:
        """Those of these events whose name passes the test."""
        return rows[self.name.take(rows).where(test)]

    def is_kind(self, *kinds: Kind) -> Flags:
        return among(self.kind, *kinds)

    def of_kind(self, *kinds: Kind) -> Ints:
        return self.is_kind(*kinds).nonzero()[0]

    def spans(self, rows: Ints) -> tuple[Ints, Ints]:
        starts = self.start_ns.take(rows)
        ends = self.duration_ns.take(rows)
        ends += starts
        return starts, ends

    def time_of(self, rows: Ints) -> Intervals:
        """The time in which any of these events runs."""
        return Intervals.union_of(*self.spans(rows))

    def has_parent_of(self, rows: Ints, kind: Kind) -> Flags:
        parent = self.parent.take(rows)
        return (parent >= 0) & among(self.kind.take(parent), kind)

    def work_on(self, tracks: Tracks, device: str) -> Ints:
        """The kernels, copies and memsets of a device."""
        rows = self.of_kind(*DEVICE_WORK)
        return rows[tracks.device.is_in(device).take(self.track.take(rows))]

    def is_replayed(self, work: Ints) -> Flags:
        """Which work was launched as part of a graph."""
        return self.has_tag(self.launch.take(work), Tag.GRAPH_REPLAY)

    def op_of(self, work: Ints) -> Ints:
        """The span that launched each piece of work, or none.

        The op around a graph's launch is not the op that each of its kernels was captured from.
        """
        has_none = self.is_replayed(work) | self.has_parent_of(work, Kind.STEP)
        return np.where(has_none, NONE, self.parent.take(work))

    def origin_of(self, work: Ints) -> Ints:
        """The host event that each piece of device work goes back to, or none."""
        launch = self.launch.take(work)
        return np.where(launch >= 0, launch, self.parent.take(work))


@dataclass(frozen=True)
class Args(Table):
    """Each distinct set of event arguments, once."""

    json: Text = column(TEXT, "The arguments as a JSON object")
    shapes: Text = column(TEXT, "Input shapes, as a JSON list")
    dtypes: Text = column(TEXT, "Input types, as a JSON list")
    scalars: Text = column(TEXT, "Inputs that are not tensors, as a JSON list of texts")
    stack: Text = column(TEXT, "A call stack given as text: outermost frame first, split by `;`")
    op: Text = column(TEXT, "The framework's op, where no span around the event is that op")
    flops: Ints = column(INTEGER, "A kernel's FLOPs, where the trace states them")
    bytes: Ints = column(INTEGER, "Size of a copy or memset, or the stated traffic of a kernel")
    grid: Text = column(TEXT, "A kernel's grid, as a JSON list")
    block: Text = column(TEXT, "A kernel's block, as a JSON list")
    occupancy: Floats = column(REAL, "The profiler's estimate of achieved occupancy, 0 to 1")

    def hlo_categories(self, rows: Ints) -> Text:
        """The category that XLA states in each of these rows. Only compiled work has an `op`."""

        def category(text: str) -> str | None:
            return str(decode_args(text).get("hlo_category")) if "hlo_category" in text else None

        is_compiled = self.op.take(rows).codes >= 0
        return self.json.take(np.where(is_compiled, rows, NONE)).map_text(category)


@dataclass(frozen=True)
class ArgValues(Table):
    """Integer arguments that differ from event to event, such as correlation ids."""

    event: Ints = column(reference("events"), "The event")
    key: Text = column(TEXT, "The argument's name in the trace")
    value: Ints = column(INTEGER, "Its value")


@dataclass(frozen=True)
class Collectives(Table):
    """What each communication event does, as far as the trace says."""

    event: Ints = column(reference("events"), "A `collective` or `host_collective` event")
    operation: Text = column(TEXT, "Such as `all_reduce`, `all_gather` or `send_recv`")
    group_name: Text = column(TEXT, "The process group")
    group_size: Ints = column(INTEGER, "Ranks in the group")
    group_ranks: Text = column(TEXT, "Global ranks of the group, as a JSON list")
    dtype: Text = column(TEXT, "Element type")
    in_bytes: Ints = column(INTEGER, "Size of this rank's input")
    out_bytes: Ints = column(INTEGER, "Size of this rank's output")
    peer: Ints = column(INTEGER, "The global rank at the other end of a send or receive")
    sequence: Ints = column(INTEGER, "The group's count of collectives, alike on all its ranks")
    state: Text = column(TEXT, "In a flight record: `scheduled`, `started` or `completed`")


@dataclass(frozen=True)
class Waits(Table):
    """The waits for device work that the trace states."""

    event: Ints = column(reference("events"), "The `sync` event")
    waiter: Ints = column(reference("events"), "The runtime call, or the work, that had to wait")
    awaited: Ints = column(reference("events"), "The work that had to end first")


@dataclass(frozen=True)
class Links(Table):
    """Arrows between events, other than launches."""

    kind: Text = column(TEXT, "`backward` from a forward op to its gradient; else the flow's own")
    source: Ints = column(reference("events"), "The earlier event")
    target: Ints = column(reference("events"), "The later event")
    source_ns: Ints = column(TIME, "When the arrow leaves")
    target_ns: Ints = column(TIME, "When it arrives")


BACKWARD_LINK = "backward"


BATCH_COLUMNS = ("tokens", "requests", "prefill_tokens", "prefill_requests")


@dataclass(frozen=True)
class Steps(Table):
    """One row per step or pause and device, in order of time within a device."""

    step: Ints = column(ORDINAL, "The marker's number, or a count from 0; null for a pause")
    device: Text = column(TEXT, "The device")
    name: Text = column(TEXT, "The marker's name")
    source: Ints = column(choice(StepSource), "How the step was found")
    kind: Text = column(
        TEXT,
        "`train`, `eval`, `prefill`, `decode`, `mixed` or `pause`; null if the trace does not tell",
    )
    host_start_ns: Ints = column(TIME, "Start of its host part, which is that of the marker")
    host_end_ns: Ints = column(TIME, "End of its host part, where the next one starts")
    host_ns: Ints = column(DURATION, "Length of the marker")
    start_ns: Ints = column(TIME, "Start on the device")
    end_ns: Ints = column(TIME, "End on the device")
    complete: Flags = column(FLAG, "False if the capture cut it or lost its kernels")
    tokens: Ints = column(INTEGER, "Tokens that a serving step ran through the model")
    requests: Ints = column(INTEGER, "Requests in its batch")
    prefill_tokens: Ints = column(INTEGER, "Those of `tokens` that belong to prompts")
    prefill_requests: Ints = column(INTEGER, "Those of `requests` that were still in their prompt")

    @property
    def is_pause(self) -> Flags:
        return self.step < 0

    @property
    def duration_ns(self) -> Ints:
        return self.end_ns - self.start_ns

    def device_time(self) -> Intervals:
        return Intervals.union_of(self.start_ns, self.end_ns)

    def host_time(self) -> Intervals:
        return Intervals.union_of(self.host_start_ns, self.host_end_ns)

    def on_device(self, device: str) -> Self:
        return self.filter(self.device.is_in(device))


@dataclass(frozen=True)
class Phases(Table):
    """The phase that the host was in. Spans of different phases may overlap."""

    phase: Ints = column(choice(Phase), "The phase")
    start_ns: Ints = column(TIME, "Start")
    end_ns: Ints = column(TIME, "End")

    def time_in(self, *phases: Phase) -> Intervals:
        """The time that the host spends in any of these phases."""
        rows = among(self.phase, *phases)
        return Intervals.union_of(self.start_ns[rows], self.end_ns[rows])


@dataclass(frozen=True)
class Counters(Table):
    """Samples of counter tracks."""

    track: Ints = column(reference("tracks"), "The thread that reported it")
    name: Text = column(TEXT, "The counter")
    series: Text = column(TEXT, "The series within the counter")
    time_ns: Ints = column(TIME, "When")
    value: Floats = column(REAL, "The sample")


@dataclass(frozen=True)
class Allocations(Table):
    """Memory allocated and freed."""

    event: Ints = column(reference("events"), "The `allocation` event, whose parent is the op")
    time_ns: Ints = column(TIME, "When")
    device: Text = column(TEXT, "Whose memory")
    address: Ints = column(INTEGER, "The block's address")
    bytes: Ints = column(INTEGER, "Its size; negative when freed")
    allocated_bytes: Ints = column(INTEGER, "In use on the device afterwards")
    reserved_bytes: Ints = column(INTEGER, "Held by the allocator afterwards")


@dataclass(frozen=True)
class AllocatorStates(Table):
    """The allocator when a request failed, or when a snapshot was taken."""

    event: Ints = column(reference("events"), "The instant")
    device: Text = column(TEXT, "Whose memory")
    failed_bytes: Ints = column(INTEGER, "The request that could not be met; null for a snapshot")
    allocated_bytes: Ints = column(INTEGER, "In use")
    reserved_bytes: Ints = column(INTEGER, "Held by the allocator")
    largest_free_bytes: Ints = column(INTEGER, "The largest block that it could hand out")
