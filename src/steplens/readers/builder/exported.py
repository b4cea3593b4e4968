"""The `steplens` key of an exported trace, which records what its events alone do not tell."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from steplens.core.arrays import NONE
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.store.schema import Steps, StepSource, Tracks

EXPORT_KEY = "steplens"
EXPORT_VERSION = 2

_MAX_DISTANCE_NS = 2**60
_Time = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]


class ExportedTrack(msgspec.Struct):
    lanes: list[tuple[int, int]]
    """The pid and tid pairs under which the track's events are written in the file."""
    pid: str
    tid: str
    process: str | None
    name: str | None


class ExportedStep(msgspec.Struct):
    step: Annotated[int, msgspec.Meta(ge=NONE, lt=2**31)]
    device: str
    name: str | None
    source: StepSource
    host_start_ns: _Time
    host_ns: Annotated[int, msgspec.Meta(ge=0, le=_MAX_DISTANCE_NS)]
    start_ns: _Time
    end_ns: _Time
    complete: bool
    kind: Literal["train", "eval", "pause"] | None = None
    host_end_ns: _Time | None = None
    """Absent in version 1, where the host part of a step is its marker."""

    @property
    def host_end(self) -> int:
        return self.host_start_ns + self.host_ns if self.host_end_ns is None else self.host_end_ns


class ExportedCapture(msgspec.Struct):
    header: dict[str, Any]
    """Top-level keys, as Kineto would write them."""
    tracks: list[ExportedTrack]
    notes: list[Note]
    measured: bool
    steps: list[ExportedStep] | None = None
    """Present only if the events do not give the steps: in a cut, or with a user's marker."""
    format: str | None = None
    """The format of the original, or None if that was a Chrome trace."""
    job: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    is_helper: bool = False

    def __post_init__(self) -> None:
        if not all(0 <= note.count < 2**62 for note in self.notes):
            raise ValueError("a note has no count")
        reached: dict[str, tuple[int, int]] = {}
        for step in self.steps or ():
            on_host, on_device = reached.get(step.device, (step.host_start_ns, step.start_ns))
            is_in_order = on_host <= step.host_start_ns <= step.host_end
            if not (is_in_order and on_device <= step.start_ns <= step.end_ns):
                raise ValueError(f"step {step.step} is out of order")
            reached[step.device] = step.host_end, step.end_ns

    def restore_track_names(self, tracks: Tracks) -> Tracks:
        known = {(track.pid, track.tid): track for track in self.tracks}
        ids = zip(tracks.pid.tolist(), tracks.tid.tolist(), strict=True)
        rows = [msgspec.structs.asdict(known[pid or "", tid or ""]) for pid, tid in ids]
        return replace(Tracks.of(rows), device=tracks.device)

    def steps_table(self, origin_ns: int) -> Steps:
        """The recorded steps, with times that count from `origin_ns`."""
        for step in self.steps or ():
            times = step.host_start_ns, step.host_end, step.start_ns, step.end_ns
            if any(abs(time - int(origin_ns)) > _MAX_DISTANCE_NS for time in times):
                raise _damage_error(f"step {step.step} is decades from its events")
        rows = [msgspec.structs.asdict(s) | {"host_end_ns": s.host_end} for s in self.steps or ()]
        table = Steps.of(rows)
        for column in (table.host_start_ns, table.host_end_ns, table.start_ns, table.end_ns):
            column -= origin_ns
        return table


class _ExportVersion(msgspec.Struct):
    version: int


class ExportManifest(_ExportVersion):
    captures: list[ExportedCapture]


def _damage_error(cause: object) -> SteplensError:
    return SteplensError(f"it is a damaged export ({cause}); export it again")


def parse_export(member: object) -> ExportManifest:
    """Validates the value of `EXPORT_KEY`."""
    try:
        if msgspec.convert(member, _ExportVersion).version > EXPORT_VERSION:
            raise SteplensError("it is an export that this version cannot read; upgrade steplens")
        return msgspec.convert(member, ExportManifest)
    except msgspec.ValidationError as error:
        raise _damage_error(error) from None
