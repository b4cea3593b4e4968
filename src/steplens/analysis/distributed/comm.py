"""Communication per process group and operation: bytes, waiting, transfer and bandwidth."""

from dataclasses import dataclass

import numpy as np

from steplens.analysis.distributed.calls import UNNAMED
from steplens.analysis.distributed.groups import infer_role
from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.platforms import recording_hint
from steplens.core.arrays import Ints, group_argmax, group_ids, split_by
from steplens.core.errors import require_choice
from steplens.core.notes import Notes
from steplens.store.dataset import Dataset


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
    # A send and its receive are one transfer, and ranks put unequal amounts into an all-to-all.
    operation = job.operation.map_text(lambda n: "send_recv" if n in ("send", "recv") else n)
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
            ranks_seen=len(np.unique(job.rank[rows])),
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
