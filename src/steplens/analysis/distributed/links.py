"""Groups whose large transfers are slow, with the waiting taken out."""

from dataclasses import dataclass

import numpy as np

from steplens.analysis.distributed.comm import bus_factors, group_sizes, payloads
from steplens.analysis.distributed.job import Job
from steplens.core.arrays import Ints, group_ids, medians, split_by

# Smaller messages are limited by latency.
LARGE_BYTES = 8_000_000
# Any fabric meant for training beats this, as does PCIe 3; plain TCP does not.
_LOWEST_GB_S = 4
_MODEST_GB_S = 10


@dataclass(frozen=True)
class SlowGroup:
    group: int
    calls: Ints
    """Its slow calls, on all ranks."""
    bus_gb_s: float
    expected_gb_s: float
    has_siblings: bool
    """Whether the expected rate is that of other groups with the same calls."""


def slow_groups(job: Job) -> list[SlowGroup]:
    group = job.matches.group
    payload = payloads(job)
    moved = payload * bus_factors(job)
    # Any absent rank may be the one that the others waited for.
    usable = job.is_whole & job.is_counted & (payload >= LARGE_BYTES)
    usable &= (moved > 0) & (job.transfer > 0)
    rows = np.flatnonzero(usable & job.synchronises)
    if not len(rows):
        return []
    kind, _ = group_ids(job.operation.codes[rows], payload[rows], group_sizes(job)[rows])
    case, firsts = group_ids(kind, group[rows])
    rate = medians(case, moved[rows] / job.transfer[rows], len(firsts))
    siblings = np.bincount(kind[firsts])[kind[firsts]] > 1
    usual = -medians(kind[firsts], -rate, len(firsts))[kind[firsts]]
    lags = siblings & (rate < usual / 2)
    crawls = ~lags & (rate < _LOWEST_GB_S) & ~job.calls.on_host[rows[firsts]]
    expected = np.where(lags, usual, _MODEST_GB_S)
    slow = np.flatnonzero((lags | crawls)[case])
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
