"""Decides which captures form a run, and the rank of each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from steplens.core.notes import Notes, listed
from steplens.core.numbers import NumberSet, natural_key

_EXTENSIONS = re.compile(
    r"(\.(pt|trace|paddle_trace|xplane|pb|json|jsonl|sqlite|pickle|pkl|gz|zst|zstd|bz2|xz))+$",
    re.IGNORECASE,
)
# What differs between two captures of one worker: a timestamp, and a step or span number.
_CAPTURE_PARTS = re.compile(
    r"\.\d{9,}$|_time_[\d_]+$|[._-]?(step|iter|iteration|span)[._-]?\d+", re.IGNORECASE
)
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?:rank|worker)[._=-]?(\d{1,6})(?!\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    """A capture, as far as it matters here."""

    location: PurePosixPath
    """From the path that the user gave, through any archive."""
    rank: int | None
    world_size: int | None
    time_ns: int
    length_ns: int = 0

    @property
    def stem(self) -> str:
        return _EXTENSIONS.sub("", self.location.name)

    @property
    def worker(self) -> str:
        return _CAPTURE_PARTS.sub("", self.stem)

    @property
    def named_rank(self) -> int | None:
        """The rank from metadata, or else from the name of the file or its nearest folder."""
        if self.rank is not None:
            return self.rank
        names = [self.worker, *reversed(self.location.parent.parts)]
        return next((int(m[1]) for name in names if (m := _RANK_IN_NAME.search(name))), None)

    @property
    def identity(self) -> int | str:
        return self.worker if self.named_rank is None else self.named_rank


def without_copies(candidates: Sequence[Candidate], notes: Notes) -> list[Candidate]:
    """Drops a file that lies beside its own compressed or unpacked copy."""
    distinct = {(c.location.parent, c.stem, c.rank, c.time_ns): c for c in candidates}
    notes.inform(
        "duplicate_capture",
        "{n} {file repeats|files repeat} another in a different compression; read once",
        len(candidates) - len(distinct),
    )
    return list(distinct.values())


def newest_run(candidates: Sequence[Candidate], notes: Notes) -> list[Candidate]:
    """Folders that repeat a rank are separate runs; those that complete each other are one."""
    passed_over: list[PurePosixPath] = []
    chosen = _choose(candidates, 0, passed_over)
    if passed_over:
        folders = sorted({str(candidate.location.parent) for candidate in chosen}, key=natural_key)
        others = sorted((str(folder) for folder in passed_over), key=natural_key)
        notes.warn(
            "other_runs",
            f"took the newest run ({listed(folders)}); to see another, pass it alone: "
            + listed(others, most=8),
            len(passed_over),
        )
    return chosen


def _choose(
    candidates: Sequence[Candidate], depth: int, passed_over: list[PurePosixPath]
) -> list[Candidate]:
    by_folder: dict[tuple[str, ...], list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        by_folder[candidate.location.parent.parts[: depth + 1]].append(candidate)
    groups = [
        (folder, _choose(group, depth + 1, passed_over) if len(folder) > depth else group)
        for folder, group in by_folder.items()
    ]
    groups.sort(key=lambda item: (max(c.time_ns for c in item[1]), natural_key("/".join(item[0]))))
    chosen = list(groups.pop()[1])
    taken = {candidate.identity for candidate in chosen}
    sizes = _world_sizes(chosen)
    for folder, group in reversed(groups):
        identities = {candidate.identity for candidate in group}
        fits = taken.isdisjoint(identities) and _world_sizes(group) == sizes
        if fits and (_are_numbered([*group, chosen[0]]) or _are_simultaneous(group, chosen)):
            chosen += group
            taken |= identities
        else:
            passed_over.append(PurePosixPath(*folder))
    return chosen


def _are_numbered(candidates: Iterable[Candidate]) -> bool:
    return all(candidate.named_rank is not None for candidate in candidates)


def _are_simultaneous(*groups: Sequence[Candidate]) -> bool:
    """Without numbers, only this tells the nodes of one job from two experiments."""
    latest_start = max(min(c.time_ns for c in group) for group in groups)
    return all(any(c.time_ns + c.length_ns >= latest_start for c in group) for group in groups)


def _world_sizes(candidates: Iterable[Candidate]) -> set[int]:
    return {candidate.world_size for candidate in candidates if candidate.world_size}


def assign_ranks(candidates: Sequence[Candidate], notes: Notes) -> list[int]:
    """A rank for each candidate. Workers without a number take the free ones, in name order."""
    ranks = {c.identity: c.named_rank for c in candidates if c.named_rank is not None}
    workers = sorted({c.worker for c in candidates if c.named_rank is None}, key=natural_key)
    free = sorted(set(range(len(ranks) + len(workers))) - set(ranks.values()))
    ranks.update(zip(workers, free, strict=False))
    guessed = {c.worker: ranks[c.identity] for c in candidates if c.rank is None}
    if guessed and len(ranks) > 1:
        notes.warn(
            "ranks_inferred",
            "no rank metadata, so file names tell ranks apart: "
            + listed(f"{worker} is rank {rank}" for worker, rank in guessed.items()),
            len(guessed),
        )
    _note_world(set(ranks.values()), _world_sizes(candidates), notes)
    return [ranks[candidate.identity] for candidate in candidates]


def _note_world(ranks: set[int], sizes: set[int], notes: Notes) -> None:
    if len(sizes) > 1:
        notes.warn(
            "mixed_jobs",
            f"the files give different world sizes ({listed(sorted(sizes))}), so they are "
            "probably from different jobs; pass one file at a time",
        )
    elif sizes and len(ranks) < (size := min(sizes)):
        present = listed(str(NumberSet.of(ranks)).split(","), most=8)
        notes.inform(
            "ranks_missing",
            f"{{n}} of the job's {size} ranks {{has|have}} no trace here (present: {present})",
            size - len(ranks),
        )
