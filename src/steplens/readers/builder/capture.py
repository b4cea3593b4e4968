"""`CaptureBuilder`, and the `RawCapture` that it hands to `resolve`.

A reader states what its file says: each event's kind, name, times, track and arguments. Order,
nesting, launches, collectives, steps and phases are then resolved in the same way for all formats.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
import numpy as np

from steplens.core.arrays import MISSING, NONE, Ints, gather, group_ids
from steplens.core.notes import Notes
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.readers.builder.arguments import KEY_CODES
from steplens.readers.builder.metadata import CaptureMetadata, ExportedCapture
from steplens.readers.rows import ColumnBuffers, EventRows
from steplens.readers.scan.fields import TrackNames, track_name
from steplens.store.columns import Text
from steplens.store.schema import DEVICE_WORK, POINTS, Kind
from steplens.taxonomy.platforms import CATEGORY_PREFIXES

# Events of these kinds lie on a device's stream. All others lie on a host thread.
DEVICE_KINDS = (*DEVICE_WORK, Kind.DEVICE_ANNOTATION, Kind.SYNC)

# The stored names of events that the resolution gives a meaning to.
ALLOCATION_NAME = "[memory]"
OUT_OF_MEMORY_NAME = "[OutOfMemory]"
ALLOCATOR_STATE_NAME = "[snapshot]"
STREAM_SYNC_NAME = "Stream Sync"
STREAM_WAIT_NAME = "Stream Wait Event"

# The category that each kind is stored under. It is Kineto's, where Kineto has one.
CATEGORIES = {
    Kind.STEP: "step_marker",
    Kind.LOADER: "data_loader",
    Kind.ANNOTATION: "user_annotation",
    Kind.OP: "cpu_op",
    Kind.HOST_COLLECTIVE: "host_collective",
    Kind.RUNTIME: "cuda_runtime",
    Kind.PYTHON: "python_function",
    Kind.DEVICE_ANNOTATION: "gpu_user_annotation",
    Kind.KERNEL: "kernel",
    Kind.COLLECTIVE: "device_collective",
    Kind.COPY: "gpu_memcpy",
    Kind.MEMSET: "gpu_memset",
    Kind.SYNC: "cuda_sync",
    Kind.PROFILER: "overhead",
    Kind.ALLOCATION: "cpu_instant_event",
}
# A `DEVICE_ANNOTATION` around one run of a compiled program.
PROGRAM_CATEGORY = "xla_module"
# A `PROFILER` span around a step that the reader has inferred.
INFERRED_STEP_CATEGORY = "iteration"

# Other profilers write these words in lower case with other meanings, so Paddle's match exactly.
_EXACT_KINDS = dict.fromkeys(("Backward", "Optimization", "Communication"), Kind.ANNOTATION)
_EXACT_KINDS["Forward"] = Kind.MODULE
_LOWER_CASE_KINDS = {
    **{category: kind for kind, category in CATEGORIES.items() if kind not in POINTS},
    PROGRAM_CATEGORY: Kind.DEVICE_ANNOTATION,
    INFERRED_STEP_CATEGORY: Kind.PROFILER,
    "operator": Kind.OP,
    "runtime": Kind.RUNTIME,
    "memcpy": Kind.COPY,
    "memset": Kind.MEMSET,
    "cuda_event": Kind.SYNC,
    "cuda_profiler_range": Kind.DEVICE_ANNOTATION,
    "mtia_ccp_events": Kind.DEVICE_ANNOTATION,
    "trace": Kind.PROFILER,
    # Paddle's. It shares `operator`, `kernel`, `memcpy` and `memset` with early Kineto.
    "profilestep": Kind.STEP,
    "dataloader": Kind.LOADER,
    "cudaruntime": Kind.RUNTIME,
    "pythonop": Kind.OP,
    "pythonuserdefined": Kind.ANNOTATION,
}
_VENDOR_CATEGORY = re.compile(rf"(?:{CATEGORY_PREFIXES})_(\w+)")
_VENDOR_KINDS = {
    "runtime": Kind.RUNTIME,
    "driver": Kind.RUNTIME,
    "memcpy": Kind.COPY,
    "memset": Kind.MEMSET,
    "sync": Kind.SYNC,
    "user_annotation": Kind.DEVICE_ANNOTATION,
}


def kind_of_category(category: str | None) -> Kind:
    """The kind of a span with this category, in a trace of any Kineto version or in an export."""
    lower = (category or "").lower()
    if (vendor := _VENDOR_CATEGORY.fullmatch(lower)) and vendor[1] in _VENDOR_KINDS:
        return _VENDOR_KINDS[vendor[1]]
    return _EXACT_KINDS.get(category or "", _LOWER_CASE_KINDS.get(lower, Kind.SPAN))


class RowType(IntEnum):
    """The table that a row of a `RawCapture` goes into. The rows of a flow sort in this order."""

    FLOW_START = 0
    FLOW_STEP = 1
    FLOW_END = 2
    EVENT = 3
    COUNTER = 4
    UNUSED = 5


class RowHead(NamedTuple):
    """The fields that many rows of a `RawCapture` share."""

    type: RowType
    kind: Kind
    category: str | None
    """For a flow, this is the kind of link."""
    pid: str
    tid: str

    @property
    def is_span(self) -> bool:
        return self.type == RowType.EVENT and self.kind not in POINTS


@dataclass
class RawCapture(EventRows[RowHead]):
    """One capture as its file states it: typed, but unsorted and with no links between events."""

    format: str | None
    """None for a Chrome trace, whose events decide whether it is called `pytorch` or `chrome`."""
    metadata: CaptureMetadata
    track_names: TrackNames
    entries: int
    """The number of records in the file, which may differ from the number of rows."""
    is_truncated: bool = False
    section: str = ""
    """Its name among the captures of one document."""
    is_merged: bool = False
    """Whether it is one of several ranks that a tool merged into one trace."""
    exported: ExportedCapture | None = None
    """What an export records besides the events."""
    notes: Notes = field(default_factory=Notes)
    pid: int | None = None
    """Its process, if the file states that apart from the events."""


class TrackId(NamedTuple):
    """A host thread, or for events of `DEVICE_KINDS` a stream."""

    owner: object
    """The id of the process, or the number of the device."""
    id: object


class EventType(NamedTuple):
    """What many events have in common: all but their times, track and per-event values.

    Launches and modules are found by name, so give those as `Kind.RUNTIME` and `Kind.PYTHON`.
    """

    kind: Kind
    name: str
    args: Mapping[str, Any] | None = None
    """Arguments that steplens interprets have an `Arg` as their key. Others are only kept."""
    category: str | None = None
    """The format's own category, or "" for none. The default is the one in `CATEGORIES`."""
    is_counter: bool = False

    @classmethod
    def allocation(cls, args: Mapping[str, Any], category: str | None = None) -> Self:
        """An allocation, or with a negative `Arg.BYTES` a free."""
        return cls(Kind.ALLOCATION, ALLOCATION_NAME, args, category)

    @classmethod
    def counter(cls, name: str, series: Mapping[str, float]) -> Self:
        """One sample of each series of a counter."""
        return cls(Kind.INSTANT, name, series, is_counter=True)


TimedEvent = tuple[int, int, EventType]
"""An event's start and duration in nanoseconds, and the rest."""
SparseValues = Mapping[str, tuple[Ints, Ints]]
"""For some keys of `LIFTED_KEYS`, the positions of the events that have one, and their values."""


def sparse_values(columns: Mapping[str, Ints], null: int = MISSING) -> SparseValues:
    """Converts columns with a value for every event, in which `null` means that it has none."""
    return {key: (np.flatnonzero(v != null), v[v != null]) for key, v in columns.items()}


class CaptureBuilder:
    """Collects the events of one capture, in any order. All times are in nanoseconds."""

    def __init__(self, format_: str) -> None:
        self._format = format_
        self._heads: dict[RowHead, int] = {}
        self._names: dict[str, int] = {}
        self._args: dict[str, int] = {}
        self._track_names: TrackNames = {}
        self._columns = ColumnBuffers()
        self._rows = 0

    def add_columns(
        self,
        track: TrackId,
        start: Ints,
        duration: Ints,
        types: Sequence[EventType],
        type_index: Ints,
        values: SparseValues | None = None,
        own_args: Text | None = None,
    ) -> None:
        """Adds any number of events to one track. Event `i` is of `types[type_index[i]]`.

        Where `own_args` is not null, it is an event's arguments as JSON, in place of its type's.
        """
        pid, tid = map(str, track)
        codes = [self._intern(each, pid, tid) for each in types]
        self._append(start, duration, codes, type_index, values, own_args)

    def add_on_tracks(
        self,
        tracks: Sequence[TrackId],
        track_index: Ints,
        start: Ints,
        duration: Ints,
        types: Sequence[EventType],
        type_index: Ints,
        values: SparseValues | None = None,
    ) -> None:
        """`add_columns` for several tracks at once. Event `i` lies on `tracks[track_index[i]]`."""
        variant, examples = group_ids(track_index, type_index)
        ids = [(str(track.owner), str(track.id)) for track in tracks]
        pairs = zip(type_index[examples].tolist(), track_index[examples].tolist(), strict=True)
        codes = [self._intern(types[type_], *ids[track]) for type_, track in pairs]
        self._append(start, duration, codes, variant, values)

    def _append(
        self,
        start: Ints,
        duration: Ints,
        codes: Sequence[tuple[int, int, int]],
        type_index: Ints,
        values: SparseValues | None,
        own_args: Text | None = None,
    ) -> None:
        columns = np.array(codes, np.int32).reshape(-1, 3).T.copy()
        head, name, args = (gather(column, type_index) for column in columns)
        if own_args is not None:
            known = self._args
            own = np.array([known.setdefault(text, len(known)) for text in own_args.values])
            has_own = own_args.codes >= 0
            args[has_own] = own[own_args.codes[has_own]]
        self._columns.append(start, duration, head, name, args)
        for key, (rows, value) in (values or {}).items():
            keys = np.full(len(rows), KEY_CODES[key], np.uint8)
            self._columns.append(rows + self._rows, keys, value, first_column=5)
        self._rows += len(type_index)

    def add_events(self, track: TrackId, events: Sequence[TimedEvent]) -> None:
        """Adds a few events to one track. Per-event values go among their arguments."""
        times = np.array([event[:2] for event in events], np.int64).reshape(-1, 2)
        types = []
        lifted: dict[str, list[tuple[int, int]]] = {}
        for row, (_, _, type_) in enumerate(events):
            args = dict(type_.args or {})
            for key in [key for key in args if key in KEY_CODES and _is_int64(args[key])]:
                lifted.setdefault(key, []).append((row, args.pop(key)))
            types.append(type_._replace(args=args))
        values = {key: tuple(np.array(pairs, np.int64).T) for key, pairs in lifted.items()}
        self.add_columns(track, times[:, 0], times[:, 1], types, np.arange(len(types)), values)

    def name_track(self, track: TrackId, name: str | None, owner_name: str | None = None) -> None:
        if name:
            self._track_names[str(track.owner), str(track.id)] = track_name(name)
        if owner_name:
            self._track_names[str(track.owner), None] = track_name(owner_name)

    def finish(
        self,
        metadata: CaptureMetadata | None = None,
        entries: int | None = None,
        is_truncated: bool = False,
        section: str = "",
    ) -> RawCapture:
        """Ends the capture. `entries` counts the file's records; by default, the events added."""
        for head in self._heads:
            if head.is_span and (read_back := kind_of_category(head.category)) != head.kind:
                raise ValueError(f"an export of {head} would be read back as {read_back!r}")
        columns = self._columns.finish()
        columns[3:5] = Text(columns[3], list(self._names)), Text(columns[4], list(self._args))
        return RawCapture(  # type: ignore[misc]
            *columns,
            heads=list(self._heads),
            format=self._format,
            metadata=metadata or CaptureMetadata(),
            track_names=self._track_names,
            entries=self._rows if entries is None else entries,
            is_truncated=is_truncated,
            section=section,
        )

    def _intern(self, type_: EventType, pid: str, tid: str) -> tuple[int, int, int]:
        """The codes of an event type's head, name and arguments."""
        kind, name, args, category, is_counter = type_
        category = CATEGORIES.get(kind) if category is None else category or None
        head = RowHead(RowType.COUNTER if is_counter else RowType.EVENT, kind, category, pid, tid)
        text = msgspec.json.encode(args).decode() if args else None
        return (
            self._heads.setdefault(head, len(self._heads)),
            self._names.setdefault(name, len(self._names)),
            self._args.setdefault(text, len(self._args)) if text else NONE,
        )


def _is_int64(value: object) -> bool:
    return type(value) is int and abs(value) < 2**63
