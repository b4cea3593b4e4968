"""The blocks of the `watch` command and of the live page."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median_high
from typing import NamedTuple

from steplens.core.monitoring import BACKWARD, DEVICE, FORWARD, INPUT, OPTIMIZER, OTHER, WAIT
from steplens.core.numbers import format_numbers
from steplens.core.units import MS, SECOND, format_share, format_time, plural
from steplens.monitor.folder import HEALTHY
from steplens.monitor.job import GC, CaptureRow, JobStatus, LiveRank
from steplens.views import charts
from steplens.views.blocks import (
    BLANK,
    Block,
    Column,
    DataTable,
    Display,
    Figure,
    Headline,
    Paragraph,
    Row,
    TitledList,
    Tone,
)
from steplens.views.charts import Chart
from steplens.views.cohorts import (
    Cohort,
    axis_label,
    find_cohorts,
    noticeable_difference,
    rank_cohort_table,
    singletons,
)
from steplens.views.text import printable

_PHASE_ORDER = (INPUT, FORWARD, BACKWARD, WAIT, OPTIMIZER, DEVICE)
_MAX_PHASES = 7
_MAX_EVENTS = 4
_MAX_STACKS = 3
_MAX_FRAMES = 6
# Ranks must differ this much more than usual to be apart, or the live view would keep regrouping.
_GROUPING_TOLERANCE = 2
_SPARK_LEVELS = ("▁▂▃▄▅▆▇█", "_.-=*#")
_TONES: dict[str, Tone] = {"healthy": "good", "evaluating": "good", "starting": "", "finished": ""}


class JobEvent(NamedTuple):
    """A capture or an incident. A second line of `text` is the headline of a capture's report."""

    time: str
    text: str
    capture: CaptureRow | None


def job_blocks(job: JobStatus, display: Display) -> Iterator[Block]:
    view = JobView(job, display.top)
    yield view.headline
    sketch = [BLANK, _sparkline(job, display)] if len(job.history) > 1 else []
    yield Figure(view.step_chart, sketch)
    yield Figure(view.phase_chart)
    yield from (BLANK, view.table)
    for title, frames in view.stacks[:_MAX_STACKS]:
        yield from (BLANK, Paragraph(title, "bold"))
        if display.top and len(frames) > _MAX_FRAMES + 1:
            frames = [*frames[: _MAX_FRAMES // 2], "…", *frames[-_MAX_FRAMES // 2 :]]
        room = max(display.width - 3, 20)
        for frame in map(printable, frames):
            yield Paragraph(f"  {frame}" if len(frame) <= room else f"  …{frame[-room:]}")
    if events := view.events[-_MAX_EVENTS if display.top else 0 :]:
        yield BLANK
    for when, text, capture in events:
        first, _, finding = text.partition("\n")
        yield Paragraph([(f"{when}  ", "dim"), first])
        if finding:
            yield Paragraph(finding, "bold", len(when) + 2)
            if capture and capture.report:
                yield Paragraph(f"{'':{len(when)}}  See {capture.report}", "dim")


@dataclass(frozen=True)
class JobView:
    """The parts of a job's blocks. With more than `top` ranks, those alike share a line."""

    job: JobStatus
    top: int

    @property
    def headline(self) -> Headline:
        job = self.job
        lines = []
        if (slow := job.slow_rank) and not job.trouble:
            where = "collecting garbage" if slow.phase == GC else f"in {slow.phase}"
            cost = f"{'spent' if job.is_over else 'spends'} {format_time(slow.extra_ns)} a step"
            lines.append(Paragraph(f"Rank {slow.rank} {cost} more {where} than the others."))
        facts = [job.path, plural(len(job.rows), "rank"), f"step {job.step:,}"]
        facts += () if job.trouble else _rates(job.rows)
        context = ", ".join(facts) + ("; phases are the GPU's" if self._is_on_device else "")
        lines.append(Paragraph(context, "dim"))
        return Headline(_describe_state(job), lines, _TONES.get(job.state, "bad"))

    @cached_property
    def _is_on_device(self) -> bool:
        return all(row.device_phases for row in self.job.rows)

    def _phases(self, row: LiveRank) -> dict[str, int]:
        return (row.device_phases or {}) if self._is_on_device else row.phases

    @cached_property
    def _phase_names(self) -> list[str]:
        """The longest few phases, in the order of a step."""
        longest = Counter[str]()
        for row in self.job.rows:
            for name, time_ns in self._phases(row).items():
                if time_ns > longest[name]:
                    longest[name] = time_ns
        order = {name: index for index, name in enumerate(_PHASE_ORDER)}
        order[OTHER] = len(_PHASE_ORDER) + 1
        names = [name for name, _ in longest.most_common(_MAX_PHASES)]
        return sorted(names, key=lambda name: order.get(name, len(_PHASE_ORDER)))

    @cached_property
    def _cohorts(self) -> list[Cohort[LiveRank]]:
        """One cohort for each rank if all fit, or else groups of ranks, those at fault first."""
        job = self.job
        if not self.top or len(job.rows) <= self.top:
            return singletons(job.rows)
        blamed = {*(job.trouble.ranks if job.trouble else ()), job.slow_rank and job.slow_rank.rank}
        unit = noticeable_difference(row.step_ns for row in job.rows) * _GROUPING_TOLERANCE

        def features(row: LiveRank) -> list[float]:
            phases = (self._phases(row).get(name, 0) for name in self._phase_names)
            return [ns / unit for ns in (row.step_ns or 0, *phases)]

        cohorts = find_cohorts(
            job.rows, features, self.top, lambda r: (r.rank in blamed, r.state, bool(r.throttled))
        )
        cohorts.sort(key=lambda each: (each.typical.rank not in blamed, len(each.members)))
        return [replace(c, is_outlier=True) if c.typical.rank in blamed else c for c in cohorts]

    @property
    def table(self) -> DataTable:
        # The leading space keeps a phase's name apart from the fields of a row.
        columns = [
            Column("rank", "rank"),
            Column.text("state", "state"),
            Column.integer("step", "step"),
            Column.time("step_ns", "time"),
            *(
                Column.time(f" {name}", printable("wait" if name == WAIT else name[:16]), index > 3)
                for index, name in enumerate(self._phase_names)
            ),
            Column.size("device_memory_bytes", "GPU mem", optional=True),
            Column("clock_mhz", "MHz", "{:.0f}".format, optional=True),
            Column.time("gc_ns", "gc", optional=True),
            Column.size("host_memory_bytes", "memory", optional=True),
            Column.text("host", "host", optional=True),
        ]
        cohorts: list[Cohort[Row]] = []
        for each in self._cohorts:
            phases = self._phases(each.typical)
            row = vars(each.typical) | {f" {name}": phases.get(name) for name in self._phase_names}
            if len({member.host for member in each.members}) > 1:
                row["host"] = None
            cohorts.append(Cohort(list(map(vars, each.members)), row, each.is_outlier))
        table = DataTable.of_rows([each.typical for each in cohorts], columns)
        if len(cohorts) == len(self.job.rows):
            return table.head(self.top)
        return rank_cohort_table(table, cohorts, self.top)

    @property
    def stacks(self) -> list[TitledList]:
        """Each distinct Python stack, those of the ranks at fault and then the rarest first."""
        ranks_by_stack = defaultdict(list)
        for row in self.job.rows:
            if row.stack:
                ranks_by_stack[tuple(row.stack)].append(row.rank)
        blamed = self.job.trouble.ranks if self.job.trouble else []
        ordered = sorted(ranks_by_stack.items(), key=lambda s: (s[1][0] not in blamed, len(s[1])))
        stacks = []
        for stack, ranks in ordered:
            who = f"{'ranks' if len(ranks) > 1 else 'rank'} {format_numbers(ranks)}"
            stacks.append(TitledList(f"Stack of {who}, innermost first", stack))
        return stacks

    @property
    def events(self) -> list[JobEvent]:
        """Captures and incidents, the oldest first."""
        events: list[tuple[int, str, CaptureRow | None]] = [
            *((each.time_ns, _describe_capture(each), each) for each in self.job.captures),
            *((each.time_ns, each.message, None) for each in self.job.incidents),
        ]
        events.sort(key=lambda event: event[0])
        return [JobEvent(_time_of_day(ns), text, capture) for ns, text, capture in events]

    def step_chart(self) -> Chart | None:
        if not (history := self.job.history):
            return None

        def trace(name: str, profiled: bool, **style: object) -> dict[str, object]:
            points = [(step, ns) for step, ns, is_profiled in history if is_profiled == profiled]
            return {
                "type": "scatter",
                "name": name,
                "x": [step for step, _ in points],
                "y": [ns / MS for _, ns in points],
                "hovertext": [f"step {step:,}: {format_time(ns)}" for step, ns in points],
                "hoverinfo": "text",
                **style,
            }

        traces = [
            trace("Step", False, mode="lines", line={"color": charts.BLUE, "width": 1.5}),
            trace("Captured", True, mode="markers", marker={"color": charts.RED, "size": 5}),
        ]
        if usual_ns := self.job.usual_ns:
            ends = {"x": [history[0][0], history[-1][0]], "y": [usual_ns / MS] * 2}
            style = {"mode": "lines", "line": {"color": charts.GREY, "dash": "dash"}}
            traces.append({"type": "scatter", "name": "Usual", "hoverinfo": "skip"} | ends | style)
        # One step that compiles or saves would flatten all the others.
        times = sorted(ns for _, ns, _ in history)
        top_ms = min(times[-1], 2 * times[len(times) * 9 // 10]) / MS
        y = charts.axis("ms", range=[0, 1.05 * top_ms])
        spec = charts.plotly_spec(traces, 260, charts.axis("step"), y)
        return Chart("Step time", spec, f"Of rank {self.job.rows[0].rank}.")

    def phase_chart(self) -> Chart | None:
        if not self._phase_names:
            return None
        phases = [self._phases(each.typical) for each in self._cohorts]
        series = {name: [each.get(name, 0) for each in phases] for name in self._phase_names}
        labels = [axis_label(row.rank for row in each.members) for each in self._cohorts]
        spec = charts.stacked_bars(labels, series, charts.PALETTE, "ms")
        return Chart("Phases", spec, "Medians of the latest steps.")


def _describe_state(job: JobStatus) -> str:
    pace = "an unknown time" if job.step_ns is None else format_time(job.step_ns)
    state = job.state.capitalize()
    if job.trouble:
        return job.trouble.message
    if job.state in ("finished", "evaluating"):
        return f"{state} after {plural(job.step, 'step')}; the last took {pace} each."
    if job.state == "starting" or not (job.usual_ns and job.slowdown):
        return f"Starting: steps take {pace}. What is usual is not known yet."
    usual = f"{job.slowdown:.2f}× the usual {format_time(job.usual_ns)}"
    return f"{state}: steps take {pace}, lately {usual}."


def _sparkline(job: JobStatus, display: Display) -> Paragraph:
    """The median time of each stretch of steps, leaving out those that the profiler slowed."""
    history = [(step, ns) for step, ns, is_profiled in job.history if not is_profiled]
    history = history or [(step, ns) for step, ns, _ in job.history]
    count = min(len(history), max(display.width - 45, 10))
    edges = [len(history) * index // count for index in range(count + 1)]
    times = [median_high(ns for _, ns in history[start:end]) for start, end in pairwise(edges)]
    levels = _SPARK_LEVELS[display.ascii_only]
    max_ns = max(times) or 1
    bars = "".join(levels[min(len(levels) * ns // max_ns, len(levels) - 1)] for ns in times)
    scale = f"  steps {history[0][0]:,} to {history[-1][0]:,}, from 0 to {format_time(max_ns)}"
    return Paragraph([(bars, "cyan"), (scale, "dim")])


def _rates(rows: list[LiveRank]) -> Iterator[str]:
    for field, unit in (("samples_per_s", "samples"), ("tokens_per_s", "tokens")):
        if total := sum(getattr(row, field) or 0 for row in rows):
            yield f"{total:,.{int(total < 100)}f} {unit}/s"
    if shares := [row.flop_utilisation for row in rows if row.flop_utilisation]:
        yield f"{format_share(fmean(shares))} of peak FLOPs"
    elif rates := [row.tflops for row in rows if row.tflops and row.tflops >= 1e-5]:
        rate, prefix = (fmean(rates), "T") if fmean(rates) >= 1 else (fmean(rates) * 1000, "G")
        yield f"{rate:,.{0 if rate >= 100 else 2}f} {prefix}FLOP/s a rank"


def _describe_capture(capture: CaptureRow) -> str:
    last = capture.first_step + capture.steps - 1
    text = f"Capture {capture.number} ({capture.reason}), steps {capture.first_step:,} to {last:,}"
    states = {"pending": ", is coming", "stored": ", is not analysed yet", "missed": ", was missed"}
    text += states.get(capture.state, "")
    if capture.change_after is not None:
        text += f"; steps after it {capture.change_after:+.0%}"
    is_news = capture.headline and capture.reason != HEALTHY
    return f"{text}\n{capture.headline}" if is_news else text


def _time_of_day(time_ns: int) -> str:
    try:
        return time.strftime("%b %d %H:%M:%S", time.localtime(time_ns / SECOND))
    except (OverflowError, ValueError, OSError):
        return "?"
