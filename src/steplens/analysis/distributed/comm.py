"""Communication per process group and operation: bytes, waiting, transfer and bandwidth."""

from dataclasses import dataclass

import numpy as np

from steplens.analysis.distributed.calls import UNNAMED
from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.layout import role_of
from steplens.analysis.profiler_options import way_to
from steplens.core.arrays import MISSING, Floats, Ints, greatest, group_ids, split_by
from steplens.core.errors import one_of
from steplens.core.notes import Notes
from steplens.store.dataset import Dataset


@dataclass(frozen=True)
class Traffic:
    """Totals over the steps that count. A collective counts once, however many ranks it has."""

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


def group_sizes(job: Job) -> Ints:
    """For each call; 0 if unknown. With no group named anywhere, it is taken to be the world."""
    sizes = np.array([group.size for group in job.groups])
    if len(job.groups) == 1:
        sizes[0] = job.world_size or 0
    return np.where(job.is_transfer, 2, sizes[job.matches.group])


def payloads(job: Job) -> Ints:
    """The size that nccl-tests divides by the time: that of the whole, unsharded tensor."""
    given, size = job.calls.in_bytes, group_sizes(job)
    gathered = np.where((size > 0) & (given != MISSING), given * size, MISSING)
    whole = np.where(job.operation.where(("all_gather", "gather").__contains__), gathered, given)
    return np.maximum(whole, np.where(job.is_transfer | (whole < 0), job.calls.out_bytes, MISSING))


def bus_factors(job: Job) -> Floats:
    """How often each byte crosses the slowest link. NaN where that is not known."""
    size = group_sizes(job)
    share = np.where(size > 0, (size - 1) / np.maximum(size, 1), np.nan)
    factors = np.where(job.operation.codes < 0, np.nan, 1.0)
    split = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
    is_split = job.operation.where(split.__contains__)
    factors = np.where(is_split, share, factors)
    return np.where(job.operation.where("all_reduce".__eq__), 2 * share, factors)


def comm(dataset: Dataset, by: str) -> tuple[list[Traffic], Notes]:
    one_of(by, ("operation", "size", "group"))
    job = Job.of(dataset, calls=True)
    rows, group, payload = np.flatnonzero(job.is_counted), job.matches.group, payloads(job)
    instance = job.matches.instance
    meeting = np.where(instance >= 0, instance, len(instance) + np.arange(len(instance)))
    numbered = ~job.calls.is_timed & (job.calls.sequence >= 0)
    meeting[numbered] = group_ids(group[numbered], job.calls.sequence[numbered])[0]
    # A send and its receive are one transfer, and ranks put unequal amounts into an all-to-all.
    operation = job.operation.relabelled(lambda n: "send_recv" if n in ("send", "recv") else n)
    payload = payload[greatest(meeting, payload, 2 * len(meeting))[meeting]]
    keys = {"group": [group], "operation": [group, operation.codes]}.get(by)
    keys = keys or [group, operation.codes, payload]
    line = group_ids(*(key[rows] for key in keys))[0]
    roles = {
        int(group[own[0]]): role_of(job, int(group[own[0]]), own)
        for own in split_by(rows, group[rows])
    }
    columns, found = (meeting, payload, bus_factors(job), group_sizes(job)), []
    for own in split_by(rows, line):
        name = operation[own[0]] if by != "group" else None
        found.append(_traffic(job, own, *columns, roles[int(group[own[0]])], name))
    found.sort(key=lambda row: (-(row.time_ns or 0), row.group or "", row.operation or ""))
    return found, _notes(job, found)


def _traffic(
    job: Job,
    rows: Ints,
    meeting: Ints,
    payload: Ints,
    factors: Floats,
    sizes: Ints,
    role: str | None,
    operation: str | None,
) -> Traffic:
    group, duration = job.groups[job.matches.group[rows[0]]], job.duration
    ids, firsts = group_ids(meeting[rows])
    longest = rows[greatest(ids, duration[rows], len(firsts))]
    transfer = job.transfer[longest]
    # A call that lacks a rank may have been waiting for it, so its transfer is not known.
    is_whole = job.is_whole[longest]
    is_told = job.tells_transfer(longest)
    rated = longest[is_whole & (payload[longest] >= 0) & (transfer > 0)]
    busy = int(job.transfer[rated].sum())
    bus = float((payload[rated] * factors[rated]).sum() / busy) if busy else np.nan
    total, size = int(duration[rows].sum()), int(sizes[rows].max())
    return Traffic(
        group=group.name or None,
        role=role,
        ranks=tuple(group.ranks) or None,
        size=group.size or (size if group == UNNAMED else 0) or None,
        ranks_seen=len(np.unique(job.rank[rows])),
        operation=operation,
        calls=len(longest),
        bytes=sum(payload[longest].tolist()) if (payload[longest] >= 0).all() else None,
        time_ns=int(duration[longest].sum()) if total or job.calls.is_timed[rows].any() else None,
        wait_ns=int((duration[longest] - transfer).sum()) if is_told else None,
        transfer_ns=int(transfer.sum()) if is_told else None,
        algorithm_gb_s=sum(payload[rated].tolist()) / busy if busy else None,
        bus_gb_s=None if np.isnan(bus) else bus,
        exposed_share=int(job.calls.exposed[rows].sum()) / total if total else None,
    )


def _notes(job: Job, rows: list[Traffic]) -> Notes:
    notes = job.notes()
    if not rows:
        notes.warn("no_collectives", "no collectives in these steps")
    if any(row.bytes is None for row in rows):
        notes.warn("no_sizes", f"some collectives have no size{_way_to_sizes(job)}")
    if len(job.groups) == 1 and rows:
        notes.inform("no_groups", "the trace names no process group, so all ranks count as one")
    if any(row.role for row in rows):
        notes.inform("roles_inferred", "roles come from a group's description, or from its calls")
    return notes


def _way_to_sizes(job: Job) -> str:
    """Only PyTorch has an option for them, and it does not reach every collective."""
    infos = (part.info for part in job.dataset.parts)
    if any(i.format == "pytorch" and i.metadata.get("record_shapes") != "1" for i in infos):
        return way_to("shapes", job.dataset) + ", and with CPU activity"
    return " in the trace, so their bytes and rates are absent"
