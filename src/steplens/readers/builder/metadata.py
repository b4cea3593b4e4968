"""What a trace says besides its events: its job and machine, and what an export recorded.

Values about the job or machine that are out of range become None.
"""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from steplens.core.arrays import NONE
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.core.numbers import whole_number
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.readers.scan.fields import label, rank_list, short_text
from steplens.store.schema import Devices, Groups, Steps, StepSource, Tracks

# The only settings that are kept. A trace's other metadata may hold its author's secrets.
PROFILER_KEYS = (
    *("host_name", "record_shapes", "with_stack", "with_flops", "with_modules", "profile_memory"),
    *("cuda_runtime_version", "cuda_driver_version", "cupti_version"),
    *("hip_runtime_version", "hip_driver_version", "roctracer_version"),
    *("jax_version", "jaxlib_version"),
)
DISTRIBUTED_KEYS = ("backend", "nccl_version")

# The stored keys of the fields of `DeviceProperties`, in order, and of its `other` properties.
_SPEC_KEYS = ("id", "name", "totalGlobalMem", "computeMajor", "computeMinor", "numSms")
_OTHER_KEYS = (
    *("warpSize", "maxThreadsPerBlock", "maxThreadsPerMultiprocessor", "regsPerBlock"),
    *("regsPerMultiprocessor", "sharedMemPerBlock", "sharedMemPerBlockOptin"),
    *("sharedMemPerMultiprocessor", "maxSharedMemoryPerMultiProcessor"),
    *("peakTflops", "peakBandwidthGbS", "clockRateKhz", "vendor"),
)

EXPORT_KEY = "steplens"
EXPORT_VERSION = 3

_MAX_DISTANCE_NS = 2**60
_Time = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class DeviceProperties(NamedTuple):
    """One accelerator of the machine, whether or not the capture used it."""

    device: int | str | None
    name: str | None = None
    memory_bytes: int | None = None
    compute_major: int | None = None
    compute_minor: int | None = None
    multiprocessors: int | None = None
    other: Mapping[str, Any] = {}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Reads an entry of a Chrome trace's `deviceProperties`."""
        return cls._make([*map(stored.get, _SPEC_KEYS), stored])

    def to_stored(self) -> dict[str, Any]:
        known = {**self.other, **dict(zip(_SPEC_KEYS, self, strict=False))}
        return {k: known[k] for k in (*_SPEC_KEYS[1:], *_OTHER_KEYS) if short_text(known.get(k))}


class ProcessGroupInfo(NamedTuple):
    name: str | None
    description: str | None = None
    size: int | None = None
    ranks: Sequence[int] | str | None = None
    """Global ranks, as a list or as its JSON."""


@dataclass
class CaptureMetadata:
    base_ns: int | None = None
    """The time, since 1970, from which the events' times count."""
    rank: int | None = None
    world_size: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Values for `PROFILER_KEYS` and `DISTRIBUTED_KEYS`. They are stored as text."""
    process_groups: Sequence[ProcessGroupInfo] = ()
    accelerators: Sequence[DeviceProperties] = ()

    def __post_init__(self) -> None:
        if not (type(self.base_ns) is int and abs(self.base_ns) < 2**62):
            self.base_ns = whole_number(self.base_ns)
        self.rank = whole_number(self.rank, below=2**31)
        self.world_size = whole_number(self.world_size, below=2**31)
        texts = {k: short_text(self.settings.get(k)) for k in (*PROFILER_KEYS, *DISTRIBUTED_KEYS)}
        self.settings = {key: text for key, text in texts.items() if text}

    def groups(self) -> Groups:
        rows = [
            {
                "name": short_text(group.name),
                "description": short_text(group.description),
                "size": whole_number(group.size),
                "ranks": rank_list(group.ranks),
            }
            for group in self.process_groups
        ]
        return Groups.of(rows)

    def devices(self, labels: list[str], measured: bool, is_host: bool) -> Devices:
        """The table of the devices with these labels. `measured` says if their work is shown."""
        known = {} if is_host else {label(d.device): d.to_stored() for d in self.accelerators}
        # ROCm's device numbers are not these ids, which does not matter when all devices are alike.
        are_alike = len({stored.get("name") for stored in known.values()}) == 1
        rows = []
        for device in labels:
            stored = known.get(device, next(iter(known.values())) if are_alike else {})
            properties = DeviceProperties.from_stored(stored)
            rows.append(
                {
                    "device": device,
                    "measured": measured,
                    "name": short_text(properties.name),
                    "memory_bytes": whole_number(properties.memory_bytes),
                    "multiprocessors": whole_number(properties.multiprocessors),
                    "properties": msgspec.json.encode(stored).decode() if stored else None,
                }
            )
        return Devices.of(rows)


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
    kind: Literal["train", "eval", "prefill", "decode", "mixed", "pause"] | None = None
    host_end_ns: _Time | None = None
    """Absent in version 1, where the host part of a step is its marker."""
    tokens: _Count | None = None
    requests: _Count | None = None
    prefill_tokens: _Count | None = None
    prefill_requests: _Count | None = None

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
