"""The blocks of `summary` and `diagnose`.

The summary is one screen: the answer, a bar per rank, phases, findings and the top kernels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from textwrap import wrap

from steplens.analysis.breakdown import PHASES
from steplens.analysis.findings import HUNG_COLLECTIVE, DiagnosisReport, Evidence, Finding
from steplens.analysis.summary import KindSummary, OtherSteps, Overview, RankSummary, StepFigures
from steplens.core.notes import format_list
from steplens.core.numbers import format_numbers
from steplens.core.units import format_rate, format_share, format_time, plural
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT, MONITOR_LOG
from steplens.store.schema import DECODE, HOST, PAUSE, SERVING_KINDS
from steplens.taxonomy.kernel_names import short_kernel_name
from steplens.taxonomy.platforms import device_noun
from steplens.views import charts
from steplens.views.blocks import (
    BLANK,
    OUTLIER_STYLE,
    UNKNOWN,
    Block,
    Display,
    Figure,
    FindingItem,
    FindingList,
    Headline,
    Paragraph,
    hang_headline,
)
from steplens.views.categories import LABEL_CHARS, category_bars, category_lines
from steplens.views.charts import Chart
from steplens.views.cohorts import Cohort, axis_label, cohorts_by_times, format_ranks
from steplens.views.serving import summary_lines
from steplens.views.steps import STEP_SEGMENTS, split_step
from steplens.views.text import printable, truncate, truncate_middle, truncate_start


def finding_item(finding: Finding) -> FindingItem:
    title = finding.title
    if finding.ranks and not title.startswith(("Rank ", "Ranks ")):
        title += f", on rank {format_numbers(finding.ranks)}"
    return FindingItem(
        title,
        gain=format_time(finding.recoverable_ns) if finding.recoverable_ns else "",
        share=format_share(finding.share) if finding.recoverable_ns else "",
        is_hang=finding.kind == HUNG_COLLECTIVE and bool(finding.ranks),
        detail=finding.detail,
        evidence=_format_evidence(finding.evidence[0]) if finding.evidence else None,
        source=finding.source,
        fix=finding.fix,
    )


def _format_evidence(event: Evidence) -> str:
    name = event.name or ""
    name = printable(short_kernel_name(name) if event.kind in ("kernel", "collective") else name)
    length = f"{format_time(event.duration_ns)}, " if event.duration_ns else ""
    capture = f", capture {event.capture}" if event.capture else ""
    step = "" if event.step is None else f", step {event.step}"
    where = f"rank {event.rank}{capture}{step}, at {format_time(event.start_ns)}"
    return f"{truncate(name, _MAX_NAME_CHARS)} ({length}{where})"


def diagnosis_blocks(review: DiagnosisReport, display: Display) -> Iterator[Block]:
    findings = review.findings
    step = format_time(review.step_ns or 0)
    if not findings:
        scope = "shows here" if review.step_ns is None else f"costs 2% or more of the {step} step"
        yield Headline(f"No known problem {scope}.")
        return
    if review.step_ns and findings[0].recoverable_ns:
        caveat = "These are estimates from a replay. They overlap, so do not add up."
        caveats = [caveat, *share_caveat(findings, review.step_ns)]
        text = f"Time that each fix would win, of a {step} step."
        yield from (Headline(text, [Paragraph(each, "dim") for each in caveats]), BLANK)
    # A finding that wins no time comes last, but may be the reason to doubt the rest.
    top = display.top or len(findings)
    shown = [*findings[:top], *(each for each in findings[top:] if not each.recoverable_ns)]
    yield FindingList(list(map(finding_item, shown)))
    if hidden := len(findings) - len(shown):
        yield BLANK
        yield Paragraph(f"and {hidden} smaller; --top 0 shows all", "dim")

    def draw() -> Chart | None:
        gains = [each for each in findings if each.recoverable_ns]
        series = {"estimated gain": [each.recoverable_ns for each in gains]}
        titles = [each.title for each in gains]
        return charts.time_bars(_GAINS_TITLE, titles, series, [charts.GREEN])

    yield Figure(draw)


MAX_BARS_ON_SCREEN = 8
# This leaves three of a terminal's 24 lines for notes.
_SCREEN_LINES = 21
_MIN_BAR_CHARS = 10
_MAX_BAR_CHARS = 50
_MIN_PATH_CHARS = 16
_MAX_SHARE_GAP = 0.02
_ROUNDING = 0.005
# Steps that are not typical get a line if they take more than this share of the time.
_MIN_OTHER_SHARE = 0.1
_MIN_MEAN_CHANGE = 0.15
_MAX_NAME_CHARS = 60
_GAINS_TITLE = "Time that each fix would win in a step"

_Cohorts = Sequence[Cohort[RankSummary]]


def summary_blocks(overview: Overview, display: Display) -> Iterator[Block]:
    """`display.top` is the most bars. With more than a screen's, nothing is cut to fit."""
    timed = [row for row in overview.ranks if row.step_ns is not None]
    measured = [r for r in timed if r.typical["compute_ns"] is not None and r.typical["step_ns"]]
    rows = measured or timed
    headline = _headline(overview, rows)
    context = Paragraph(_context(overview, display.width), "dim")
    yield headline._replace(lines=[*headline.lines, context])
    if overview.format == FLIGHT_RECORD:
        return
    max_bars = display.top or len(overview.ranks)
    bars = []
    if measured:
        cohorts = _group(measured, max_bars, lambda row: split_step(row.typical))
        bars = [BLANK, *_text_bars(cohorts, display)]
        yield Figure(partial(_rank_bars, cohorts), bars)
    else:
        yield Figure(partial(_phase_bars, overview.ranks, max_bars))
    lines = [*category_lines(overview, display.width), *_phase_lines(overview)]
    lines += _utilisation_lines(overview)
    lines = [BLANK, *lines] if lines else []
    if overview.findings:
        title = [("Worth fixing", "bold"), (f"  ({_gain_caveat(overview)})", "dim")]
        lines += [BLANK, Paragraph(title)]
    yield Figure(partial(category_bars, overview.categories))
    yield from lines
    yield FindingList(list(map(finding_item, overview.findings)), is_brief=True)
    # The list of kernels gets what is left of the screen.
    wrapped = sum(len(wrap(line.plain, display.width)) for line in [*headline.lines, context])
    used = 1 + wrapped + len(bars) + len(lines) + len(overview.findings)
    room = _SCREEN_LINES - used if 0 < display.top <= MAX_BARS_ON_SCREEN else None
    if overview.top and (room is None or room > 2):
        yield from [BLANK, *_top_lines(overview, rows, display.width)][:room]


def _headline(overview: Overview, rows: Sequence[RankSummary]) -> Headline:
    if overview.format == FLIGHT_RECORD:
        hang = next((each for each in overview.findings if each.kind == HUNG_COLLECTIVE), None)
        return hang_headline(hang)
    if overview.format == MEMORY_SNAPSHOT:
        return Headline("A memory snapshot.")
    text = _describe_typical_step(overview, rows)
    if overview.is_modelled:
        text = f"Estimated {text[0].lower()}{text[1:]}"
    remarks = [
        *_excluded_ranks(overview),
        *_batch_line(overview),
        *_other_steps(overview),
        *_other_kinds(overview),
        *summary_lines(overview.first_device_steps),
    ]
    return Headline(text, list(map(Paragraph, remarks)))


def _has_no_steps(rows: Sequence[RankSummary]) -> bool:
    return all(row.step_source == "window" for row in rows)


def _describe_typical_step(overview: Overview, rows: Sequence[RankSummary]) -> str:
    step = overview.typical
    if step["step_ns"] is None:
        return "There is no step here."
    has_other_kinds = sum(each.kind != PAUSE for each in overview.kinds) > 1
    if _has_no_steps(rows):
        subject = "Whole capture" if all(row.steps == 1 for row in rows) else "Typical capture"
    elif not any(row.complete_steps for row in rows):
        subject = "Incomplete step"
    elif overview.kind and (overview.kind in SERVING_KINDS or has_other_kinds):
        subject = f"Typical {overview.kind} step"
    else:
        subject = "Typical step"
    opening = f"{subject} {format_time(step['step_ns'])}"
    if step["compute_ns"] is None or not step["step_ns"]:
        if step["other_ns"] is not None:
            return f"{opening}; only its phases on the host are known."
        if overview.format != MONITOR_LOG:
            return f"{opening}; the device's part is unknown, so see regions and ops."
        return f"{opening}; the trace does not show where that goes."
    ranked = sorted(zip(split_step(step), STEP_SEGMENTS, strict=True), key=lambda pair: -pair[0])
    shares = [(ns / step["step_ns"], part) for ns, part in ranked]
    phrases = [f"{format_share(share)} {part.name}" for share, part in shares if share >= 0.05]
    return f"{opening}: {', '.join(phrases[:3])}."


def _excluded_ranks(overview: Overview) -> Iterator[str]:
    """Names the ranks that the headline leaves out: other jobs', and those with no whole step."""
    if overview.first_job:
        yield f"That is of rank {format_numbers(overview.first_job)}. The others are in other jobs."
    ranks = sorted({row.rank for row in overview.ranks if row.steps and row.step_ns is None})
    if len(ranks) == 1:
        yield f"Rank {ranks[0]} is incomplete, and in no figure: it has no whole step."
    elif ranks:
        listed = format_numbers(ranks)
        yield f"Ranks {listed} are incomplete, and in no figure: they have no whole step."


def _batch_line(overview: Overview) -> Iterator[str]:
    """The typical batch of a server's main kind of step, and that kind's rate."""
    if overview.kind not in SERVING_KINDS:
        return
    main = next(each for each in overview.kinds if each.kind == overview.kind)
    sizes = [plural(main.tokens, "token")] if main.tokens and main.tokens != main.requests else []
    sizes += [plural(main.requests, "request")] if main.requests is not None else []
    facts = [f"Batch of {' in '.join(sizes)}"] if sizes else []
    if main.tokens_per_s:
        facts.append(f"{format_rate(main.tokens_per_s)} tokens/s over all {main.kind} steps")
    if facts:
        yield f"{'; '.join(facts)}. See steplens serving."


def _other_steps(overview: Overview) -> Iterator[str]:
    others = overview.others
    if not others or others.share <= _MIN_OTHER_SHARE:
        return
    share = others.share * next(each.share for each in overview.kinds if each.kind == overview.kind)
    cost = f"{format_share(share)} of the time, {format_time(others.mean['step_ns'] or 0)}"
    noun = "capture" if _has_no_steps(overview.ranks) else "step"
    step_ns = overview.typical["step_ns"] or 0
    change = abs((others.mean["step_ns"] or 0) - step_ns)
    if others.min_step_ns < step_ns < others.max_step_ns and change < _MIN_MEAN_CHANGE * step_ns:
        # The shorter and the longer ones cancel, so their mean describes none of them.
        ends = f"{format_time(others.min_step_ns)} to {format_time(others.max_step_ns)}"
        count = plural(others.steps, f"other {noun}")
        yield f"{format_share(share)} of the time is in {count} of {ends}."
        return
    if ranks := others.whole_ranks:
        listed = f"{'ranks' if len(ranks) > 1 else 'rank'} {format_numbers(ranks)}"
        opening = f"The {noun}s of {listed} take {cost} on average"
    elif others.steps > 1:
        opening = f"{others.steps:,} other {noun}s take {cost} on average"
    elif noun == "capture":
        opening = f"Another capture takes {cost}"
    else:
        which = "The first step" if others.are_first else f"Step {others.longest}"
        opening = f"{which} takes {cost}"
    yield f"{opening}{_main_difference(others, overview.typical)}."


def _main_difference(others: OtherSteps, typical: StepFigures) -> str:
    """The part in which the other steps differ most, in the same direction as their length."""
    if others.mean["compute_ns"] is None or typical["compute_ns"] is None:
        return ""
    sign = 1 if (others.mean["step_ns"] or 0) >= (typical["step_ns"] or 0) else -1
    parts = zip(split_step(others.mean), split_step(typical), STEP_SEGMENTS, strict=True)
    change_ns, name = max((sign * (other - usual), part.name) for other, usual, part in parts)
    return f": {format_time(change_ns)} {'more' if sign > 0 else 'less'} {name}"


def _other_kinds(overview: Overview) -> Iterator[str]:
    phrases = []
    for each in overview.kinds:
        if each.kind != overview.kind:
            noun = PAUSE if each.kind == PAUSE else f"{each.kind or 'other'} step"
            size = f"{plural(each.steps, noun)} of {_length_of_kind(each)}"
            facts = [f"{format_share(each.share)} of the time"]
            if each.tokens_per_s:
                facts.append(f"{format_rate(each.tokens_per_s)} tokens/s")
            if each.tokens_per_s and each.tokens and each.kind != DECODE:
                facts[-1] += f" at {each.tokens:,} a step"
            phrases.append(f"{size} ({', '.join(facts)})")
    if phrases:
        yield f"Apart from these: {', '.join(phrases)}."


def _length_of_kind(kind: KindSummary) -> str:
    """The typical length, or the mean where a few long steps hold most of the kind's time."""
    if kind.steps == 1 or kind.kind == PAUSE:
        return format_time(kind.step_ns)
    if kind.mean_step_ns > 2 * kind.step_ns:
        return f"{format_time(kind.mean_step_ns)} on average"
    return f"typically {format_time(kind.step_ns)}"


def _context(overview: Overview, width: int) -> str:
    """The path, and the counts of ranks, steps and events, in one line of `width` characters."""
    rows = overview.ranks
    facts = [plural(len({row.rank for row in rows}), "rank")]
    if (captures := max(row.captures for row in rows)) > 1:
        facts.append(plural(captures, "capture"))
    devices = sorted({r.device_name or ("CPU" if r.device == HOST else "") for r in rows} - {""})
    # Monitor logs and flight records do not say what the job runs on.
    if devices and overview.format not in (MONITOR_LOG, FLIGHT_RECORD):
        facts.append(format_list(devices, 2))
    if (sources := {row.step_source for row in rows if row.step_source}) != {"window"}:
        counts = sorted(row.steps for row in rows)
        steps = plural(counts[-1], "step" if sources == {"marker"} else "inferred step")
        facts.append(steps if counts[0] == counts[-1] else f"{counts[0]} to {steps}")
    facts.append(plural(sum({row.rank: row.events for row in rows}.values()), "event"))
    text = printable(", ".join(facts))
    room = max(width - len(text) - 2, _MIN_PATH_CHARS)
    return f"{truncate_start(printable(overview.path), room)}, {text}"


def _group(
    rows: Sequence[RankSummary], limit: int, times: Callable[[RankSummary], Sequence[int]]
) -> _Cohorts:
    """Each device alone if they all fit, and otherwise those with like `times` together."""
    return cohorts_by_times(rows, times, (row.typical["step_ns"] for row in rows), limit)


def _has_multi_device_ranks(cohorts: _Cohorts) -> bool:
    ranks = [row.rank for cohort in cohorts for row in cohort.members]
    return len(set(ranks)) < len(ranks)


def _chart_labels(cohorts: _Cohorts) -> list[str]:
    with_devices = _has_multi_device_ranks(cohorts)
    return [
        axis_label(row.rank for row in each.members)
        + (f" · {each.typical.device}" if with_devices and len(each.members) == 1 else "")
        for each in cohorts
    ]


def _rank_bars(cohorts: _Cohorts) -> Chart:
    parts = zip(STEP_SEGMENTS, *(split_step(each.typical.typical) for each in cohorts), strict=True)
    series = {part.name.capitalize(): times for part, *times in parts}
    colours = (part.colour for part in STEP_SEGMENTS)
    spec = charts.stacked_bars(_chart_labels(cohorts), series, colours, "typical step, ms")
    return Chart("Where the step goes", spec, points=[each.typical for each in cohorts])


def _phase_bars(ranks: Sequence[RankSummary], limit: int) -> Chart | None:
    """Stands in for the bars of each rank where only the host's phases are known."""
    if not (rows := [row for row in ranks if row.typical["other_ns"] is not None]):
        return None
    cohorts = _group(rows, limit, lambda row: [row.typical[phase] or 0 for phase in PHASES])
    series = {
        phase.removesuffix("_ns"): [each.typical.typical[phase] or 0 for each in cohorts]
        for phase in PHASES
    }
    colours = (charts.RED, charts.GREEN, charts.BLUE, charts.GOLD, charts.GREY)
    spec = charts.stacked_bars(_chart_labels(cohorts), series, colours, "ms")
    return Chart("Phases of the typical step", spec)


def _text_labels(cohorts: _Cohorts, room: int) -> list[str]:
    """The column's title, then a label for each cohort."""
    with_devices = _has_multi_device_ranks(cohorts)
    labels = ["rank:dev" if with_devices else "rank"]
    for cohort in cohorts:
        label = format_ranks(row.rank for row in cohort.members)
        is_one_device = with_devices and len(cohort.members) == 1
        labels.append(printable(f"{label}:{cohort.typical.device}") if is_one_device else label)
    if all(len(cohort.members) == 1 for cohort in cohorts):
        return labels
    counts = ["count", *(f"{len(cohort.members):,}" for cohort in cohorts)]
    pairs = zip(labels, counts, strict=True)
    if max(map(len, labels)) + 7 <= room:
        return [f"{label} {count:>6}" for label, count in pairs]
    noun = "devices" if with_devices else "ranks"
    return [label if len(label) <= max(room, 8) else f"{count} {noun}" for label, count in pairs]


def _text_bars(cohorts: _Cohorts, display: Display) -> Iterator[Paragraph]:
    marks = [(part.marks[display.ascii_only], part.style) for part in STEP_SEGMENTS]
    widths = [len(part.short_name) + 4 for part in STEP_SEGMENTS]
    room = display.width - 12 - sum(widths)
    title, *labels = _text_labels(cohorts, room - _MIN_BAR_CHARS)
    label_chars = max(map(len, [title, *labels]))
    bar_chars = max(_MIN_BAR_CHARS, min(_MAX_BAR_CHARS, room - label_chars))
    longest_ns = max(cohort.typical.typical["step_ns"] or 0 for cohort in cohorts)

    spans = [(f"{title:>{label_chars}}{'typical':>11} {'':{bar_chars}}", "")]
    for part, (mark, style) in zip(STEP_SEGMENTS, marks, strict=True):
        spans += [(f"  {mark}", style), (f" {part.short_name}", "")]
    yield Paragraph(spans, "bold")
    for label, cohort in zip(labels, cohorts, strict=True):
        step = cohort.typical.typical
        times = split_step(step)
        edges = [round(bar_chars * ns / longest_ns) for ns in accumulate(times, initial=0)]
        spans = [
            (f"{label:>{label_chars}}", OUTLIER_STYLE if cohort.is_outlier else ""),
            (f"{format_time(sum(times)):>11} ", ""),
        ]
        for (mark, style), (left, right) in zip(marks, pairwise(edges), strict=True):
            spans.append((mark * (right - left), style))
        shares = " " * (bar_chars - edges[-1])
        for part, ns, width in zip(STEP_SEGMENTS, times, widths, strict=True):
            is_unknown = part.short_name == "input" and step["input_wait_ns"] is None
            shares += f"{UNKNOWN if is_unknown else format_share(ns / sum(times)):>{width}}"
        yield Paragraph([*spans, shares])
    if any(len(cohort.members) > 1 for cohort in cohorts):
        yield Paragraph(
            "like ranks share a line, which shows a typical one; --csv lists each", "dim"
        )


def _counts_stalls(findings: Sequence[Finding], step_ns: int | None, gap: float) -> bool:
    """A fix that removes stalls is a smaller share of all steps than of the typical one."""
    return any(f.recoverable_ns > (f.share + gap) * (step_ns or 0) for f in findings)


def share_caveat(findings: Sequence[Finding], step_ns: int | None) -> list[str]:
    """A line for shares that do not follow from the gains and the typical step, if any do not."""
    caveat = "Shares are of all steps' time, which includes steps longer than typical."
    return [caveat] if _counts_stalls(findings, step_ns, _ROUNDING) else []


def _gain_caveat(overview: Overview) -> str:
    are_of_all = _counts_stalls(overview.findings, overview.typical["step_ns"], _MAX_SHARE_GAP)
    shares = ", as shares of all steps' time" if are_of_all else ""
    return f"estimates{shares}; see steplens diagnose"


def _phase_lines(overview: Overview) -> Iterator[Paragraph]:
    times = {phase.removesuffix("_ns"): overview.typical[phase] or 0 for phase in PHASES}
    if (total := sum(times.values())) and overview.kind not in SERVING_KINDS:
        shares = (f"{name} {format_share(ns / total)}" for name, ns in times.items() if ns)
        yield Paragraph([("Phases".ljust(LABEL_CHARS), "bold"), ", ".join(shares)])


def _utilisation_lines(overview: Overview) -> Iterator[Paragraph]:
    """The rate that limits the step: bandwidth for a decode, and otherwise arithmetic."""
    if not (totals := overview.utilisation):
        return
    from steplens.analysis.roofline.utilisation import MIN_COVERED_SHARE

    rates = []
    if totals.flop_utilisation and (totals.matrix_share or 0) >= MIN_COVERED_SHARE:
        rate = f"{totals.flops_qualifier}{format_rate(totals.tflops or 0)} TFLOP/s"
        rates.append(f"{rate} ({format_share(totals.flop_utilisation)} of peak)")
    is_covered = (totals.modelled_share or 0) >= MIN_COVERED_SHARE
    if overview.kind == DECODE and totals.bandwidth_utilisation and is_covered:
        rate = f"{totals.bytes_qualifier}{format_rate(totals.gb_s or 0)} GB/s"
        rates = [f"{rate} from memory ({format_share(totals.bandwidth_utilisation)} of peak)"]
    for text in rates:
        yield Paragraph([("Rate".ljust(LABEL_CHARS), "bold"), text, ("; see roofline", "dim")])


def _top_lines(overview: Overview, rows: Sequence[RankSummary], width: int) -> Iterator[Paragraph]:
    on_host = all(row.device == HOST for row in rows)
    title = "Top ops by self time" if on_host else "Top kernels"
    if all(device_noun(row.device_name) == "TPU" for row in rows):
        title = "Top ops"
    if not _has_no_steps(rows):
        title += ", per step and rank" if len(rows) > 1 else ", per step"
    yield Paragraph(title, "bold")
    for item in overview.top:
        name = truncate_middle(printable(item.short_name), max(width - 11, _MIN_PATH_CHARS))
        yield Paragraph(f"{format_time(item.per_step_ns):>9}  {name}", overflow="ellipsis")
