"""Work that is uneven within each step, though no one rank is always the busiest."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.replay.change import Change
from steplens.analysis.replay.scene import Scene
from steplens.analysis.replay.timeline import Timeline
from steplens.analysis.replay.workload import Workload
from steplens.core.arrays import Ints

_UNEVEN = 0.05
_EXPLAINED = 0.3


@dataclass(frozen=True)
class Imbalance:
    excess_ns: float
    """Per step, how much more the busiest rank computes than the mean."""
    rows: Ints
    change: Change | None
    """Gives the rank the mean of each step. None on a CPU."""


def _other_work_ns(own: Workload, peer: Workload, step: int) -> float:
    """The time of the calls in this step that the peer has no match for."""
    in_step = own.step == step
    kinds, kind, calls = np.unique(
        own.fingerprints[in_step], return_inverse=True, return_counts=True
    )
    theirs = Counter(peer.fingerprints[peer.step == step].tolist())
    unmatched = np.maximum(1 - np.array([theirs[each] for each in kinds.tolist()]) / calls, 0)
    return float(own.events.duration_ns[own.rows[in_step]] @ unmatched[kind])


def imbalance_of(scene: Scene, comparison: Comparison, timeline: Timeline) -> Imbalance | None:
    like = [t for t in scene.timelines if comparison.are_alike(t.rank, timeline.rank)]
    if len(like) < 2 or not (scene.members[0].instance >= 0).any():
        return None
    loads = [each.workload for each in like]
    time = np.array([load.ns_by_step for load in loads])
    busiest, idlest = time.argmax(0), time.argmin(0)
    # The same work at different speeds is noise, or a slow device.
    pairs = enumerate(zip(busiest, idlest, strict=True))
    other = np.array([_other_work_ns(loads[most], loads[least], at) for at, (most, least) in pairs])
    differs = other > _EXPLAINED * (time.max(0) - time.min(0))
    mean = time.mean(0)
    excess = float(((time.max(0) - mean) * differs).mean())
    if excess < _UNEVEN * scene.step_ns or len(np.unique(busiest[differs])) < 2:
        return None
    place = like.index(timeline)
    work = loads[place]
    factor = np.where(differs, mean / np.maximum(time[place], 1), 1)[work.step]
    rows = work.rows[np.argsort(work.events.duration_ns[work.rows] * (factor - 1), kind="stable")]
    change = None if timeline.excerpt.on_cpu else Change(work=work.rows, work_factor=factor)
    return Imbalance(excess, rows, change)
