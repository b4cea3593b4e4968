"""Chooses one of a path's runs, and says how to open the others."""

import shlex
from collections.abc import Collection, Sequence
from os.path import commonpath
from pathlib import PurePosixPath

from steplens.core.errors import SteplensError
from steplens.core.notes import Notes, format_list
from steplens.ingest.candidates import Candidate
from steplens.ingest.processes import Process
from steplens.ingest.runs import FIRST_MINUTE_NS, RunGroup, can_complete

_MAX_NAMED = 4


def run_with(runs: Sequence[RunGroup], text: str) -> RunGroup | None:
    """The run of the file with this path, or else the newest with this in a file's path."""
    paths = [(run, str(each.location)) for run in runs for each in run.captures]
    exact = (run for run, path in paths if path == text)
    return next(exact, None) or next((run for run, path in paths if text in path), None)


def choose_run(
    runs: Sequence[RunGroup],
    wanted: str | None,
    files: Collection[PurePosixPath],
    spared: Sequence[Candidate],
    notes: Notes,
) -> RunGroup:
    """The newest of `runs`, or the one that `wanted` names.

    `files` are those on the disk, as against in an archive. `spared` are of older runs, unread.
    """
    names = _Names(runs, files, spared)
    if wanted is not None:
        if chosen := run_with(runs, wanted):
            return chosen
        choices = format_list((f"@{names.selector(run)}" for run in runs[:_MAX_NAMED]), _MAX_NAMED)
        raise SteplensError(f"no run has {wanted!r} in a file's name; choose from {choices}")
    chosen, *others = runs
    folders = names.spared_folders()
    if count := len(others) + len(folders):
        endings = [names.ending(run) for run in others[:_MAX_NAMED]]
        endings += [shlex.quote(f"/{folder}") for folder in folders[: _MAX_NAMED - len(endings)]]
        more = f" and {count - len(endings)} more" if count > len(endings) else ""
        notes.warn(
            "other_runs",
            f"took the newest run ({names.ending(chosen).lstrip('/@')}); for "
            f"{{the other|another}}, add to the path: {', '.join(endings)}{more}",
            count,
        )
    return chosen


class _Names:
    def __init__(
        self,
        runs: Sequence[RunGroup],
        files: Collection[PurePosixPath],
        spared: Sequence[Candidate],
    ) -> None:
        self._runs = runs
        self._files = files
        self._spared = spared

    def ending(self, run: RunGroup) -> str:
        """What to add to the path to open this run: its folder or file, or else `@` and a name."""
        own = {each.location for each in run.captures}
        top = PurePosixPath(commonpath(own))
        others = [each for other in self._runs if other is not run for each in other.captures]
        is_shared = any(each.location.is_relative_to(top) for each in (*others, *self._spared))
        if not is_shared and any(file.is_relative_to(top) for file in self._files):
            return shlex.quote(f"/{top}")
        return shlex.quote(f"@{self.selector(run)}")

    def selector(self, run: RunGroup) -> str:
        first = min(run.captures, key=lambda each: (each.process.is_host_only, str(each.location)))
        for text in (first.worker, first.stem):
            is_spared = any(text in str(each.location) for each in self._spared)
            if not is_spared and run_with(self._runs, text) is run:
                return text
        return str(first.location)

    def spared_folders(self) -> list[PurePosixPath]:
        """The highest folders in which nothing was read, the newest first."""
        read = {above for run in self._runs for f in run.folders for above in (f, *f.parents)}
        found: dict[PurePosixPath, None] = {}
        for each in sorted(self._spared, key=lambda each: -each.time_ns):
            downwards = (*reversed(each.location.parents), each.location)
            found.setdefault(next(place for place in downwards if place not in read))
        return list(found)


def likely_older(previews: Sequence[Candidate]) -> list[Candidate]:
    """The previews of folders that seem to hold only older runs. `are_older` must confirm it."""
    older = sorted(previews, key=lambda each: each.time_ns)
    newer = [older.pop()]
    while True:
        folders = {each.series_folder for each in newer}
        limit = min(each.time_ns for each in newer) - 3 * FIRST_MINUTE_NS
        more = {each for each in older if each.time_ns >= limit or each.series_folder in folders}
        if not more:
            return older
        newer += more
        older = [each for each in older if each not in more]


def are_older(spared: Sequence[Candidate], newest: RunGroup, unread: Collection[int]) -> bool:
    """Whether a full read of these previews' files would also leave them out of the newest run.

    A preview's time is that of some event, so its capture starts no later. `unread` are further
    ranks of the run.
    """
    starts = [process.first.time_ns for process in newest.processes]
    if max(starts) - min(starts) > FIRST_MINUTE_NS:
        return False  # its clocks differ, so time does not tell which ranks belong together
    ranks = newest.ranks | set(unread)
    return all(
        each.time_ns < newest.start_ns - 2 * FIRST_MINUTE_NS
        and not can_complete(ranks, newest.world_sizes, RunGroup([Process([each])]))
        for each in spared
    )


def is_one_job(previews: Sequence[Candidate]) -> bool:
    """Whether previews show that their files are all ranks of one job, with one process each."""
    processes = {(each.named_rank, each.process.pid, each.series) for each in previews}
    ranks = {each.named_rank for each in previews}
    sizes = {each.world_size for each in previews if each.world_size}
    return None not in ranks and len(processes) == len(ranks) and len(sizes) <= 1
