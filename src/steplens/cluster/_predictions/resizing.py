"""What another count of devices does to a recorded job: its data-parallel groups change size."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.layout import described_role, role_of
from steplens.analysis.replay.timeline import Timeline
from steplens.core.arrays import split_by
from steplens.core.errors import SteplensError
from steplens.core.units import plural
from steplens.costs.collectives import Collective, full_buffer, modelled_as
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, Kind, among

_INSTEAD = "leave out the count to keep the recorded one, or use steplens plan config.json"


class RecordedCollective(NamedTuple):
    kind: Collective
    ranks: int
    """0 if unknown."""
    stride: int
    size: int | None
    """The full buffer, in bytes."""
    has_group: bool
    """If not, it is taken to span the job."""
    is_data_parallel: bool


@dataclass(frozen=True)
class Resizing:
    devices: int
    """Of the recorded job."""
    new_devices: int
    has_absent_ranks: bool
    roles: dict[str, str]
    """By a group's name, where its description or its calls tell."""

    @classmethod
    def of(cls, job: Job, timelines: Sequence[Timeline], old: int | None, new: int | None) -> Self:
        """`old` and `new` are the counts that the user gave. Refuses one that it cannot follow."""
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
        found = cls(devices, new or devices, present * per_rank < devices, _roles(job, has_ops))
        if found.changes_count:
            found._check(timelines)
        return found

    @property
    def changes_count(self) -> bool:
        return self.new_devices != self.devices

    def call(self, tables: Tables, row: int) -> RecordedCollective:
        """One row of `collectives`."""
        calls = tables.collectives
        # ROCm's generic kernel does not name its operation, which is most often this one.
        operation = calls.operation[row] or "all_reduce"
        kind = modelled_as(operation)
        ranks = int(calls.group_size[row])
        has_group = ranks > 0
        if not has_group:
            ranks = self.devices if self.devices > 1 else 0
        members = json.loads(calls.group_ranks[row] or "[]")
        role = self.roles.get(calls.group_name[row] or "")
        # A tensor-parallel job uses the group of all ranks too, as for gathering its logits.
        is_open = role is None and "tp" not in self.roles.values()
        is_data_parallel = role == "dp" or (is_open and ranks == self.devices)
        return RecordedCollective(
            kind=kind,
            ranks=ranks,
            stride=max(abs(members[1] - members[0]), 1) if len(members) > 1 else 1,
            size=full_buffer(operation, int(calls.in_bytes[row]), int(calls.out_bytes[row]), ranks),
            has_group=has_group,
            is_data_parallel=is_data_parallel and kind != "send_recv",
        )

    def new_size(self, call: RecordedCollective) -> int:
        if not call.is_data_parallel:
            return call.ranks
        return call.ranks * self.new_devices // self.devices

    def _check(self, timelines: Sequence[Timeline]) -> None:
        calls = {
            self.call(tables, row)
            for tables in (timeline.excerpt.tables for timeline in timelines)
            for row in np.flatnonzero(
                among(tables.events.kind[tables.collectives.event], *DEVICE_WORK)
            ).tolist()
        }
        refusal = f"the step cannot be predicted on {plural(self.new_devices, 'device')}"
        if calls and all(call.ranks == 0 for call in calls):
            raise SteplensError(
                f"{refusal}: the trace has collectives, but does not say of how many devices; "
                "pass all ranks' traces, or the recorded count with --source, as in 8xa100"
            )
        if not any(call.ranks > 1 for call in calls):
            raise SteplensError(
                f"{refusal}: the trace has no collectives on its device, so does not show what "
                f"devices would exchange; record on two or more, {_INSTEAD}"
            )
        sizes = {call.ranks for call in calls if call.is_data_parallel and call.ranks > 1}
        if not sizes:
            raise SteplensError(
                f"{refusal}: a count resizes data parallelism, and the trace shows no "
                f"data-parallel group; record two or more replicas with a profiler that "
                f"names process groups, as PyTorch's does, {_INSTEAD}"
            )
        if uneven := [size for size in sizes if size * self.new_devices % self.devices]:
            replica = self.devices // math.gcd(self.devices, *uneven)
            raise SteplensError(
                f"{refusal}: one replica of the model takes {replica:,}; pass a multiple of that"
            )


def _roles(job: Job, has_ops: bool) -> dict[str, str]:
    """Without ops there are no phases, and the calls alone do not tell a group's role."""
    rows = np.flatnonzero(job.is_counted)
    found = {}
    for own in split_by(rows, job.calls.group[rows]):
        group = int(job.calls.group[own[0]])
        role = role_of(job, group, own) if has_ops else described_role(job, group)
        if role:
            found[job.groups[group].name] = role
    return found
