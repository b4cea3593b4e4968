"""The distributed routes: communication against computation, on every worker of a span."""

import re
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from steplens.compat.visualdl.overview import first_device, utilization
from steplens.compat.visualdl.profile import WHOLE_STEP, ModelStage, PaddleType, Profile
from steplens.compat.visualdl.protocol import Json, Query
from steplens.core.arrays import Flags
from steplens.core.errors import SteplensError
from steplens.core.trees import nearest_ancestor
from steplens.store.schema import Kind

Workers: TypeAlias = Iterable[tuple[str, Profile]]

ALL = "All"
_SERIES = (WHOLE_STEP, "Communication", "Computation", "Overlap", "Others")
_COMMUNICATING_OP = re.compile("allreduce|broadcast|rpc", re.IGNORECASE)


def info(workers: Workers, query: Query) -> list[Json]:
    rows = []
    for name, profile in workers:
        tables = profile.tables
        device = first_device(profile)
        threads = tables.events.track[profile.tree.type <= PaddleType.CudaRuntime]
        pid = tables.tracks.pid[threads[0]] if len(threads) else "-"
        rows.append(
            {
                "worker_name": name,
                "process_id": f"pid: {pid}",
                "device_id": f"GPU{tables.devices.device[0]}" if profile.has_gpu else "CPU",
                "name": device["name"],
                "memory": device["memory"],
                "computeCapability": device["compute_capability"],
                "utilization": f"{utilization(profile)}%",
            }
        )
    return rows


def steps(workers: Workers, query: Query) -> list[object] | None:
    return next(([ALL, *sorted(profile.stages.numbers)] for _, profile in workers), None)


def histogram(workers: Workers, query: Query) -> Json:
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
    events = profile.tree.events
    kernels = profile.kernels
    communicates = tree.type == PaddleType.Communication
    is_operator = tree.type == PaddleType.Operator
    if not profile.has_gpu:
        return communicates, is_operator & (profile.stages.stage != ModelStage.Dataloader)
    if profile.is_paddle:
        # Only for Paddle, since PyTorch has ops such as `aten::broadcast_tensors`.
        communicates |= is_operator & events.name.where(_COMMUNICATING_OP.search)
        communicates[kernels] = nearest_ancestor(events.parent, communicates, kernels) >= 0
    communicates[kernels] |= events.kind[kernels] == Kind.COLLECTIVE
    return communicates, (tree.type == PaddleType.Kernel) & ~communicates
