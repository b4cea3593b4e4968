"""Finds the captures that are there twice: in a copied file, or in a merged trace and alone."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from steplens.core.notes import Notes
from steplens.core.numbers import natural_key
from steplens.core.units import SECOND
from steplens.ingest.candidates import Candidate

# A tool that merges traces may correct their clocks.
_MAX_CORRECTION_NS = 60 * SECOND
_NUMBER = re.compile(r"\d+")


def without_copies(candidates: Sequence[Candidate], notes: Notes) -> list[Candidate]:
    """Of two that show the same work, keeps the whole one, and then the one that is not merged."""
    distinct = _without_copied_files(candidates)
    if any(each.process.is_merged or each.process.is_truncated for each in distinct):
        distinct = _without_merged_copies(distinct)
    notes.inform(
        "duplicate_capture",
        "{n} {capture is|captures are} here twice, copied or merged; counted once",
        len(candidates) - len(distinct),
    )
    return distinct


def _without_copied_files(candidates: Sequence[Candidate]) -> list[Candidate]:
    first_of: dict[Hashable, Candidate] = {}
    kept: dict[Hashable, Candidate] = {}
    for each in sorted(candidates, key=lambda each: len(str(each.source))):
        section = each.section if each.has_siblings and each.rank is None else ""
        content = (each.named_rank, each.time_ns, each.length_ns, each.process, section)
        first = first_of.setdefault(content, each)
        kept.setdefault((first, each.stem if _are_siblings(each, first) else first.stem), each)
    return sorted(kept.values(), key=lambda each: natural_key(str(each.source)))


def _are_siblings(one: Candidate, other: Candidate) -> bool:
    """Names that differ in numbers or in one letter are those of two workers, however alike."""
    left = _NUMBER.sub("#", one.stem)
    right = _NUMBER.sub("#", other.stem)
    return len(left) == len(right) and sum(map(str.__ne__, left, right)) <= 1


def _without_merged_copies(candidates: Sequence[Candidate]) -> list[Candidate]:
    kept: list[Candidate] = []
    index: dict[Hashable, list[Candidate]] = defaultdict(list)
    # Each capture stands in for one of a merged file's ranks, and no more.
    used: set[tuple[Candidate, object]] = set()
    for each in sorted(candidates, key=_preference):
        near = dict.fromkeys(other for key in _keys(each) for other in index.get(key, ()))
        originals = (o for o in near if (o, each.location) not in used and _repeats(each, o))
        if original := next(originals, None):
            used.add((original, each.location))
            continue
        kept.append(each)
        for key in _keys(each):
            index[key].append(each)
    return kept


def _preference(each: Candidate) -> tuple[bool, bool, int]:
    process = each.process
    return process.is_truncated, process.is_merged, -process.work[0] if process.is_merged else 0


def _marks(each: Candidate) -> set[int]:
    return {each.time_ns + mark for mark in each.process.marks_ns}


def _keys(each: Candidate) -> Iterator[Hashable]:
    """Two captures can repeat each other only if they share one of these."""
    if each.named_rank is not None:
        yield "rank", each.named_rank
    if each.process.pid is not None:
        yield "pid", each.process.pid
    yield "work", each.process.work
    yield from _marks(each)


def _repeats(each: Candidate, other: Candidate) -> bool:
    if each.location == other.location:
        return False
    ranks = {each.named_rank, other.named_rank} - {None}
    overlaps = each.time_ns <= other.end_ns and other.time_ns <= each.end_ns
    is_same_pid = each.process.pid is not None and each.process.pid == other.process.pid
    if len(ranks) > 1:
        return False
    if not (each.process.is_merged or other.process.is_merged):
        # What a broken download left of a file that is here whole.
        is_same_name = each.folder == other.folder and each.stem == other.stem
        return each.process.is_truncated and overlaps and is_same_pid and is_same_name
    if each.process.is_truncated and overlaps and each.named_rank == other.named_rank is not None:
        return True
    is_near = abs(each.time_ns - other.time_ns) <= _MAX_CORRECTION_NS
    is_same_work = each.process.work[0] > 0 and each.process.work == other.process.work
    return (
        (overlaps and is_same_pid)
        or not _marks(each).isdisjoint(_marks(other))
        or (is_same_work and (is_near or not (each.has_clock and other.has_clock)))
    )
