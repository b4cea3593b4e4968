"""How the job is laid out: what each group is for, and which ranks do the same work."""

import re

import numpy as np

from steplens.analysis.distributed.job import Job
from steplens.core.arrays import Ints, group_ids, runs
from steplens.store.schema import Phase

# As DeviceMesh and Megatron describe their groups. The first that occurs decides.
_DESCRIBED = {
    "dp": r"(^|_)(dp|fsdp|hsdp|ddp|data|replicate|shard|batch)(_|$)",
    "pp": r"(^|_)(pp|pipe|pipeline)(_|$)",
    "tp": r"(^|_)(tp|tensor)(_|$)",
    "ep": r"(^|_)(ep|expert)(_|$)",
    "cp": r"(^|_)(cp|context)(_|$)",
}
_REDUCING = ("all_reduce", "reduce_scatter")
_MUCH = 0.2
_IN_EVERY_LAYER = 3


def role_of(job: Job, group: int, rows: Ints) -> str | None:
    """From the group's description, or else from what its calls do."""
    description = job.descriptions.get(job.groups[group], "").lower()
    if role := next((r for r, sign in _DESCRIBED.items() if re.search(sign, description)), None):
        return role
    if job.is_transfer[rows].all():
        return "pp"
    operation, phase = job.operation.take(rows), job.calls.phase[rows]
    weight = np.maximum(job.calls.in_bytes[rows], 1)
    reduces = operation.where(_REDUCING.__contains__)
    reduced, forward = weight[reduces].sum(), weight[reduces & (phase == Phase.FORWARD)].sum()
    if forward > _MUCH * reduced and reduced > _MUCH * weight.sum():
        # Without a backward pass, one reduction at a step's end also counts as forward.
        calls = np.count_nonzero(reduces) / len(
            group_ids(job.calls.part[rows], job.calls.step[rows])[1]
        )
        return (
            "tp" if calls >= _IN_EVERY_LAYER or (job.calls.phase == Phase.BACKWARD).any() else None
        )
    if (reduces & (phase != Phase.FORWARD)).any() and phase.any():
        return "dp"
    return "ep" if operation.where("all_to_all".__eq__).any() else None


def stages_of(job: Job) -> dict[int, int]:
    """Each rank's pipeline stage, numbered by their lowest ranks. Empty with no pipeline.

    Ranks are of one stage if they have the same place in their pipeline. Where the trace does not
    say who sends to whom, those that send and receive in the same order are taken to be.
    """
    rows = np.flatnonzero(job.is_transfer)
    if not len(rows):
        return {}
    pipelines: dict[int, set[int]] = {}
    keys: dict[int, object] = dict.fromkeys(job.dataset.ranks, ())
    for own in (rows[run] for run in runs(job.rank[rows])):
        rank, peers = int(job.rank[own[0]]), job.calls.peer[own]
        groups = (job.groups[group] for group in np.unique(job.matches.group[own]).tolist())
        linked = {rank, *peers[peers >= 0].tolist()}
        linked.update(*(group.ranks for group in groups if group.size != job.world_size))
        joined = linked.union(*(pipelines.get(member, ()) for member in linked))
        pipelines.update(dict.fromkeys(joined, joined))
        whole = own[job.is_counted[own]]
        one_step = whole[(job.calls.step[whole] == job.calls.step[whole[-1:]]).nonzero()]
        keys[rank] = tuple(job.operation.codes[one_step].tolist())
    for rank in keys.keys() & pipelines.keys():
        if len(pipelines[rank]) > 1:
            keys[rank] = sorted(pipelines[rank]).index(rank), len(pipelines[rank])
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
    return {rank: numbers[key] for rank, key in keys.items()}
