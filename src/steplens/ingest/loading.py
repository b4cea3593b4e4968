"""From a path to the captures of one run."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath

from steplens.core.errors import LimitError, SteplensError
from steplens.core.lazy import use_native
from steplens.core.monitoring import LOG_SUFFIX
from steplens.core.notes import Note, Notes, format_list
from steplens.core.numbers import Numbers, NumberSet, natural_key
from steplens.core.progress import Progress
from steplens.core.recording import SUFFIX
from steplens.core.units import plural
from steplens.core.workers.scheduler import Scheduler
from steplens.fs.url import Location, Url, absolute, relative
from steplens.ingest.candidates import Candidate, candidates_of
from steplens.ingest.choice import are_older, choose_run, is_one_job, likely_older
from steplens.ingest.copies import without_copies
from steplens.ingest.mixed import json_beside_xplanes, one_format
from steplens.ingest.parsing import Outcome
from steplens.ingest.ranks import assign_ranks
from steplens.ingest.read import left_out
from steplens.ingest.reading import Reading, previews
from steplens.ingest.recordings import with_recording
from steplens.ingest.rule_checks import with_rule_notes
from steplens.ingest.runs import RunGroup, find_runs
from steplens.ingest.search import Found, search, split_selector
from steplens.readers.nsight.report import SUFFIXES as REPORT_SUFFIXES
from steplens.readers.rules import Rules
from steplens.readers.steps.resolve import NO_SUCH_MARKER
from steplens.readers.unsupported import is_unsupported
from steplens.store.cache import Cache, Contents
from steplens.store.dataset import Dataset, Part, Stored, no_such_rank

_WHAT_TO_PASS = "pass a trace of PyTorch, JAX, TensorFlow, Paddle or Nsight, or its folder"


@dataclass(frozen=True)
class _Plan:
    """Which files to read, and the previews of those that need not be."""

    files: list[Location]
    older: list[Candidate] = field(default_factory=list)
    other_ranks: list[Candidate] = field(default_factory=list)

    @property
    def unread_ranks(self) -> list[int]:
        return [each.rank or 0 for each in self.other_ranks]


@dataclass(frozen=True)
class _Sorted:
    runs: list[RunGroup]
    """The newest first."""
    stored: dict[Candidate, tuple[Stored, Location]]
    """Each capture, and its file."""
    notes: Notes


def load(
    path: Location,
    rules: Rules,
    progress: Progress,
    rank: Numbers = None,
    scheduler: Scheduler | None = None,
) -> Dataset:
    """Opens the newest run under `path`, or the one that `path@text` names.

    Ranks other than `rank` may be left out, where that spares a download.
    """
    cache = Cache()
    notes = Notes()
    path, wanted = split_selector(path)
    found = search(path, cache.folder, notes)
    reading = Reading(found, cache, rules, progress, scheduler)
    traces = [file for file in found.files if file == path or not file.name.endswith(SUFFIX)]
    traces = _only_logs(traces, path, notes) or traces
    ranks = NumberSet.of(rank) if isinstance(path, Url) else None
    plan = _Plan(traces) if wanted else _worth_reading(traces, path, ranks, cache)
    contents = _sort(plan.files, path, wanted, reading)
    if plan.older and not (
        contents.runs and are_older(plan.older, contents.runs[0], plan.unread_ranks)
    ):
        plan = _Plan(traces)
        contents = _sort(traces, path, wanted, reading)
    notes.extend(contents.notes.templates())
    if not contents.runs and found.saved_runs:
        saved = _newest_saved(list(map(reading.saved, found.saved_runs)), path, wanted)
        return with_rule_notes(_with_marker_found(saved, rules), rules)
    if not contents.runs:
        raise _nothing_found(path, found, notes)
    if found.saved_runs:
        notes.inform(
            "saved_runs", f"saved runs here open on their own: {format_list(found.saved_runs)}"
        )
    dataset = _assemble(path, contents, plan, wanted, notes)
    if not use_native():
        notes.inform(
            "python_scanner",
            "parsing uses the slower Python scanner; install with a C compiler for the fast one",
        )
    dataset = replace(dataset, own_notes=notes.templates(), scheduler=scheduler)
    return with_rule_notes(_with_marker_found(dataset, rules), rules, not plan.other_ranks)


def _with_marker_found(dataset: Dataset, rules: Rules) -> Dataset:
    """A step marker that no rank has is a mistake, so no figures come from other steps."""
    misses = [n for part in dataset.parts for n in part.info.notes if n.kind == NO_SUCH_MARKER]
    if rules.step_marker and len(misses) == len(dataset.parts):
        advice = misses[0].message.partition("; ")[2]
        raise SteplensError(f"{dataset.path}: no name matches {rules.step_marker_text!r}; {advice}")
    return dataset


def _only_logs(files: list[Location], root: Location, notes: Notes) -> list[Location]:
    """A monitor's folder stands for its logs, and not for the captures below them."""
    logs = [file for file in files if file.parent == root and file.name.endswith(LOG_SUFFIX)]
    if logs and (below := {f.parent for f in files if f.parent.parent.parent == root}):
        names = sorted((str(_location(folder, root)) for folder in below), key=natural_key)
        notes.inform("captures", f"the monitor's captures open on their own: {format_list(names)}")
    return logs


def _read(files: list[Location], reading: Reading) -> dict[Location, Outcome]:
    """A second form of a file is read only if the first is of no use."""
    spare = json_beside_xplanes(files)
    spare |= {f: f.with_suffix(".sqlite") for f in files if f.suffix in REPORT_SUFFIXES}
    present = set(files)
    results = reading.ingest([file for file in files if spare.get(file) not in present])
    if rest := [f for f, better in spare.items() if isinstance(results.get(better), SteplensError)]:
        results |= reading.ingest(rest)
    return results


def _location(file: Location, root: Location) -> PurePosixPath:
    name = file.name if file == root else relative(file, root).as_posix()
    return PurePosixPath(os.fsencode(name).decode(errors="replace"))


def _worth_reading(
    files: list[Location], root: Location, ranks: NumberSet | None, cache: Cache
) -> _Plan:
    """Spares older runs and other ranks, when first bytes can tell."""
    if len({file.parent for file in files}) < 2 and (ranks is None or len(files) < 2):
        return _Plan(files)
    traces: dict[Candidate, Location] = {}
    seen = previews(files, partial(_location, root=root), cache)
    for file, preview in zip(files, seen, strict=True):
        if preview is None:
            return _Plan(files)
        if isinstance(preview, Candidate):
            traces[preview] = file
    is_timed = bool(traces) and all(each.time_ns for each in traces)
    older = likely_older(list(traces)) if is_timed else []
    newer = list(traces.keys() - older)
    other_ranks = []
    if ranks is not None and newer and is_one_job(newer):
        present = {each.rank or 0 for each in newer}
        is_whole = len(present) == newer[0].world_size
        # A rank with no file of its own may be in a merged one, whose header names only the first.
        if is_whole or all(_count_in(present, *span) > span[1] - span[0] for span in ranks.ranges):
            other_ranks = [each for each in newer if (each.rank or 0) not in ranks]
        if len(other_ranks) == len(newer):
            raise no_such_rank(str(root), ranks, sorted(present))
    spared = {traces[each] for each in (*older, *other_ranks)}
    return _Plan([file for file in files if file not in spared], older, other_ranks)


def _count_in(numbers: set[int], first: int, last: int) -> int:
    return sum(first <= number <= last for number in numbers)


def _sort(files: list[Location], root: Location, wanted: str | None, reading: Reading) -> _Sorted:
    """Reads the files, and sorts their captures into runs."""
    notes = Notes()
    stored = _captures(_read(files, reading), root, reading, notes)
    if not stored:
        return _Sorted([], stored, notes)
    originals = [each for each in stored if not stored[each][0].info.is_export] or list(stored)
    if exports := sorted({str(each.location) for each in stored.keys() - originals}):
        notes.inform(
            "exports", f"exports among the traces open on their own: {format_list(exports)}"
        )
    distinct = without_copies(one_format(originals, wanted, notes), notes)
    return _Sorted(find_runs(distinct), stored, notes)


def _captures(
    results: dict[Location, Outcome], root: Location, reading: Reading, notes: Notes
) -> dict[Candidate, tuple[Stored, Location]]:
    captures = []
    recordings = reading.recordings([f for f, c in results.items() if isinstance(c, Contents)])
    for file, contents in results.items():
        if isinstance(contents, SteplensError):
            if file == root:
                is_named = str(file) in str(contents) and isinstance(file, Url)
                raise contents if is_named else SteplensError(f"{file}: {_with_advice(contents)}")
            notes.extend([left_out(str(_location(file, root)), contents)])
            continue
        notes.extend(contents.notes)
        for capture in contents.captures:
            if file in recordings and not capture.info.member and not capture.info.section:
                info = with_recording(capture.info, *recordings[file], notes)
                capture = replace(capture, info=info)
            captures.append((capture, file))
    locations = [_location(file, root) / capture.info.member for capture, file in captures]
    candidates = candidates_of([capture.info for capture, _ in captures], locations)
    return dict(zip(candidates, captures, strict=True))


def _with_advice(error: SteplensError) -> str:
    if isinstance(error, LimitError) and ";" not in str(error):
        return f"{error}, which no profiler writes; check that it is the right file"
    return str(error) if ";" in str(error) else f"{error}; {_WHAT_TO_PASS}"


def _nothing_found(path: Location, found: Found, notes: Notes) -> SteplensError:
    if problems := [note.message for note in notes.worded() if note.level == "warning"]:
        return SteplensError(
            f"{path}: no readable trace ({format_list(problems, 2)}); {_WHAT_TO_PASS}"
        )
    if unsupported := [note.message for note in notes.templates() if is_unsupported(note.message)]:
        return SteplensError(f"{path}: {unsupported[0].removeprefix('passed over ')}")
    folders = plural(found.folders, "folder")
    files = format_list(_location(file, path) for file in found.files) or "no files"
    return SteplensError(f"{path}: no trace in {folders}, holding {files}; {_WHAT_TO_PASS}")


def _newest_saved(runs: list[Dataset], root: Location, wanted: str | None) -> Dataset:
    if wanted:
        raise SteplensError(f"{root} holds saved runs, which need no @{wanted}; pass one's folder")
    *others, newest = sorted(runs, key=lambda run: run.origin_ns)
    if not others:
        return newest
    message = (
        f"took the newest saved run in {root}; the others: {format_list(o.path for o in others)}"
    )
    return replace(newest, own_notes=(*newest.own_notes, Note("other_runs", message, len(others))))


def _assemble(
    path: Location, contents: _Sorted, plan: _Plan, wanted: str | None, notes: Notes
) -> Dataset:
    files = {_location(file, path) for _, file in contents.stored.values()}
    try:
        run = choose_run(contents.runs, wanted, files, plan.older, notes)
    except SteplensError as error:
        raise SteplensError(f"{path}: {error}") from None
    notes.inform(
        "ranks_not_read",
        "{n} {file|files} of other ranks {was|were} not downloaded, so times count from the first "
        "event of these ranks",
        len(plan.other_ranks),
    )
    ranks: list[Part] = []
    helpers: list[Part] = []
    for place in assign_ranks(run.processes, notes, plan.unread_ranks):
        for number, each in enumerate(place.process.captures):
            stored, file = contents.stored[each]
            offset_ns = 0 if each.is_empty_dump else each.time_ns - run.start_ns
            key = str(absolute(file))
            part = Part(place.rank, number, str(each.source), stored, offset_ns, key, place.job)
            (helpers if place.rank < 0 else ranks).append(part)
    ranks.sort(key=lambda part: (part.rank, part.capture))
    return Dataset(str(path), run.start_ns, tuple(ranks), helpers=tuple(helpers))
