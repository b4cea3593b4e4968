"""A capture: one profiling window of one rank."""

from dataclasses import field, replace
from functools import partial
from typing import get_type_hints

import numpy as np

from steplens.core.arrays import Flags, Ints
from steplens.core.notes import Note
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.store import families, schema
from steplens.store.captured import captured_ops
from steplens.store.columns import TIME, Table, Text
from steplens.store.names import classify

# Formats that hold a state, not a timeline.
MEMORY_SNAPSHOT = "memory-snapshot"
FLIGHT_RECORD = "flight-recorder"
# A format that has steps and phases, and no work.
MONITOR_LOG = "monitor"
# The kind of note on a capture whose times come from a model.
MODELLED = "modelled"
# The kind of note on a capture that is a part of a longer trace.
CUT_NOTE = "cut"
# The kind of note on a capture whose steps follow a marker that the user chose.
STEP_MARKER_NOTE = "step_marker"


@dataclass(frozen=True)
class ProcessInfo:
    """The evidence from which captures are sorted into processes, jobs and runs.

    Times count from the capture's origin.
    """

    pid: int | None = None
    is_host_only: bool = False
    """It shows no device work, and no launch of any."""
    is_truncated: bool = False
    is_merged: bool = False
    """It is one of several ranks that a tool put into one trace."""
    job: int | None = None
    """`Part.job`, if the file is an export."""
    base_ns: int = 0
    """The part of the origin that the file's header gave, which a merged or cut file may lack."""
    end_ns: int = 0
    """When its last step ends."""
    step_numbers: tuple[int, int] | None = None
    """The lowest and highest number of its markers."""
    op_ids: tuple[int, int] | None = None
    """The range of some ops' ids. PyTorch counts them up for as long as a process lives."""
    work: tuple[int, int] = (0, 0)
    """The count and total time of its device work, or else of its ops."""
    marks_ns: tuple[int, ...] = ()
    """The starts of a few events that any copy of the capture is likely to keep."""
    collectives_ns: tuple[tuple[int, int], ...] = ()
    """The start and end of its first collectives."""
    captured_graphs: int = 0
    only_captures: bool = False
    """It captures graphs and replays none, and does little else."""
    unlinked_replays: int = 0
    """The work that it replays from graphs which it does not capture."""


@dataclass(frozen=True)
class CaptureInfo:
    """What is known about a capture without loading its tables."""

    format: str
    origin_ns: int
    """The trace's own clock at time 0 of the tables."""
    length_ns: int
    """From its first event's start to its last one's."""
    entries: int
    """Records in the file, of any kind."""
    member: str = ""
    """Its path inside the archive that it came from."""
    rank: int | None = None
    world_size: int | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    is_export: bool = False
    has_old_steps: bool = False
    """It comes from a saved run of version 1, whose steps left out the time between markers."""
    section: str = ""
    """Its name among the captures of one document."""
    process: ProcessInfo = ProcessInfo()

    @property
    def is_modelled(self) -> bool:
        return any(note.kind == MODELLED for note in self.notes)


@dataclass(frozen=True)
class Tables:
    """All tables of one capture. `store.schema` documents them."""

    devices: schema.Devices
    groups: schema.Groups
    tracks: schema.Tracks
    events: schema.Events
    args: schema.Args
    arg_values: schema.ArgValues
    collectives: schema.Collectives
    waits: schema.Waits
    links: schema.Links
    steps: schema.Steps
    phases: schema.Phases
    counters: schema.Counters
    allocations: schema.Allocations
    allocator_states: schema.AllocatorStates

    def __post_init__(self) -> None:
        names = self.events.name
        if not isinstance(names, schema.NameColumn):
            index = schema.NameIndex(partial(classify, self.events, self.args))
            indexed = schema.NameColumn(names.codes, names.values, index)
            object.__setattr__(self, "events", replace(self.events, name=indexed))

    def name_tables(self) -> dict[str, Table]:
        """The tables that follow from the others. They are cached, but no saved run has them."""
        return dict(zip(NAME_TABLE_TYPES, self.events.name_index.tables, strict=True))

    def kernel_families(self, kernels: Ints) -> Text:
        """The family of each compute kernel, by its name and by where it was launched."""
        return families.kernel_families(self.events, self.args, kernels, self.source_ops(kernels))

    def source_ops(self, work: Ints) -> Ints:
        """The span that each piece of device work comes from, or none.

        For work that a graph replayed, that is the captured op; see `store.captured`.
        """
        captured = captured_ops(self.events, work)
        return np.where(captured >= 0, captured, self.events.op_of(work))

    def op_names(self, work: Ints) -> Text:
        """The op behind each piece of device work: as stated, unless a host op launched it."""
        events = self.events
        spans = events.name.take(self.source_ops(work))
        stated = self.args.op.take(events.args[work])
        if not (is_stated := self.has_stated_op(work)).any():
            return spans
        codes = np.where(is_stated, stated.codes + len(spans.values), spans.codes)
        return Text(codes, [*spans.values, *stated.values]).compacted()

    def has_stated_op(self, work: Ints) -> Flags:
        """Flags the work whose op is in its arguments, and that no host op launched."""
        is_stated = self.args.op.take(self.events.args[work]).codes >= 0
        return is_stated & ~self.events.has_parent_of(work, schema.Kind.OP)

    def by_name(self) -> dict[str, Table]:
        """The tables that readers fill and that a saved run holds."""
        return {name: getattr(self, name) for name in TABLE_TYPES}

    def shifted(self, offset_ns: int) -> Self:
        """The same tables, with every time `offset_ns` later."""
        if not offset_ns:
            return self
        moved = {}
        for name, table in self.by_name().items():
            if (times := _TIME_COLUMNS[name]) and len(table):
                later = {column: getattr(table, column) + offset_ns for column in times}
                moved[name] = table.of_typed(table.columns() | later)
        return replace(self, **moved)  # type: ignore[arg-type]


TABLE_TYPES: dict[str, type[Table]] = get_type_hints(Tables)
NAME_TABLE_TYPES: dict[str, type[Table]] = {
    "names": schema.NameTraits,
    "compiled_kernels": schema.CompiledKernels,
}
ALL_TABLE_TYPES = TABLE_TYPES | NAME_TABLE_TYPES
_TIME_COLUMNS = {
    name: [column for column, type_ in table.types().items() if type_ is TIME]
    for name, table in TABLE_TYPES.items()
}


@dataclass(frozen=True)
class Capture:
    info: CaptureInfo
    tables: Tables
