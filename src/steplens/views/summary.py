"""The summary as one screen: the answer, a bar per rank, phases, and the top kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from steplens.analysis.breakdown import PHASES
from steplens.analysis.short_names import short_kernel
from steplens.analysis.summary import OtherSteps, Overview, RankSummary, StepFigures
from steplens.core.notes import listed
from steplens.core.numbers import briefly
from steplens.core.units import format_share, format_time, plural
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT, MONITOR_LOG
from steplens.store.schema import EVAL, HOST, PAUSE
from steplens.views.cohorts import Cohort, alone, cohorts, label_of, unit_of
from steplens.views.findings import brief_findings, hang_lines
from steplens.views.names import printable
from steplens.views.table import STANDS_OUT, UNKNOWN

SCREEN_ROWS = 8
# Lines, leaving some of 24 for notes.
_SCREEN = 21
_NARROWEST_BAR, _WIDEST_BAR = 10, 50
# Other steps get a line if they take this share of the time.
_MIN_OTHER_SHARE = 0.1
_SHORTEST_PATH = 16


@dataclass(frozen=True)
class _Segment:
    title: str
    phrase: str
    marks: str
    """For a terminal that has Unicode, and for one that has not."""
    colour: str


_INPUT = _Segment("input", "input wait", "▚~", "red")
_SEGMENTS = (
    _Segment("compute", "compute", "█#", "green"),
    _Segment("comm", "exposed communication", "▓=", "magenta"),
    _Segment("copy", "exposed copies", "▒+", "cyan"),
    _INPUT,
    _Segment("idle", "idle", "·.", "bright_black"),
)


def segments(step: Mapping[str, int | None]) -> list[int]:
    """In the order of `_SEGMENTS`. Here input wait is taken out of idle."""
    names = ("compute_ns", "exposed_comm_ns", "exposed_copy_ns", "input_wait_ns", "idle_ns")
    *busy, waiting, idle = (step[name] or 0 for name in names)
    return [*busy, waiting, max(idle - waiting, 0)]


def segments_of(row: RankSummary) -> list[int]:
    return segments(row.typical)


@dataclass(frozen=True)
class SummaryView:
    overview: Overview
    top: int = SCREEN_ROWS
    """The most bars. With 0, each device has one, and nothing is cut to fit the screen."""

    @property
    def _rows(self) -> tuple[list[RankSummary], list[RankSummary]]:
        """Those to speak of, and those whose device's work is known."""
        rows = [row for row in self.overview.ranks if row.step_ns is not None]
        measured = [
            row for row in rows if row.typical["compute_ns"] is not None and row.typical["step_ns"]
        ]
        return measured or rows, measured

    def opening(self, width: int = 200) -> tuple[str, list[str]]:
        """The headline, and the lines under it."""
        rows = self._rows[0]
        overview = self.overview
        if overview.format == FLIGHT_RECORD:
            headline, *details = hang_lines(overview.findings)
            return headline, [*details, _context(overview, width)]
        if overview.format == MEMORY_SNAPSHOT:
            return "A memory snapshot.", [_context(overview, width)]
        headline = _headline(overview, rows)
        if overview.is_modelled:
            headline = f"Estimated {headline[0].lower()}{headline[1:]}"
        remarks = [*_left_out(overview), *_other_steps(overview), *_other_kinds(overview)]
        return headline, [*remarks, _context(overview, width)]

    def telling(self, most: int) -> list[Cohort[RankSummary]]:
        """Each measured device if they fit, and else those alike together."""
        return grouped(self._rows[1], most, segments_of)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows, measured = self._rows
        headline, (*remarks, context) = self.opening(options.max_width)
        lines = [Text(headline, style="bold"), *map(Text, remarks), Text(context, style="dim")]
        if self.overview.format == FLIGHT_RECORD:
            yield from lines
            return
        if measured:
            lines += [Text(), *_bars(self.telling(self.top or len(measured)), options)]
        lines += _phases(self.overview.typical)
        if self.overview.findings:
            lines += [Text(), *brief_findings(self.overview.findings, options.max_width)]
        # The list of kernels gets what is left of the screen.
        room = _SCREEN - len(lines) if 0 < self.top <= SCREEN_ROWS else None
        if self.overview.top and (room is None or room > 2):
            lines += [Text(), *_top(self.overview, rows, options.max_width)][:room]
        yield from lines


def _headline(overview: Overview, rows: Sequence[RankSummary]) -> str:
    step = overview.typical
    if step["step_ns"] is None:
        return "There is no step here."
    if all(row.step_source == "window" for row in rows):
        what = "Whole capture" if all(row.steps == 1 for row in rows) else "Typical capture"
    elif not any(row.complete_steps for row in rows):
        what = "Incomplete step"
    elif overview.kind and sum(each.kind != PAUSE for each in overview.kinds) > 1:
        what = f"Typical {overview.kind} step"
    else:
        what = "Typical step"
    opening = f"{what} {format_time(step['step_ns'])}"
    if step["compute_ns"] is None or not step["step_ns"]:
        if step["other_ns"] is not None:
            return f"{opening}; only its phases on the host are known."
        return f"{opening}; the trace does not show where that goes."
    ranked = sorted(zip(segments(step), _SEGMENTS, strict=True), key=lambda pair: -pair[0])
    shares = [(time / step["step_ns"], segment) for time, segment in ranked]
    told = [f"{format_share(share)} {segment.phrase}" for share, segment in shares if share >= 0.05]
    return f"{opening}: {', '.join(told[:3])}."


def _left_out(overview: Overview) -> Iterator[str]:
    """The ranks that the headline is not of: other jobs', and those with no complete step."""
    if overview.first_job:
        yield f"That is of rank {briefly(overview.first_job)}. The others are in other jobs."
    rows = overview.ranks
    ranks = sorted({row.rank for row in rows if row.steps and row.step_ns is None})
    if len(ranks) == 1:
        yield f"Rank {ranks[0]} is incomplete, and in no figure: it has no whole step."
    elif ranks:
        yield f"Ranks {briefly(ranks)} are incomplete, and in no figure: they have no whole step."


def _other_steps(overview: Overview) -> Iterator[str]:
    others = overview.others
    if not others or others.share <= _MIN_OTHER_SHARE:
        return
    length, share = format_time(others.mean["step_ns"] or 0), format_share(others.share)
    noun = "capture" if all(row.step_source == "window" for row in overview.ranks) else "step"
    if others.steps > 1:
        opening = f"{others.steps:,} other {noun}s take {share} of the time, {length} on average"
    elif noun == "capture":
        opening = f"Another capture takes {share} of the time, {length}"
    else:
        which = "The first step" if others.are_first else f"Step {others.longest}"
        opening = f"{which} takes {share} of the time, {length}"
    yield f"{opening}{_why(others, overview.typical)}."


def _why(others: OtherSteps, usual: StepFigures) -> str:
    """The part of the step in which they differ most, in the way that their length does."""
    if others.mean["compute_ns"] is None or usual["compute_ns"] is None:
        return ""
    sign = 1 if (others.mean["step_ns"] or 0) >= (usual["step_ns"] or 0) else -1
    changes = zip(segments(others.mean), segments(usual), _SEGMENTS, strict=True)
    change, phrase = max((sign * (theirs - own), part.phrase) for theirs, own, part in changes)
    return f": {format_time(change)} {'more' if sign > 0 else 'less'} {phrase}"


def _other_kinds(overview: Overview) -> Iterator[str]:
    told = []
    for each in overview.kinds:
        if each.kind != overview.kind:
            noun = PAUSE if each.kind == PAUSE else f"{each.kind or 'other'} step"
            size = f"{plural(each.steps, noun)} of {format_time(each.step_ns)}"
            told.append(f"{size} ({format_share(each.share)} of the time)")
    if told:
        yield f"Apart from these: {', '.join(told)}."


def _context(overview: Overview, width: int) -> str:
    rows = overview.ranks
    devices = sorted({r.device_name or ("CPU" if r.device == HOST else "") for r in rows} - {""})
    # These do not say what the job runs on.
    if overview.format in (MONITOR_LOG, FLIGHT_RECORD):
        devices = []
    fewest, most = min(row.steps for row in rows), max(row.steps for row in rows)
    captures = max(row.captures for row in rows)
    sources = {row.step_source for row in rows if row.step_source}
    steps = plural(most, "step" if sources == {"marker"} else "inferred step")
    parts = [
        plural(len({row.rank for row in rows}), "rank"),
        *([plural(captures, "capture")] if captures > 1 else []),
        *([listed(devices, 2)] if devices else []),
        *([steps if fewest == most else f"{fewest} to {steps}"] if sources != {"window"} else []),
        plural(sum({row.rank: row.events for row in rows}.values()), "event"),
    ]
    facts, path = printable(", ".join(parts)), printable(overview.path)
    room = max(width - len(facts) - 2, _SHORTEST_PATH)
    return f"{path if len(path) <= room else '…' + path[1 - room :]}, {facts}"


def grouped(
    rows: Sequence[RankSummary], most: int, times: Callable[[RankSummary], Sequence[int]]
) -> list[Cohort[RankSummary]]:
    if len(rows) <= most:
        return alone(rows)
    unit = unit_of(row.typical["step_ns"] for row in rows)
    return cohorts(rows, lambda row: [time / unit for time in times(row)], most)


def has_many_devices(found: Sequence[Cohort[RankSummary]]) -> bool:
    ranks = [row.rank for cohort in found for row in cohort.members]
    return len(set(ranks)) < len(ranks)


def _labels(found: Sequence[Cohort[RankSummary]], room: int) -> list[str]:
    """The column's title, then a label for each."""
    with_devices = has_many_devices(found)
    labels = ["rank:dev" if with_devices else "rank"]
    for cohort in found:
        label = label_of(row.rank for row in cohort.members)
        is_one = with_devices and len(cohort.members) == 1
        labels.append(printable(f"{label}:{cohort.typical.device}") if is_one else label)
    if all(len(cohort.members) == 1 for cohort in found):
        return labels
    counts = ["count", *(f"{len(cohort.members):,}" for cohort in found)]
    pairs = list(zip(labels, counts, strict=True))
    if max(map(len, labels)) + 7 <= room:
        return [f"{label} {count:>6}" for label, count in pairs]
    noun = "devices" if with_devices else "ranks"
    return [label if len(label) <= max(room, 8) else f"{count} {noun}" for label, count in pairs]


def _bars(found: Sequence[Cohort[RankSummary]], options: ConsoleOptions) -> Iterator[Text]:
    shown, mark = [cohort.typical for cohort in found], int(options.ascii_only)
    widths = [len(segment.title) + 4 for segment in _SEGMENTS]
    room = options.max_width - 12 - sum(widths)
    first_title, *labels = _labels(found, room - _NARROWEST_BAR)
    label_width = max(map(len, [first_title, *labels]))
    bar_width = max(_NARROWEST_BAR, min(_WIDEST_BAR, room - label_width))
    longest = max(row.typical["step_ns"] or 0 for row in shown)

    header = Text(f"{first_title:>{label_width}}{'typical':>11} {'':{bar_width}}", style="bold")
    for segment in _SEGMENTS:
        header.append(f"  {segment.marks[mark]}", segment.colour).append(f" {segment.title}")
    yield header
    for label, row, cohort in zip(labels, shown, found, strict=True):
        times = segments_of(row)
        line = Text.assemble((f"{label:>{label_width}}", STANDS_OUT * cohort.stands_out))
        line.append(f"{format_time(sum(times)):>11} ")
        edges = [round(bar_width * total / longest) for total in accumulate(times, initial=0)]
        for segment, (left, right) in zip(_SEGMENTS, pairwise(edges), strict=True):
            line.append(segment.marks[mark] * (right - left), segment.colour)
        line.append(" " * (bar_width - edges[-1]))
        for segment, time, width in zip(_SEGMENTS, times, widths, strict=True):
            is_unknown = segment is _INPUT and row.typical["input_wait_ns"] is None
            line.append(f"{UNKNOWN if is_unknown else format_share(time / sum(times)):>{width}}")
        yield line
    if any(len(cohort.members) > 1 for cohort in found):
        yield Text(
            "like ranks share a line, which shows a typical one; --csv lists each", style="dim"
        )


def _phases(step: StepFigures) -> Iterator[Text]:
    totals = {name: step[name] or 0 for name in PHASES}
    if whole := sum(totals.values()):
        told = (
            f"{n.removesuffix('_ns')} {format_share(t / whole)}" for n, t in totals.items() if t
        )
        yield Text()
        yield Text.assemble(("Phases  ", "bold"), ", ".join(told))


def _top(overview: Overview, rows: Sequence[RankSummary], width: int) -> Iterator[Text]:
    on_host = all(row.device == HOST for row in rows)
    title = "Top ops by self time" if on_host else "Top kernels"
    per_step = "" if all(row.step_source == "window" for row in rows) else ", per step"
    yield Text(title + per_step + " and rank" * (len(rows) > 1 and bool(per_step)), style="bold")
    for item in overview.top:
        name = item.name if on_host else short_kernel(item.name)
        line = Text(f"{format_time(item.per_step_ns):>9}  {printable(name)}")
        line.truncate(width, overflow="ellipsis")
        yield line


def step_label(number: int | None, kind: str | None) -> str:
    if kind == PAUSE:
        return "Pause"
    return f"Eval step {number}" if kind == EVAL else f"Step {number}"
