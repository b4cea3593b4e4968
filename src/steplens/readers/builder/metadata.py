"""What a trace says about its job and machine. Values that are out of range become None."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec

from steplens.core.numbers import whole_number
from steplens.readers.scan.fields import label, rank_list, short_text
from steplens.store.schema import Devices, Groups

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
)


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
