"""Applies new hardware to a recorded job's work. Another count resizes its data-parallel groups."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np

from steplens.analysis.distributed.groups import described_role, infer_role
from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.replay.timeline import RankTimeline
from steplens.analysis.roofline import modelled_ops
from steplens.core.arrays import Floats, Ints, group_ids, group_sums, split_by, take_or
from steplens.core.errors import SteplensError
from steplens.core.trees import outermost_ancestor
from steplens.core.units import US, plural
from steplens.costs.collectives import buffer_bytes, collective_kind
from steplens.costs.formulas import event_work
from steplens.costs.rescaling import RecordedCollective, Rescaler, TimeScale
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, Kind, among
from steplens.taxonomy.tags import Tag

_ALTERNATIVES = "leave out the count to keep the recorded one, or use steplens plan config.json"


@dataclass(frozen=True)
class Resizing:
    """The counts of devices before and after, and the role of each process group."""

    devices: int
    new_devices: int
    has_absent_ranks: bool
    roles: dict[str, str]
    """By a group's name, `dp`, `tp` and so on, where its description or its calls tell."""

    @classmethod
    def of(
        cls,
        job: DistributedJob,
        timelines: Sequence[RankTimeline],
        old: int | None,
        new: int | None,
    ) -> Self:
        """Take the counts that the user gave as `old` and `new`, and refuse an impossible one."""
        present = len(job.dataset.ranks)
        per_rank = max(len(set(timeline.steps.device.tolist())) for timeline in timelines)
        ranks = max(
            present,
            job.world_size or 0,
            *(max(group.size, max(group.ranks, default=-1) + 1) for group in job.groups),
        )
        devices = ranks * per_rank
        if old and not job.world_size:
            devices = max(devices, old)
        has_ops = any(len(timeline.events.of_kind(Kind.OP)) for timeline in timelines)
        resizing = cls(devices, new or devices, present * per_rank < devices, _roles(job, has_ops))
        if resizing.changes_count:
            resizing._check(timelines)
        return resizing

    @property
    def changes_count(self) -> bool:
        return self.new_devices != self.devices

    def scales(self, rescaler: Rescaler, tables: Tables, work: Ints) -> Floats:
        """Return a row of `TimeScale` for each piece of device work, whose rows are sorted."""
        events = tables.events
        is_kernel = events.kind[work] == Kind.KERNEL
        owner = np.where(
            is_kernel, outermost_ancestor(events.parent, modelled_ops(tables), work), -1
        )
        op = take_or(events.name.codes, owner), take_or(events.args, owner)
        # Calls of one kernel that take about as long are scaled together.
        octave = np.log2(np.maximum(events.duration_ns[work], 1)).astype(np.int64)
        case, firsts = group_ids(events.name.codes[work], *op, octave)
        mean_us = group_sums(case, events.duration_ns[work], len(firsts)) / np.bincount(case) / US
        names = events.names_of(work[firsts])
        stays_on_device = events.has_tag(work[firsts], Tag.WITHIN_DEVICE)
        by_case = []
        for i, (first, time_us) in enumerate(zip(firsts, mean_us.tolist(), strict=True)):
            if is_kernel[first]:
                op_work = event_work(tables, owner[first]) if owner[first] >= 0 else None
                by_case.append(rescaler.kernel(names, i, op_work, time_us))
            else:
                by_case.append(rescaler.copy(stays_on_device[i], time_us))
        scales = np.array(by_case, float).reshape(-1, len(TimeScale._fields))[case]
        scale_of = cache(partial(rescaler.collective, may_wait=self.has_absent_ranks))
        for row in np.flatnonzero(np.isin(tables.collectives.event, work)).tolist():
            event = tables.collectives.event[row]
            time_us = float(f"{events.duration_ns[event] / US:.2g}")
            scales[np.searchsorted(work, event)] = scale_of(self._call(tables, row)[0], time_us)
        return scales

    def _call(self, tables: Tables, row: int) -> tuple[RecordedCollective, bool]:
        """Describe one row of `collectives`, and say whether it is data-parallel."""
        calls = tables.collectives
        # ROCm's generic kernel does not name its operation, which is most often this one.
        operation = calls.operation[row] or "all_reduce"
        kind = collective_kind(operation)
        ranks = int(calls.group_size[row])
        has_group = ranks > 0
        if not has_group:
            ranks = self.devices if self.devices > 1 else 0
        members = json.loads(calls.group_ranks[row] or "[]")
        role = self.roles.get(calls.group_name[row] or "")
        # A tensor-parallel job uses the group of all ranks too, as for gathering its logits.
        is_unassigned = role is None and "tp" not in self.roles.values()
        is_dp = (role == "dp" or (is_unassigned and ranks == self.devices)) and kind != "send_recv"
        sizes = int(calls.in_bytes[row]), int(calls.out_bytes[row])
        call = RecordedCollective(
            kind=kind,
            ranks=ranks,
            new_ranks=ranks * self.new_devices // self.devices if is_dp else ranks,
            stride=max(abs(members[1] - members[0]), 1) if len(members) > 1 else 1,
            size=buffer_bytes(operation, *sizes, ranks),
            has_group=has_group,
        )
        return call, is_dp

    def _check(self, timelines: Sequence[RankTimeline]) -> None:
        calls = {
            self._call(tables, row)
            for tables in (timeline.window.tables for timeline in timelines)
            for row in np.flatnonzero(
                among(tables.events.kind[tables.collectives.event], *DEVICE_WORK)
            ).tolist()
        }
        refusal = f"the step cannot be predicted on {plural(self.new_devices, 'device')}"
        if calls and all(call.ranks == 0 for call, _ in calls):
            raise SteplensError(
                f"{refusal}: the trace has collectives, but does not say of how many devices; "
                "pass all ranks' traces, or the recorded count with --source, as in 8xa100"
            )
        if not any(call.ranks > 1 for call, _ in calls):
            raise SteplensError(
                f"{refusal}: the trace has no collectives on its device, so does not show what "
                f"devices would exchange; record on two or more, {_ALTERNATIVES}"
            )
        sizes = {call.ranks for call, is_dp in calls if is_dp and call.ranks > 1}
        if not sizes:
            raise SteplensError(
                f"{refusal}: a count resizes data parallelism, and the trace shows no "
                f"data-parallel group; record two or more replicas with a profiler that "
                f"names process groups, as PyTorch's does, {_ALTERNATIVES}"
            )
        if uneven := [size for size in sizes if size * self.new_devices % self.devices]:
            replica = self.devices // math.gcd(self.devices, *uneven)
            raise SteplensError(
                f"{refusal}: one replica of the model takes {replica:,}; pass a multiple of that"
            )


def _roles(job: DistributedJob, has_ops: bool) -> dict[str, str]:
    """Find the groups' roles. Without ops there are no phases, so only descriptions count."""
    rows = np.flatnonzero(job.is_counted)
    roles = {}
    for calls in split_by(rows, job.calls.group[rows]):
        group = int(job.calls.group[calls[0]])
        role = infer_role(job, group, calls) if has_ops else described_role(job, group)
        if role:
            roles[job.groups[group].name] = role
    return roles
