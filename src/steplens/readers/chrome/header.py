"""The known top-level keys of a trace. Nothing else up there is ever decoded."""

from typing import Any

import msgspec

from steplens.core.numbers import whole_number
from steplens.readers.chrome.fields import label, rank_list, short_text
from steplens.store.schema import Devices, Groups

METADATA_KEYS = (
    *("host_name", "record_shapes", "with_stack", "with_flops", "with_modules", "profile_memory"),
    *("cuda_runtime_version", "cuda_driver_version", "cupti_version"),
    *("hip_runtime_version", "hip_driver_version", "roctracer_version"),
    *("jax_version", "jaxlib_version"),
)
DISTRIBUTED_KEYS = ("backend", "nccl_version")
HEADER_KEYS = (*METADATA_KEYS, "baseTimeNanoseconds", "distributedInfo", "deviceProperties")

_DEVICE_KEYS = (
    *("name", "totalGlobalMem", "computeMajor", "computeMinor", "numSms", "warpSize"),
    *("maxThreadsPerBlock", "maxThreadsPerMultiprocessor", "regsPerBlock"),
    *("regsPerMultiprocessor", "sharedMemPerBlock", "sharedMemPerBlockOptin"),
    *("sharedMemPerMultiprocessor", "maxSharedMemoryPerMultiProcessor"),
)


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


class Header:
    def __init__(self, members: dict[str, Any]) -> None:
        distributed = next(iter(_objects([members.get("distributedInfo")])), {})
        base = members.get("baseTimeNanoseconds")
        self.base_ns = base if type(base) is int and abs(base) < 2**62 else whole_number(base)
        self.rank = whole_number(distributed.get("rank"), below=2**31)
        self.world_size = whole_number(distributed.get("world_size"), below=2**31)
        found = {key: members.get(key) for key in METADATA_KEYS}
        found |= {key: distributed.get(key) for key in DISTRIBUTED_KEYS}
        self.metadata = {key: text for key, value in found.items() if (text := short_text(value))}
        self._groups = _objects(distributed.get("pg_config"))
        self._devices = _objects(members.get("deviceProperties"))

    @property
    def lists_devices(self) -> bool:
        return bool(self._devices)

    def groups(self) -> Groups:
        return Groups.of(
            [
                {
                    "name": short_text(group.get("pg_name")),
                    "description": short_text(group.get("pg_desc")),
                    "size": whole_number(group.get("pg_size")),
                    "ranks": rank_list(group.get("ranks")),
                }
                for group in self._groups
            ]
        )

    def devices(self, labels: list[str], measured: bool, is_host: bool) -> Devices:
        rows = []
        stated = [{}] * len(labels) if is_host else self._properties(labels)
        for device, properties in zip(labels, stated, strict=True):
            rows.append(
                {
                    "device": device,
                    "measured": measured,
                    "name": short_text(properties.get("name")),
                    "memory_bytes": whole_number(properties.get("totalGlobalMem")),
                    "multiprocessors": whole_number(properties.get("numSms")),
                    "properties": msgspec.json.encode(properties).decode() if properties else None,
                }
            )
        return Devices.of(rows)

    def _properties(self, labels: list[str]) -> list[dict[str, Any]]:
        known = {
            label(device.get("id")): {
                k: device[k] for k in _DEVICE_KEYS if short_text(device.get(k))
            }
            for device in self._devices
        }
        # ROCm's device numbers are not these ids, which does not matter when all are alike.
        alike = len({device.get("name") for device in known.values()}) == 1
        return [known.get(each, next(iter(known.values())) if alike else {}) for each in labels]
