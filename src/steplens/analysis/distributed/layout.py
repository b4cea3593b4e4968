"""How the job is laid out: what each group is for, and which ranks do the same work."""

import re
from bisect import bisect_left
from itertools import pairwise

import numpy as np

from steplens.analysis.distributed.components import components
from steplens.analysis.distributed.job import Job
from steplens.core.arrays import Ints, group_ids, runs, split_by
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


def described_role(job: Job, group: int) -> str | None:
    description = job.descriptions.get(job.groups[group], "").lower()
    return next((role for role, sign in _DESCRIBED.items() if re.search(sign, description)), None)


def role_of(job: Job, group: int, rows: Ints) -> str | None:
    """From the group's description, or else from what its calls do."""
    if role := described_role(job, group):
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
        return "tp" if calls >= _IN_EVERY_LAYER or job.has_backward else None
    if (reduces & (phase != Phase.FORWARD)).any() and phase.any():
        return "dp"
    return "ep" if operation.where("all_to_all".__eq__).any() else None


def pipelines_of(job: Job) -> dict[int, list[int]]:
    """For each rank that sends or receives, all those that it is chained to, in order."""
    rows = np.flatnonzero(job.is_transfer)
    rank, peer, group = job.rank[rows], job.calls.peer[rows], job.matches.group[rows]
    firsts = group_ids(rank, peer, group)[1]
    pairs = [(own, own) for own in np.unique(rank).tolist()]
    for own, other, at in zip(
        *(each[firsts].tolist() for each in (rank, peer, group)), strict=True
    ):
        members = job.groups[at].ranks if job.groups[at].size != job.world_size else ()
        pairs += [(own, each) for each in (other, *members[:1]) if each >= 0]
    for each in (job.groups[at] for at in np.unique(group).tolist()):
        pairs += pairwise(each.ranks) if each.size != job.world_size else ()
    ranks, ends = np.unique(np.array(pairs, np.int64).ravel(), return_inverse=True)
    lowest = components(ends[::2], ends[1::2], len(ranks))
    chains = (own.tolist() for own in split_by(ranks, lowest))
    return {member: chain for chain in chains for member in chain}


def stages_of(job: Job, pipelines: dict[int, list[int]]) -> dict[int, int]:
    """Each rank's pipeline stage, numbered by their lowest ranks. Empty with no pipeline.

    Ranks are of one stage if they have the same place in their pipeline. Where the trace does not
    say who sends to whom, those that send and receive in the same order are taken to be.
    """
    if not pipelines:
        return {}
    rows = np.flatnonzero(job.is_transfer & job.is_counted)
    keys: dict[int, object] = dict.fromkeys(job.dataset.ranks, ())
    for own in (rows[run] for run in runs(job.rank[rows])):
        one_step = own[job.calls.step[own] == job.calls.step[own[-1]]]
        keys[int(job.rank[own[0]])] = job.operation.codes[one_step].tobytes()
    for rank in keys.keys() & pipelines.keys():
        if len(pipelines[rank]) > 1:
            keys[rank] = bisect_left(pipelines[rank], rank), len(pipelines[rank])
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
    return {rank: numbers[key] for rank, key in keys.items()}
