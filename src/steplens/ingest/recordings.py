"""Adds to each capture what `steplens record` noted beside it."""

from dataclasses import replace
from typing import Annotated

import msgspec

from steplens.core.notes import Notes
from steplens.core.recording import SUFFIX, TIMES, VERSION
from steplens.fs.url import Location
from steplens.store.capture import CaptureInfo

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Time = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_TRACE_SUFFIXES = (".pt.trace.json", ".xplane.pb")
_NOTICEABLE = 0.25


class _Recording(msgspec.Struct):
    version: int
    rank: _Count | None = None
    world_size: _Count | None = None
    settings: dict[str, Annotated[str, msgspec.Meta(max_length=1000)]] = {}
    unprofiled_step_ns: _Time | None = None
    profiled_step_ns: _Time | None = None
    export_ns: _Time | None = None
    quickest_profiled_step_ns: _Time | None = None


def recording_beside(trace: Location) -> Location | None:
    """Where `steplens record` would have left its notes."""
    stems = [trace.name.partition(suffix)[0] for suffix in _TRACE_SUFFIXES if suffix in trace.name]
    return trace.with_name(stems[0] + SUFFIX) if stems else None


def with_recording(info: CaptureInfo, name: str, data: bytes, problems: Notes) -> CaptureInfo:
    try:
        recording = msgspec.json.decode(data.decode("utf-8-sig"), type=_Recording)
    except ValueError:
        recording = None
    if not recording or recording.version > VERSION:
        problems.warn("bad_recording", f"{name} is damaged or too new, and was left out")
        return info
    times = {k: str(v) for k in TIMES if (v := getattr(recording, k))}
    notes = Notes(info.notes)
    usual = recording.unprofiled_step_ns
    profiled = recording.quickest_profiled_step_ns or recording.profiled_step_ns
    if usual and profiled and profiled > (1 + _NOTICEABLE) * usual:
        notes.warn(
            "profiler_overhead",
            f"on {{n}} {{rank|ranks}} every recorded step took over {_NOTICEABLE:.0%} longer than "
            "the others; record without stacks, shapes and memory for truer times",
        )
    return replace(
        info,
        rank=recording.rank if info.rank is None else info.rank,
        world_size=info.world_size or recording.world_size,
        metadata=recording.settings | times | info.metadata,
        notes=notes.templates(),
    )
