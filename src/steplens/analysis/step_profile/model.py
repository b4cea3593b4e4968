"""The ledger. A baseline file stores it as it is, so a change here is a change of that format."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

_LIMIT = 2**62
Amount = Annotated[int, Meta(ge=0, lt=_LIMIT)]
Change = Annotated[int, Meta(gt=-_LIMIT, lt=_LIMIT)]
Rate = Annotated[float, Meta(ge=0, lt=_LIMIT)]


class Part(StrEnum):
    COMPUTE = "compute"
    COMMUNICATION = "communication"
    COPY = "copy"
    HOST = "host"
    INPUT = "input"
    LATE_RANK = "late_rank"
    QUEUE = "queue"


WORK = (Part.COMPUTE, Part.COMMUNICATION, Part.COPY)


class _Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Place(_Record, frozen=True):
    """What some time was spent on."""

    part: Part
    phase: str | None = None
    module: str | None = None
    caller: str | None = None
    """The outermost op, autograd node or optimizer around the op."""
    forward: str | None = None
    """In backward, the caller whose gradient this is."""
    op: str | None = None
    kernel: str | None = None
    """On the host, the runtime call."""
    compiled: bool = False
    after_sync: str | None = None
    """The op whose wait had drained the device."""
    late_rank: Amount | None = None


class Cell(_Record, frozen=True):
    """Means per usual step and device."""

    at: Place
    wall_ns: Amount = 0
    """Its share of the step. Those of all cells add up to it."""
    shadow_ns: Change = 0
    """Added to that, if the host is charged for the time in which it sets the pace."""
    stall_ns: Change = 0
    """Added to that, if stalls count."""
    error_ns: Amount = 0
    work_ns: Amount = 0
    """Its own duration, hidden or not."""
    calls: Rate = 0.0
    launches: Rate = 0.0
    shapes: str | None = None
    """Those that take the most time."""
    source: str | None = None


class Timing(_Record, frozen=True):
    """One run."""

    steps_ns: list[Amount] = []
    """The usual steps in order, each the mean over the ranks."""
    stalls_ns: list[Amount] = []
    peak_bytes: Amount | None = None
    between_ns: Amount = 0
    """Only in version 1, whose steps left out the time between markers: the mean of that."""
    pause_ns: Amount = 0
    """The time in pauses, divided by the number of steps."""


class Holder(_Record, frozen=True):
    role: str
    op: str | None
    bytes: Amount


class Traffic(_Record, frozen=True):
    """One kind of collective, per step and rank."""

    operation: str
    calls: Rate
    time_ns: Amount
    exposed_ns: Amount
    bytes: Amount | None = None


class Symptom(_Record, frozen=True):
    kind: str
    title: str
    recoverable_ns: Amount
    share: Rate


class Ledger(_Record, frozen=True):
    runs: Annotated[list[Timing], Meta(min_length=1)]
    step_source: str | None = None
    step_kind: str | None = None
    has_plain_steps: bool = False
    """They are a profiler's own, of one kind and with no pause, so version 1 found the same."""
    has_old_steps: bool = False
    """Some run comes from a baseline of version 1."""
    is_complete: bool = True
    on_host: bool = False
    """The host is the device."""
    settings: dict[str, str] = {}
    cells: list[Cell] = []
    shapes: str = ""
    """Digests of the ops' inputs, split by spaces."""
    traffic: list[Traffic] = []
    memory_on_host: bool = False
    holders: list[Holder] = []
    """What was alive at the peak."""
    symptoms: list[Symptom] | None = None
    """None if they were not looked for."""
