"""The machine that a worker ran on, and how much of it was used."""

import numpy as np

from steplens.compat.visualdl.figures import Json, percent
from steplens.compat.visualdl.kernels import blocks_per_sm, occupancy, on_tensor_cores
from steplens.compat.visualdl.profile import Profile
from steplens.compat.visualdl.tree import Type
from steplens.core.arrays import MISSING
from steplens.readers.paddle.window import PROCESS_LOAD, SYSTEM_LOAD
from steplens.store.args import decode_args

_UNKNOWN = "-"


def environment(profile: Profile, workers: int) -> Json:
    def load(key: str) -> float | None:
        fraction = profile.window.get(key)
        return percent(fraction, 1) if isinstance(fraction, int | float) else None

    reply: Json = {
        "device_type": "GPU" if profile.has_gpu else "CPU",
        "CPU": {"process_utilization": load(PROCESS_LOAD), "system_utilization": load(SYSTEM_LOAD)},
    }
    if profile.has_gpu:
        reply["GPU"] = first_device(profile) | _usage(profile)
    return reply | {"num_workers": workers}


def first_device(profile: Profile) -> Json:
    devices = profile.tables.devices
    properties = decode_args(devices.properties[0])
    size = int(devices.memory_bytes[0])
    major = properties.get("computeMajor")
    minor = properties.get("computeMinor")
    return {
        "name": devices.name[0] or _UNKNOWN,
        "memory": _UNKNOWN if size == MISSING else f"{round(size / 2**30, 2)} GB",
        "compute_capability": _UNKNOWN if None in (major, minor) else f"{major}.{minor}",
    }


def utilization(profile: Profile) -> float:
    busy_ns = profile.type_ns(Type.Kernel if profile.has_gpu else Type.Operator)
    return _share_of_steps(profile, busy_ns)


def _share_of_steps(profile: Profile, time_ns: float) -> float:
    """A sum over streams or stages can be longer than the steps."""
    return min(percent(time_ns, int(profile.stages.device_ns.sum())), 100.0)


def _usage(profile: Profile) -> Json:
    events = profile.tree.events
    kernels = profile.kernels
    time_ns = events.duration_ns[kernels]
    blocks = blocks_per_sm(profile)
    occupied = occupancy(profile)
    filled_ns = np.nan_to_num(blocks).clip(max=1) * time_ns
    filled_ns = filled_ns[profile.stages.stage[kernels] >= 0].sum() / len(profile.tables.devices)
    known = ~np.isnan(occupied)
    achieved = percent((occupied * time_ns)[known].sum(), int(time_ns[known].sum()))
    tensor_core_ns = int(time_ns[on_tensor_cores(profile)].sum())
    return {
        "utilization": utilization(profile),
        "sm_efficiency": None if np.isnan(blocks).all() else _share_of_steps(profile, filled_ns),
        "achieved_occupancy": achieved if known.any() else None,
        "tensor_core_percentage": percent(tensor_core_ns, int(time_ns.sum())),
    }
