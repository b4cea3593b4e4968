"""The overview and distributed routes.

The first show the machine and its use, a step by stage, and a stage by event type. The second set
communication against computation, on every worker of a span.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from steplens.compat.visualdl.kernels import blocks_per_sm, occupancy, on_tensor_cores
from steplens.compat.visualdl.profile import GPU_TYPES, WHOLE_STEP, ModelStage, PaddleType, Profile
from steplens.compat.visualdl.protocol import STATS_COLUMNS, Json, Query, device_columns, percent
from steplens.compat.visualdl.totals import SpanCalls, TimeStats
from steplens.core.arrays import MISSING, Flags
from steplens.core.errors import SteplensError
from steplens.core.trees import nearest_ancestor
from steplens.readers.paddlepaddle import PROCESS_LOAD, SYSTEM_LOAD
from steplens.store.schema import Kind, decode_args

Workers: TypeAlias = Iterable[tuple[str, Profile]]

ALL = "All"
_UNKNOWN = "-"
_SERIES = (WHOLE_STEP, "Communication", "Computation", "Overlap", "Others")
_COMMUNICATING_OP = re.compile("allreduce|broadcast|rpc", re.IGNORECASE)


def _label(type_: PaddleType) -> str:
    """Names an event type. The user's ranges take the name of the uncounted native ones."""
    return (PaddleType.UserDefined if type_ is PaddleType.PythonUserDefined else type_).name


def host_stats(profile: Profile) -> dict[str, TimeStats]:
    stages = profile.stages
    own = {stage.name: TimeStats.of(ranges.time_ns) for stage, ranges in stages.ranges.items()}
    return {WHOLE_STEP: TimeStats.of(stages.host_ns)} | own


def _kernel_stats(profile: Profile, name: str, calls: int) -> TimeStats:
    """The minimum and maximum are of steps with kernels, and the mean is over the host's calls."""
    stage = None if name == WHOLE_STEP else ModelStage[name]
    per_step = profile.kernel_ns.sum(axis=0) if stage is None else profile.kernel_ns[stage]
    total_ns = profile.type_ns(PaddleType.Kernel, stage)
    return replace(TimeStats.of(per_step[per_step > 0]), calls=calls, total_ns=total_ns)


def model_perspective(profile: Profile, query: Query) -> Json:
    def rows(by_name: dict[str, TimeStats]) -> list[Json]:
        all_ns = by_name[WHOLE_STEP].total_ns
        return [stats.row(name, query.unit, all_ns) for name, stats in by_name.items()]

    host = host_stats(profile)
    reply = {"column_name": STATS_COLUMNS, "cpu": rows(host)}
    if profile.has_gpu:
        reply["gpu"] = rows({name: _kernel_stats(profile, name, host[name].calls) for name in host})
    return reply


def model_perspective_perstep(profile: Profile, query: Query) -> Json:
    stages = profile.stages
    order = np.argsort(stages.numbers, kind="stable")
    times = (
        profile.kernel_ns[stage] if query.on_gpu else stages.host_per_step(stage)
        for stage in stages.ranges
    )
    return {
        "order": [stage.name for stage in stages.ranges],
        "steps": sorted(stages.numbers),
        "data": [list(map(query.unit, per_step[order].tolist())) for per_step in times],
    }


def event_type_perspective(profile: Profile, query: Query) -> Json:
    on_gpu = query.on_gpu
    charts = {}
    for type_, by_stage in profile.type_times.items():
        if (type_ in GPU_TYPES) == on_gpu:
            keys = [stage.name for stage in by_stage]
            times = by_stage.values()
            series = {
                "calling_times": [each.calls for each in times],
                "durations": [query.unit(each.time_ns) for each in times],
                "ratios": [percent(each.time_ns, profile.type_ns(type_)) for each in times],
            }
            charts[_label(type_)] = {n: {"key": keys, "value": v} for n, v in series.items()}
    return {"order": list(charts), **charts}


def event_type_model_perspective(profile: Profile, query: Query) -> Json:
    stages = sorted({stage for by_stage in profile.type_times.values() for stage in by_stage})
    return {
        "order": list(map(_label, profile.type_times)),
        "phase_type": [WHOLE_STEP, *(stage.name for stage in stages)],
        "data": [
            [query.unit(profile.type_ns(type_, stage)) for stage in (None, *stages)]
            for type_ in profile.type_times
        ],
    }


def userdefined_perspective(profile: Profile, query: Query) -> Json:
    tree = profile.tree
    calls = SpanCalls.of(tree, tree.depth_first(tree.rows(PaddleType.PythonUserDefined)))
    grand_totals = calls.grand_totals(profile.has_gpu)
    return {
        "column_name": ["name", "calls", *device_columns(profile.has_gpu)],
        "has_gpu": profile.has_gpu,
        "events": [total.row(query.unit, *grand_totals) for total in calls.totals()],
    }


def environment(profile: Profile, workers: int) -> Json:
    def load(key: str) -> float | None:
        fraction = profile.window.get(key)
        return percent(fraction, 1) if isinstance(fraction, int | float) else None

    reply: Json = {
        "device_type": "GPU" if profile.has_gpu else "CPU",
        "CPU": {"process_utilization": load(PROCESS_LOAD), "system_utilization": load(SYSTEM_LOAD)},
    }
    if profile.has_gpu:
        reply["GPU"] = _first_device(profile) | _gpu_usage(profile)
    return reply | {"num_workers": workers}


def _first_device(profile: Profile) -> Json:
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


def _utilization(profile: Profile) -> float:
    busy_ns = profile.type_ns(PaddleType.Kernel if profile.has_gpu else PaddleType.Operator)
    return _share_of_steps(profile, busy_ns)


def _share_of_steps(profile: Profile, time_ns: float) -> float:
    """Returns a percentage, capped because a sum over streams or stages can exceed the steps."""
    return min(percent(time_ns, int(profile.stages.device_ns.sum())), 100.0)


def _gpu_usage(profile: Profile) -> Json:
    kernels = profile.kernels
    time_ns = profile.tree.events.duration_ns[kernels]
    blocks = blocks_per_sm(profile)
    occupied = occupancy(profile)
    filled_ns = np.nan_to_num(blocks).clip(max=1) * time_ns
    filled_ns = filled_ns[profile.stages.stage[kernels] >= 0].sum() / len(profile.tables.devices)
    known = ~np.isnan(occupied)
    achieved = percent((occupied * time_ns)[known].sum(), int(time_ns[known].sum()))
    tensor_core_ns = int(time_ns[on_tensor_cores(profile)].sum())
    return {
        "utilization": _utilization(profile),
        "sm_efficiency": None if np.isnan(blocks).all() else _share_of_steps(profile, filled_ns),
        "achieved_occupancy": achieved if known.any() else None,
        "tensor_core_percentage": percent(tensor_core_ns, int(time_ns.sum())),
    }


def distributed_info(workers: Workers, query: Query) -> list[Json]:
    return [_worker_row(name, profile) for name, profile in workers]


def _worker_row(name: str, profile: Profile) -> Json:
    tables = profile.tables
    device = _first_device(profile)
    threads = tables.events.track[profile.tree.type <= PaddleType.CudaRuntime]
    return {
        "worker_name": name,
        "process_id": f"pid: {tables.tracks.pid[threads[0]] if len(threads) else '-'}",
        "device_id": f"GPU{tables.devices.device[0]}" if profile.has_gpu else "CPU",
        "name": device["name"],
        "memory": device["memory"],
        "computeCapability": device["compute_capability"],
        "utilization": f"{_utilization(profile)}%",
    }


def distributed_steps(workers: Workers, query: Query) -> list[object] | None:
    return next(([ALL, *sorted(profile.stages.numbers)] for _, profile in workers), None)


def distributed_histogram(workers: Workers, query: Query) -> Json:
    columns = {}
    step = query.text("step")
    is_known = False
    for name, profile in workers:
        chosen = np.array([step in (ALL, str(number)) for number in profile.stages.numbers])
        columns[name] = _series_times(profile, chosen)
        is_known |= bool(chosen.any())
    if columns and not is_known:
        raise SteplensError(f"there is no step {step!r}; choose one from distributed/steps")
    return {
        "order": _SERIES,
        "worker_name": list(columns),
        "data": [[query.unit(own[at]) for own in columns.values()] for at in range(len(_SERIES))],
    }


def _series_times(profile: Profile, chosen_steps: Flags) -> tuple[int, ...]:
    is_chosen = np.append(chosen_steps, False)[profile.stages.step]
    communication, computation = (
        profile.covered(np.flatnonzero(is_chosen & flags)) for flags in _classify_events(profile)
    )
    step_ns = int(profile.stages.device_ns[chosen_steps].sum())
    overlap = communication & computation
    rest = step_ns - (communication | computation).length
    return step_ns, communication.length, computation.length, overlap.length, rest


def _classify_events(profile: Profile) -> tuple[Flags, Flags]:
    """Flags the events that communicate, and those that compute."""
    tree = profile.tree
    kernels = profile.kernels
    communicates = tree.type == PaddleType.Communication
    is_operator = tree.type == PaddleType.Operator
    if not profile.has_gpu:
        return communicates, is_operator & (profile.stages.stage != ModelStage.Dataloader)
    if profile.is_paddle:
        # Only for Paddle, since PyTorch has ops such as `aten::broadcast_tensors`.
        communicates |= is_operator & tree.events.name.where(_COMMUNICATING_OP.search)
        communicates[kernels] = nearest_ancestor(tree.events.parent, communicates, kernels) >= 0
    communicates[kernels] |= tree.events.kind[kernels] == Kind.COLLECTIVE
    return communicates, (tree.type == PaddleType.Kernel) & ~communicates
