"""What each process group is for, which ranks form a pipeline, and which groups have slow links.

`comm` gives the bytes, waiting, transfer and bandwidth of each group and operation.
"""

from bisect import bisect_left
from itertools import pairwise

import numpy as np

from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.distributed.matching import UNNAMED, connected_components
from steplens.analysis.platforms import recording_hint
from steplens.core.arrays import (
    Ints,
    count_distinct,
    equal_runs,
    group_argmax,
    group_ids,
    group_medians,
    sorted_unique,
    split_by,
)
from steplens.core.errors import require_choice
from steplens.core.notes import Notes
from steplens.core.records import dataclass
from steplens.store.columns import Text
from steplens.store.dataset import Dataset
from steplens.store.schema import Phase
from steplens.taxonomy.communication import role_in_description

_MIN_TP_BYTES_SHARE = 0.2
_MIN_TP_CALLS_PER_STEP = 3
# Smaller messages are limited by latency, so they say nothing about bandwidth.
_MIN_BANDWIDTH_BYTES = 8_000_000
# Any fabric meant for training beats this, as does PCIe 3; plain TCP does not.
_MIN_BUS_GB_S = 4
_MODEST_BUS_GB_S = 10


def described_role(job: DistributedJob, group: int) -> str | None:
    return role_in_description(job.descriptions.get(job.groups[group], ""))


def infer_role(job: DistributedJob, group: int, rows: Ints) -> str | None:
    """A group's parallelism, such as "dp", from its description or else from its calls `rows`.

    Tensor parallelism reduces in the forward pass, and data parallelism outside it.
    """
    if role := described_role(job, group):
        return role
    if job.is_p2p[rows].all():
        return "pp"
    operation = job.operation.take(rows)
    phase = job.calls.phase[rows]
    size = np.maximum(job.calls.in_bytes[rows], 1)
    reduces = operation.is_in("all_reduce", "reduce_scatter")
    reduced = size[reduces].sum()
    forward = size[reduces & (phase == Phase.FORWARD)].sum()
    if forward > _MIN_TP_BYTES_SHARE * reduced and reduced > _MIN_TP_BYTES_SHARE * size.sum():
        # Without a backward pass, one reduction at a step's end also counts as forward.
        steps = len(group_ids(job.calls.part[rows], job.calls.step[rows])[1])
        is_in_every_layer = np.count_nonzero(reduces) / steps >= _MIN_TP_CALLS_PER_STEP
        return "tp" if is_in_every_layer or job.has_backward else None
    if (reduces & (phase != Phase.FORWARD)).any() and phase.any():
        return "dp"
    return "ep" if operation.is_in("all_to_all").any() else None


def find_pipelines(job: DistributedJob) -> dict[int, list[int]]:
    """For each rank that sends or receives, the sorted ranks that it is chained to, itself too."""
    rows = np.flatnonzero(job.is_p2p)
    columns = (job.rank[rows], job.calls.peer[rows], job.matches.group[rows])
    firsts = group_ids(*columns)[1]
    members = {
        at: job.groups[at].ranks if job.groups[at].size != job.world_size else ()
        for at in sorted_unique(columns[2]).tolist()
    }
    pairs = [pair for ranks in members.values() for pair in pairwise(ranks)]
    for rank, peer, group in zip(*(column[firsts].tolist() for column in columns), strict=True):
        pairs += [(rank, other) for other in (rank, peer, *members[group][:1]) if other >= 0]
    ranks, ends = np.unique(np.array(pairs, np.int64).ravel(), return_inverse=True)
    lowest = connected_components(ends[::2], ends[1::2], len(ranks))
    chains = (own.tolist() for own in split_by(ranks, lowest))
    return {member: chain for chain in chains for member in chain}


def find_stages(job: DistributedJob, pipelines: dict[int, list[int]]) -> dict[int, int]:
    """Each rank's pipeline stage, numbered by their lowest ranks. Empty if there is no pipeline.

    Ranks are in one stage if they have the same position in their pipelines. Where the trace does
    not say who sends to whom, ranks that send and receive in the same order are in one stage,
    provided that the job has a collective in which they could work together.
    """
    if not pipelines:
        return {}
    rows = np.flatnonzero(job.is_p2p & job.is_counted)
    keys: dict[int, object] = dict.fromkeys(job.dataset.ranks, ())
    has_replicas = not (job.is_p2p | job.operation.is_in("barrier", "broadcast")).all()
    for own in (rows[run] for run in equal_runs(job.rank[rows])):
        rank = int(job.rank[own[0]])
        one_step = own[job.calls.step[own] == job.calls.step[own[-1]]]
        keys[rank] = job.operation.codes[one_step].tobytes() if has_replicas else rank
    for rank in keys.keys() & pipelines.keys():
        if len(pipelines[rank]) > 1:
            keys[rank] = bisect_left(pipelines[rank], rank), len(pipelines[rank])
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
    return {rank: numbers[key] for rank, key in keys.items()}


@dataclass(frozen=True)
class SlowGroup:
    group: int
    calls: Ints  # Its slow calls, on all ranks.
    bus_gb_s: float
    expected_gb_s: float
    has_siblings: bool  # Whether the expected rate is that of other groups with the same calls.


def find_slow_groups(job: DistributedJob) -> list[SlowGroup]:
    """The groups whose large transfers, without waiting, are slow.

    That is under half the rate of other groups with the same calls, or under any real fabric's.
    """
    group = job.matches.group
    payload = job.payloads()
    moved = payload * job.bus_factors()
    # Any absent rank may be the one that the others waited for.
    usable = job.has_all_ranks & job.is_counted & (payload >= _MIN_BANDWIDTH_BYTES)
    rows = np.flatnonzero(usable & (moved > 0) & (job.transfer > 0) & job.synchronizes)
    if not len(rows):
        return []
    kind, _ = group_ids(job.operation.codes[rows], payload[rows], job.group_sizes()[rows])
    case, firsts = group_ids(kind, group[rows])
    rate = group_medians(case, moved[rows] / job.transfer[rows], len(firsts))
    has_siblings = np.bincount(kind[firsts])[kind[firsts]] > 1
    sibling_rate = -group_medians(kind[firsts], -rate, len(firsts))[kind[firsts]]
    lags = has_siblings & (rate < sibling_rate / 2)
    is_slow = lags | ((rate < _MIN_BUS_GB_S) & ~job.calls.on_host[rows[firsts]])
    expected = np.where(lags, sibling_rate, _MODEST_BUS_GB_S)
    slow = np.flatnonzero(is_slow[case])
    return [
        SlowGroup(
            group=int(group[rows[own[0]]]),
            calls=rows[own],
            bus_gb_s=float(np.median(rate[case[own]])),
            expected_gb_s=float(np.median(expected[case[own]])),
            has_siblings=bool(lags[case[own]].any()),
        )
        for own in split_by(slow, group[rows[slow]])
    ]


@dataclass(frozen=True)
class CommRow:
    """Totals over the counted steps. A collective counts once, by the rank that spent longest."""

    group: str | None
    role: str | None
    ranks: tuple[int, ...] | None
    size: int | None
    ranks_seen: int
    operation: str | None
    calls: int
    bytes: int | None
    time_ns: int | None
    wait_ns: int | None
    transfer_ns: int | None
    algorithm_gb_s: float | None
    bus_gb_s: float | None
    exposed_share: float | None


def paired_operations(job: DistributedJob) -> Text:
    """The operation of each call. A send and its receive are one transfer."""
    return job.operation.map_text(lambda name: "send_recv" if name in ("send", "recv") else name)


def comm(dataset: Dataset, by: str) -> tuple[list[CommRow], Notes]:
    """A row per group, per operation in it, or per size of that, with the most time first."""
    require_choice(by, ("operation", "size", "group"))
    job = DistributedJob.of(dataset, calls=True)
    group = job.matches.group
    instance = job.matches.instance
    # An unmatched call is a collective of its own, unless a flight record numbers it.
    collective = np.where(instance >= 0, instance, len(instance) + np.arange(len(instance)))
    numbered = ~job.calls.is_timed & (job.calls.sequence >= 0)
    collective[numbered] = group_ids(group[numbered], job.calls.sequence[numbered])[0]
    operation = paired_operations(job)
    # Ranks put unequal amounts into an all-to-all.
    payload = job.payloads()
    payload = payload[group_argmax(collective, payload, 2 * len(collective))[collective]]
    bus_factors = job.bus_factors()
    sizes = job.group_sizes()
    counted = np.flatnonzero(job.is_counted)
    roles = {
        group[rows[0]]: infer_role(job, int(group[rows[0]]), rows)
        for rows in split_by(counted, group[counted])
    }

    def summarize(rows: Ints) -> CommRow:
        own = job.groups[group[rows[0]]]
        ids, firsts = group_ids(collective[rows])
        longest = rows[group_argmax(ids, job.duration[rows], len(firsts))]
        time = int(job.duration[longest].sum())
        transfer = int(job.transfer[longest].sum())
        is_split = job.is_transfer_known(longest)
        # A call that lacks a rank may have been waiting for it, so it has no rate.
        whole = longest[job.has_all_ranks[longest]]
        rated = whole[(payload[whole] >= 0) & (job.transfer[whole] > 0)]
        busy = int(job.transfer[rated].sum())
        bus = float((payload[rated] * bus_factors[rated]).sum() / busy) if busy else np.nan
        total = int(job.duration[rows].sum())
        return CommRow(
            group=own.name or None,
            role=roles[group[rows[0]]],
            ranks=tuple(own.ranks) or None,
            size=own.size or (int(sizes[rows].max()) if own == UNNAMED else 0) or None,
            ranks_seen=count_distinct(job.rank[rows]),
            operation=operation[rows[0]] if by != "group" else None,
            calls=len(longest),
            bytes=sum(payload[longest].tolist()) if (payload[longest] >= 0).all() else None,
            time_ns=time if total or job.calls.is_timed[rows].any() else None,
            wait_ns=time - transfer if is_split else None,
            transfer_ns=transfer if is_split else None,
            algorithm_gb_s=sum(payload[rated].tolist()) / busy if busy else None,
            bus_gb_s=None if np.isnan(bus) else bus,
            exposed_share=int(job.calls.exposed[rows].sum()) / total if total else None,
        )

    keys = {"group": [], "operation": [operation.codes], "size": [operation.codes, payload]}[by]
    row_id, _ = group_ids(group[counted], *(key[counted] for key in keys))
    found = [summarize(rows) for rows in split_by(counted, row_id)]
    found.sort(key=lambda row: (-(row.time_ns or 0), row.group or "", row.operation or ""))
    return found, _notes(job, found)


def _notes(job: DistributedJob, rows: list[CommRow]) -> Notes:
    notes = job.notes()
    if not rows:
        notes.warn("no_collectives", "no collectives in these steps")
    if any(row.bytes is None for row in rows):
        notes.warn("no_sizes", f"some collectives have no size{_advice_on_sizes(job.dataset)}")
    if len(job.groups) == 1 and rows:
        notes.info("no_groups", "the trace names no process group, so all ranks count as one")
    if any(row.role for row in rows):
        notes.info("roles_inferred", "roles come from a group's description, or from its calls")
    return notes


def _advice_on_sizes(dataset: Dataset) -> str:
    """Only PyTorch has an option that records sizes, and it does not reach every collective."""
    infos = (part.info for part in dataset.parts)
    if any(i.format == "pytorch" and i.metadata.get("record_shapes") != "1" for i in infos):
        return recording_hint("shapes", dataset) + ", and with CPU activity"
    return " in the trace, so their bytes and rates are absent"
