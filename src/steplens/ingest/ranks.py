"""Gives each process of a run its job and its rank, or finds that it is a helper."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from steplens.core.notes import Notes, format_list
from steplens.core.numbers import NumberSet, format_numbers, natural_key
from steplens.ingest.processes import Process, collectives_match

# Comparing the collectives of every pair of so many engines takes too long.
_MAX_JOBS_COMPARED = 8

_Job = dict[int, Process]
"""A job's processes, by the ranks that they have in it."""


@dataclass(frozen=True)
class Placement:
    process: Process
    rank: int
    """Its number in the run. Helpers count down from -1."""
    job: int = 0
    """The number in the run of its job's rank 0."""


def assign_ranks(
    processes: Sequence[Process], notes: Notes, unread: Sequence[int] = ()
) -> list[Placement]:
    """The first job keeps its ranks, and each further one's follow on.

    `unread` are ranks whose files are there but were not read.
    """
    ordered = sorted(
        processes, key=lambda each: (natural_key(str(each.first.source)), each.rank or 0)
    )
    helpers = _helpers(ordered)
    working = [process for process in ordered if process not in helpers]
    jobs = _exported_jobs(working) or _numbered_on(_jobs(working))
    placements = [
        Placement(process, first + rank, first)
        for first, job in jobs.items()
        for rank, process in job.items()
    ]
    _note_guesses(placements, notes)
    _note_jobs(jobs, notes)
    # In an export, a helper's number is no rank.
    stated = (helper.first for helper in helpers if helper.first.process.job is None)
    idle = [each.rank for each in stated if each.rank is not None]
    for job in jobs.values():
        _note_missing(job, [*unread, *idle], notes)
    notes.inform(
        "helpers",
        "{n} {process has|processes have} no device work, and {is|are} on the timeline only: "
        + format_list((helper.first.source for helper in helpers), 2),
        len(helpers),
    )
    return placements + [Placement(helper, -number) for number, helper in enumerate(helpers, 1)]


def _helpers(processes: Sequence[Process]) -> dict[Process, None]:
    working = [process for process in processes if process.has_device]
    if not working:
        return {}
    taken = {(process.world_size, process.rank) for process in working}
    is_complete = all(size and size <= len(taken) for size, _ in taken)

    def is_helper(process: Process) -> bool:
        # A cut may have taken its device work, unless the job has no room for it.
        has_no_room = is_complete and process.first.rank is None
        return not process.has_device and (not process.is_truncated or has_no_room)

    return dict.fromkeys(filter(is_helper, processes))


def _exported_jobs(processes: Sequence[Process]) -> dict[int, _Job] | None:
    """The places that exports state, unless two claim the same."""
    jobs: dict[int, _Job] = defaultdict(dict)
    taken = set()
    for process in processes:
        first = process.first.process.job
        if first is None or process.rank is None or first + process.rank in taken:
            return None
        taken.add(first + process.rank)
        jobs[first][process.rank] = process
    return dict(sorted(jobs.items()))


def _jobs(processes: Sequence[Process]) -> list[_Job]:
    """The largest world comes first."""
    worlds: dict[int, dict[int, list[Process]]] = defaultdict(lambda: defaultdict(list))
    stated = {process.world_size for process in processes if process.world_size}
    for process in processes:
        if process.rank is not None:
            # A name gives no world size, and a cut file may have lost its own.
            fitting = (size for size in stated if process.rank < size)
            worlds[process.world_size or max(fitting, default=0)][process.rank].append(process)
    jobs = [job for size in sorted(worlds, reverse=True) for job in _split(worlds[size], size)]
    unnumbered = [process for process in processes if process.rank is None]
    if unnumbered:
        roomy = (job for job in jobs if len(job) + len(unnumbered) <= (_world_size(job) or 2**31))
        if (job := next(roomy, None)) is None:
            jobs.append(job := {})
        free = sorted(set(range(len(job) + len(unnumbered))) - job.keys())
        job.update(zip(free, unnumbered, strict=False))
    return jobs


def _split(claims: dict[int, list[Process]], world_size: int) -> list[_Job]:
    """As many jobs as there are processes that claim one rank."""
    jobs: list[_Job] = []
    for rank in sorted(claims, key=lambda rank: (-len(claims[rank]), rank)):
        if not jobs:
            jobs = [{rank: process} for process in claims[rank]]
            continue
        is_few = 1 < len(jobs) <= _MAX_JOBS_COMPARED
        pairs = sorted(
            (_distance(next(iter(job.values())), process, is_few), job_place, place)
            for job_place, job in enumerate(jobs)
            for place, process in enumerate(claims[rank])
        )
        placed = set()
        for _, job_place, place in pairs:
            if rank not in jobs[job_place] and place not in placed:
                jobs[job_place][rank] = claims[rank][place]
                placed.add(place)
    return jobs if world_size else _with_nodes_joined(jobs)


def _distance(one: Process, other: Process, compare_collectives: bool) -> tuple[int, ...]:
    """Least for two ranks of one job."""
    left = one.first
    right = other.first
    return (
        left.location != right.location,
        left.job_name != right.job_name,
        compare_collectives and not collectives_match(one, other, must_wait=False),
        left.folder != right.folder,
        left.host != right.host,
        abs((left.process.pid or 0) - (right.process.pid or 0)),
        abs(left.time_ns - right.time_ns),
    )


def _with_nodes_joined(jobs: list[_Job]) -> list[_Job]:
    """Names may give local ranks, so that every node has a rank 0."""
    first, *others = jobs
    leader = next(iter(first.values()))
    if not all(collectives_match(leader, next(iter(j.values())), must_wait=True) for j in others):
        return jobs
    joined = _numbered_on(jobs)
    return [{start + rank: each for start, job in joined.items() for rank, each in job.items()}]


def _world_size(job: _Job) -> int | None:
    return max((process.world_size or 0 for process in job.values()), default=0) or None


def _numbered_on(jobs: Sequence[_Job]) -> dict[int, _Job]:
    """Each job by the number that its rank 0 gets."""
    numbered = {}
    first = 0
    for job in jobs:
        numbered[first] = job
        first += max(_world_size(job) or 0, max(job) + 1)
    return numbered


def _name(process: Process) -> str:
    first = process.first
    return first.section if first.has_siblings else first.worker


def _note_guesses(placements: Sequence[Placement], notes: Notes) -> None:
    guessed = [each for each in placements if each.process.rank is None]
    if len(placements) > 1:
        notes.inform(
            "ranks_inferred",
            "the files give no ranks, so they are numbered by name: "
            + format_list((f"{_name(each.process)} is rank {each.rank}" for each in guessed), 2),
            len(guessed),
        )


def _note_jobs(jobs: dict[int, _Job], notes: Notes) -> None:
    if len(jobs) > 1:
        places = (
            f"{format_numbers(first + rank for rank in job)} ({job[min(job)].first.source})"
            for first, job in jobs.items()
        )
        notes.warn(
            "several_jobs",
            f"{{n}} jobs or engines are here, each with its own ranks: {format_list(places, 3)}",
            len(jobs),
        )


def _note_missing(job: _Job, elsewhere: Sequence[int], notes: Notes) -> None:
    size = _world_size(job) or 0
    ranks = {*job, *(rank for rank in elsewhere if rank < size)}
    if len(ranks) < size:
        present = format_list(str(NumberSet.of(ranks)).split(","), max_items=8)
        notes.inform(
            "ranks_missing",
            f"{{n}} of the job's {size} ranks {{has|have}} no trace here (present: {present})",
            size - len(ranks),
        )
