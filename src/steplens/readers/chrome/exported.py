"""The `steplens` key of an exported trace, which lets one file come apart into its captures."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.readers.scan.raw import RawTrace
from steplens.store.schema import Steps, StepSource, Tracks

EXPORT_KEY = "steplens"
EXPORT_VERSION = 1

_Time = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]


class ExportedTrack(msgspec.Struct):
    lanes: list[tuple[int, int]]
    """The pid and tid pairs that stand for it in the file."""
    pid: str
    tid: str
    process: str | None
    name: str | None


class ExportedStep(msgspec.Struct):
    step: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    device: str
    name: str | None
    source: StepSource
    host_start_ns: _Time
    host_ns: _Time
    start_ns: _Time
    end_ns: _Time
    complete: bool


class ExportedCapture(msgspec.Struct):
    header: dict[str, Any]
    """Top-level keys, as Kineto would write them."""
    tracks: list[ExportedTrack]
    notes: list[Note]
    measured: bool
    steps: list[ExportedStep] | None = None
    """Only for a cut, whose steps depend on events that are no longer there."""
    format: str | None = None
    """That of the original, if it was translated."""

    def named_tracks(self, tracks: Tracks) -> Tracks:
        known = {(track.pid, track.tid): track for track in self.tracks}
        places = zip(tracks.device.tolist(), tracks.pid.tolist(), tracks.tid.tolist(), strict=True)
        return Tracks.of(
            [
                msgspec.structs.asdict(known[pid or "", tid or ""]) | {"device": device}
                for device, pid, tid in places
            ]
        )

    def steps_table(self, origin_ns: int) -> Steps:
        table = Steps.of([msgspec.structs.asdict(step) for step in self.steps or []])
        for times in (table.host_start_ns, table.start_ns, table.end_ns):
            times -= origin_ns
        return table


class Exported(msgspec.Struct):
    version: int
    captures: list[ExportedCapture]


def split_export(raw: RawTrace) -> Iterator[tuple[RawTrace, ExportedCapture | None]]:
    """Each capture's records with their first pids and tids. Any other trace is one capture."""
    if (members := raw.header.get(EXPORT_KEY)) is None:
        yield raw, None
        return
    try:
        exported = msgspec.convert(members, Exported)
    except msgspec.ValidationError:
        exported = None
    if not exported or exported.version > EXPORT_VERSION:
        raise SteplensError("it is an export that this version cannot read; upgrade steplens")
    base = {"baseTimeNanoseconds": raw.header.get("baseTimeNanoseconds")}
    for capture in exported.captures:
        tracks = {(str(p), str(t)): track for track in capture.tracks for p, t in track.lanes}
        part = raw.subset(raw.by_head(lambda head: head[2:] in tracks, bool))  # noqa: B023
        part.heads = [
            head._replace(pid=track.pid, tid=track.tid) if (track := tracks.get(head[2:])) else head
            for head in raw.heads
        ]
        part.header, part.format = capture.header | base, capture.format
        if len(exported.captures) > 1:
            part.entries = len(part.start)
        if len(part.start):
            yield part, capture
