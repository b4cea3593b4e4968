"""Each rank beside the others, and the ones that hold the job up."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from steplens.analysis.distributed.causes import Cause, Explanation, explain
from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.lateness import Lateness, lateness_of
from steplens.analysis.distributed.layout import pipelines_of, stages_of
from steplens.analysis.distributed.links import SlowGroup, slow_groups
from steplens.analysis.replay.scene import Scene
from steplens.analysis.replay.timeline import Timeline
from steplens.core.intervals import NEVER, Intervals


@dataclass(frozen=True)
class Comparison:
    job: Job

    @cached_property
    def pipelines(self) -> dict[int, list[int]]:
        return pipelines_of(self.job)

    @cached_property
    def stages(self) -> dict[int, int]:
        return stages_of(self.job, self.pipelines)

    @cached_property
    def lateness(self) -> dict[int, Lateness]:
        return lateness_of(self.job, self.stages) if len(self.job.rank) else {}

    @cached_property
    def late(self) -> list[Lateness]:
        """The stragglers, the costliest first."""
        found = (each for each in self.lateness.values() if each.is_straggler)
        return sorted(found, key=lambda each: (-each.late_ns, each.rank))

    @cached_property
    def slow_groups(self) -> list[SlowGroup]:
        return slow_groups(self.job) if len(self.job.rank) else []

    @cached_property
    def badly_linked(self) -> dict[int, int]:
        """The one rank that several slow groups share, with the time per step that they lose."""
        job, groups_of = self.job, defaultdict(list)
        for slow in self.slow_groups:
            members = set(job.rank[slow.calls].tolist()) if slow.has_siblings else set()
            for rank in sorted(members):
                groups_of[rank].append((slow, members))
        found = {}
        for rank, groups in groups_of.items():
            if len(groups) > 1 and set.intersection(*(own for _, own in groups)) == {rank}:
                found[rank] = _lost_to_links(job, rank, [slow for slow, _ in groups])
        return found

    @cached_property
    def _jobs(self) -> dict[int, int]:
        return {part.rank: part.job for part in self.job.dataset.parts}

    def are_alike(self, one: int, other: int) -> bool:
        """Whether two ranks are in one job and one stage, and so should do the same work."""
        is_one_job = self._jobs[one] == self._jobs[other]
        return is_one_job and self.stages.get(one) == self.stages.get(other)

    def peers_of(self, rank: int) -> list[int]:
        """The ranks that do its work and are not late themselves, those of its group first."""
        late = {each.rank for each in self.late}
        own = self.lateness.get(rank)
        group = self.job.groups[own.group].ranks if own else ()
        like = [r for r in self.job.dataset.ranks if self.are_alike(r, rank) and r != rank]
        return sorted(like, key=lambda other: (other in late, other not in group))

    def explained(self, scene: Scene, timeline: Timeline) -> Explanation | None:
        """None unless the rank is a straggler and the scene has a peer of it."""
        late = {each.rank: each for each in self.late}
        if timeline.rank not in late:
            return None
        like = set(self.peers_of(timeline.rank)) - late.keys()
        if not (peers := [other for other in scene.timelines if other.rank in like]):
            return None
        found = explain(timeline, peers, late[timeline.rank].late_ns)
        is_link = found.cause == Cause.UNKNOWN and timeline.rank in self.badly_linked
        return replace(found, cause=Cause.LINK) if is_link else found


def _lost_to_links(job: Job, rank: int, groups: list[SlowGroup]) -> int:
    """Per step, the time in which any of a rank's slow transfers would have been over."""
    lost = NEVER
    for slow in groups:
        rows = slow.calls[(job.rank[slow.calls] == rank) & job.is_steady[slow.calls]]
        excess = job.transfer[rows] * (1 - slow.bus_gb_s / slow.expected_gb_s)
        end = job.calls.end[rows]
        lost |= Intervals.covering(end - excess.astype(np.int64), end)
    return round(lost.length / job.steady_counts[rank])
