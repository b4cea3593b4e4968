"""From the paths of one side of a comparison to its ledger."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from steplens.analysis.compare.attribution import BY
from steplens.analysis.compare.comparison import Difference, compare
from steplens.analysis.compare.gate import Limit
from steplens.analysis.step_profile.merge import merged
from steplens.analysis.step_profile.model import Ledger
from steplens.analysis.step_profile.survey import survey
from steplens.core import limits
from steplens.core.errors import SteplensError, one_of
from steplens.core.notes import Note, Notes
from steplens.core.parallel import map_in_threads
from steplens.export.baseline import baseline_output, file_content, read_baseline, write_baseline
from steplens.fs.url import Location, Url
from steplens.store.dataset import Dataset, threads_among

_Source = TypeVar("_Source")


def compared(
    old: Sequence[_Source],
    new: Sequence[_Source],
    opened: Callable[[_Source], Dataset],
    by: str,
    fail_above: str | None,
    fail_memory_above: str | None,
) -> tuple[Difference, tuple[Note, ...]]:
    asked = {"time": fail_above, "memory": fail_memory_above}
    limits = [Limit.parse(name, text) for name, text in asked.items() if text is not None]
    one_of(by, BY)
    (before, after), own = _ledgers({"old": old, "new": new}, opened)
    found, notes = compare(before, after, by, limits)
    notes.extend(own.templates())
    return found, notes.worded()


def save_baseline(
    runs: Sequence[_Source], opened: Callable[[_Source], Dataset], output: Path, overwrite: bool
) -> tuple[Ledger, int, tuple[Note, ...]]:
    """Gives what was written, and its size."""
    target = baseline_output(output, overwrite, [run for run in runs if isinstance(run, Path)])
    target.check()
    (ledger,), notes = _ledgers({"baseline": runs}, opened)
    steps = sum(len(run.steps_ns) for run in ledger.runs)
    if (ledger.step_source or not ledger.runs[0].peak_bytes) and (
        steps < 2 or ledger.step_source == "window" or not ledger.is_complete
    ):
        notes.warn("weak_baseline", "with under two complete steps, every verdict will be unsure")
    return ledger, write_baseline(ledger, target), notes.worded()


def _baseline_at(path: Location) -> Ledger | None:
    if not isinstance(path, Url):
        return read_baseline(path, file_content(path))
    from steplens.ingest.objects import unless_trace

    return read_baseline(path, unless_trace(path, limits.BASELINE_BYTES))


def _ledgers(
    sides: dict[str, Sequence[_Source]], opened: Callable[[_Source], Dataset]
) -> tuple[list[Ledger], Notes]:
    for name, sources in sides.items():
        if not sources:
            raise SteplensError(f"there is no {name} run; pass at least one")
    every = [(name, source) for name, sources in sides.items() for source in sources]
    inputs = [(isinstance(s, Location) and _baseline_at(s)) or opened(s) for _, s in every]
    threads = threads_among([each for each in inputs if isinstance(each, Dataset)])
    results = map_in_threads(_surveyed, inputs, threads)
    ledgers: dict[str, list[Ledger]] = {name: [] for name in sides}
    notes = {name: Notes() for name in sides}
    for (name, _), (ledger, own) in zip(every, results, strict=True):
        if ledger in ledgers[name] and ledger.step_source:
            notes[name].warn("repeated_run", "{n} {run is|runs are} given twice, and counted once")
        else:
            ledgers[name].append(ledger)
            notes[name].extend(own.templates())
    return [merged(each) for each in ledgers.values()], _by_side(notes)


def _surveyed(source: Ledger | Dataset) -> tuple[Ledger, Notes]:
    if isinstance(source, Ledger):
        return source, Notes()
    ledger, notes = survey(source)
    notes.extend(source.notes().templates())
    return ledger, notes


def _by_side(notes: dict[str, Notes]) -> Notes:
    """What all sides say alike is said once."""
    worded = {name: own.worded() for name, own in notes.items()}
    found = Notes()
    for name, own in worded.items():
        for note in own:
            is_shared = all(note in other for other in worded.values())
            if not is_shared:
                found.extend([replace(note, message=f"{name}: {note.message}")])
            elif note not in found.templates():
                found.extend([note])
    return found
