"""The overview routes: a step by stage, and a stage by type of event."""

from dataclasses import replace

import numpy as np

from steplens.compat.visualdl.calls import Calls
from steplens.compat.visualdl.figures import TALLY_COLUMNS, Json, Tally, device_columns, percent
from steplens.compat.visualdl.profile import CPU_TYPES, GPU_TYPES, Profile
from steplens.compat.visualdl.query import Query
from steplens.compat.visualdl.stages import WHOLE_STEP, Stage
from steplens.compat.visualdl.tree import Type


def _label(type_: Type) -> str:
    """The user's own ranges take the name of the native ones, which are not counted."""
    return (Type.UserDefined if type_ is Type.PythonUserDefined else type_).name


def host_tallies(profile: Profile) -> dict[str, Tally]:
    stages = profile.stages
    own = {stage.name: Tally.of(ranges.time_ns) for stage, ranges in stages.ranges.items()}
    return {WHOLE_STEP: Tally.of(stages.host_ns)} | own


def _kernel_tally(profile: Profile, name: str, calls: int) -> Tally:
    """The extremes are of steps that had kernels, and the mean is over the host's calls."""
    stage = None if name == WHOLE_STEP else Stage[name]
    per_step = profile.kernel_ns.sum(axis=0) if stage is None else profile.kernel_ns[stage]
    total_ns = profile.type_ns(Type.Kernel, stage)
    return replace(Tally.of(per_step[per_step > 0]), calls=calls, total_ns=total_ns)


def model_perspective(profile: Profile, query: Query) -> Json:
    def rows(tallies: dict[str, Tally]) -> list[Json]:
        whole_ns = tallies[WHOLE_STEP].total_ns
        return [tally.row(name, query.unit, whole_ns) for name, tally in tallies.items()]

    host = host_tallies(profile)
    reply = {"column_name": TALLY_COLUMNS, "cpu": rows(host)}
    if profile.has_gpu:
        reply["gpu"] = rows({name: _kernel_tally(profile, name, host[name].calls) for name in host})
    return reply


def model_perspective_perstep(profile: Profile, query: Query) -> Json:
    stages = profile.stages
    unit = query.unit
    order = np.argsort(stages.numbers, kind="stable")
    times = (
        profile.kernel_ns[stage] if query.on_gpu else stages.host_per_step(stage)
        for stage in stages.ranges
    )
    return {
        "order": [stage.name for stage in stages.ranges],
        "steps": sorted(stages.numbers),
        "data": [list(map(unit, per_step[order].tolist())) for per_step in times],
    }


def event_type_perspective(profile: Profile, query: Query) -> Json:
    wanted = GPU_TYPES if query.on_gpu else CPU_TYPES
    charts = {}
    for type_, by_stage in profile.type_times.items():
        if type_ in wanted:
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
    has_gpu = profile.has_gpu
    calls = Calls.of(tree, tree.visited(tree.rows(Type.PythonUserDefined)))
    wholes = calls.wholes(has_gpu)
    return {
        "column_name": ["name", "calls", *device_columns(has_gpu)],
        "has_gpu": has_gpu,
        "events": [total.row(query.unit, *wholes) for total in calls.totals()],
    }
