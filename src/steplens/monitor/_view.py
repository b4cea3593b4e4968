"""A monitored job in words and a table, which the terminal and the page then lay out."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from steplens.core.monitoring import BACKWARD, DEVICE, FORWARD, INPUT, OPTIMIZER, OTHER, WAIT
from steplens.core.numbers import briefly
from steplens.core.units import SECOND, format_bytes, format_share, format_time, plural
from steplens.monitor._folder import HEALTHY
from steplens.monitor._job import CaptureRow, Job, RankRow
from steplens.monitor._recent import GC
from steplens.views.cohorts import Cohort, Row, alone, cohorts, rank_table, unit_of
from steplens.views.names import printable
from steplens.views.table import Column, Indented, TableView, time_column

_ORDER = (INPUT, FORWARD, BACKWARD, WAIT, OPTIMIZER, DEVICE)
_MAX_PHASES, _MAX_EVENTS, _MAX_STACKS, _MAX_FRAMES = 7, 4, 3, 6
# A live view that regroups at every refresh is hard to read.
_STEADIER = 2
_LEVELS = ("▁▂▃▄▅▆▇█", "_.-=*#")
_TONES = {"healthy": "good", "evaluating": "good", "starting": "", "finished": ""}
_STYLES = {"good": "bold green", "bad": "bold red", "": "bold"}


@dataclass(frozen=True)
class JobView:
    """Every text here may come from the folder."""

    job: Job
    top: int

    @property
    def tone(self) -> str:
        return _TONES.get(self.job.state, "bad")

    @property
    def headline(self) -> str:
        job = self.job
        pace = "an unknown time" if job.step_ns is None else format_time(job.step_ns)
        if job.trouble:
            return job.trouble.message
        if job.state == "finished":
            return f"Finished after {plural(job.step, 'step')}; the last took {pace} each."
        if job.state == "evaluating":
            return f"Evaluating after {plural(job.step, 'step')}; the last took {pace} each."
        if job.state == "starting" or not (job.usual_ns and job.slowdown):
            return f"Starting: steps take {pace}. What is usual is not known yet."
        usual = f"{job.slowdown:.2f}× the usual {format_time(job.usual_ns)}"
        return f"{job.state.capitalize()}: steps take {pace}, lately {usual}."

    @property
    def support(self) -> Iterator[str]:
        job = self.job
        if (slow := job.slow_rank) and not job.trouble:
            where = "collecting garbage" if slow.phase == GC else f"in {slow.phase}"
            extra, spends = format_time(slow.extra_ns), "spent" if job.is_over else "spends"
            yield f"Rank {slow.rank} {spends} {extra} a step more {where} than the others."
        facts = [job.path, plural(len(job.rows), "rank"), f"step {job.step:,}"]
        facts += () if job.trouble else _rates(job.rows)
        yield ", ".join(facts) + "; phases are the GPU's" * self._is_on_device

    @cached_property
    def _is_on_device(self) -> bool:
        return all(row.device_phases for row in self.job.rows)

    def phases(self, row: RankRow) -> dict[str, int]:
        return (row.device_phases or {}) if self._is_on_device else row.phases

    @cached_property
    def phase_names(self) -> list[str]:
        """The longest few, in the order of a step."""
        longest = Counter[str]()
        for row in self.job.rows:
            for name, time_ns in self.phases(row).items():
                if time_ns > longest[name]:
                    longest[name] = time_ns
        names = [name for name, _ in longest.most_common(_MAX_PHASES)]
        return sorted(
            names, key=lambda n: _ORDER.index(n) if n in _ORDER else len(_ORDER) + (n == OTHER)
        )

    @cached_property
    def shown(self) -> list[Cohort[RankRow]]:
        """Each rank if they fit. Else those alike are together, and those at fault come first."""
        job, names = self.job, self.phase_names
        if not self.top or len(job.rows) <= self.top:
            return alone(job.rows)
        named = {*(job.trouble.ranks if job.trouble else ()), job.slow_rank and job.slow_rank.rank}
        unit = unit_of(row.step_ns for row in job.rows) * _STEADIER

        def figures(row: RankRow) -> list[float]:
            times = [row.step_ns or 0, *(self.phases(row).get(name, 0) for name in names)]
            return [time / unit for time in times]

        found = cohorts(
            job.rows, figures, self.top, lambda r: (r.rank in named, r.state, bool(r.throttled))
        )
        found.sort(key=lambda each: (each.typical.rank not in named, len(each.members)))
        return [
            replace(each, stands_out=True) if each.typical.rank in named else each for each in found
        ]

    @property
    def table(self) -> TableView:
        names = self.phase_names
        columns = [
            Column("rank", "rank"),
            Column("state", "state", is_text=True),
            Column("step", "step", "{:,}".format),
            time_column("step_ns", "time"),
            *(
                time_column(f" {name}", printable("wait" if name == WAIT else name[:16]), at > 3)
                for at, name in enumerate(names)
            ),
            Column("device_memory_bytes", "GPU mem", format_bytes, optional=True),
            Column("clock_mhz", "MHz", "{:.0f}".format, optional=True),
            time_column("gc_ns", "gc", optional=True),
            Column("host_memory_bytes", "memory", format_bytes, optional=True),
            Column("host", "host", is_text=True, optional=True),
        ]

        def flat(row: RankRow) -> dict[str, Any]:
            return vars(row) | {f" {name}": self.phases(row).get(name) for name in names}

        rows = [
            flat(each.typical) | ({"host": None} if len({r.host for r in each.members}) > 1 else {})
            for each in self.shown
        ]
        known = [c for c in columns if any(row[c.field] is not None for row in rows)]
        if len(rows) == len(self.job.rows):
            return TableView(known, rows, len(rows)).cut(self.top)
        found: list[Cohort[Row]] = [
            Cohort(list(map(vars, each.members)), row, each.stands_out)
            for each, row in zip(self.shown, rows, strict=True)
        ]
        return rank_table(TableView(known, rows, len(rows)), found, self.top)

    @property
    def stacks(self) -> list[tuple[str, list[str]]]:
        """Ranks that stand in the same place share one, and the rarest comes first."""
        alike = defaultdict(list)
        for row in self.job.rows:
            if row.stack:
                alike[tuple(row.stack)].append(row.rank)
        named = self.job.trouble.ranks if self.job.trouble else []
        ordered = sorted(alike.items(), key=lambda item: (item[1][0] not in named, len(item[1])))
        return [
            (
                f"Stack of rank{'s' * (len(ranks) > 1)} {briefly(ranks)}, innermost first",
                list(stack),
            )
            for stack, ranks in ordered
        ]

    @property
    def events(self) -> list[tuple[str, str, CaptureRow | None]]:
        """Captures and incidents, each with its time of day, the oldest first."""
        found: list[tuple[int, str, CaptureRow | None]] = [
            *((each.time_ns, _told(each), each) for each in self.job.captures),
            *((each.time_ns, each.message, None) for each in self.job.incidents),
        ]
        found.sort(key=lambda event: event[0])
        return [(_time_of_day(time_ns), text, capture) for time_ns, text, capture in found]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        *slow, context = map(printable, self.support)
        yield Text(printable(self.headline), style=_STYLES[self.tone])
        yield from (*map(Text, slow), Text(context, style="dim"))
        if len(self.job.history) > 1:
            yield from (Text(), self._spark(options))
        yield from (Text(), self.table)
        for title, stack in self.stacks[:_MAX_STACKS]:
            yield from (Text(), Text(title, style="bold"))
            half = _MAX_FRAMES // 2
            is_whole = not self.top or len(stack) <= _MAX_FRAMES + 1
            for line in stack if is_whole else [*stack[:half], "…", *stack[-half:]]:
                line, room = printable(line), max(options.max_width - 3, 20)
                yield Text("  " + (line if len(line) <= room else "…" + line[-room:]))
        if events := self.events[-_MAX_EVENTS if self.top else 0 :]:
            yield Text()
        for when, text, capture in events:
            first, _, rest = text.partition("\n")
            yield Text.assemble((f"{when}  ", "dim"), printable(first))
            if rest:
                yield Indented(Text(printable(rest), style="bold"), len(when) + 2)
            if capture and capture.report and rest:
                yield Text(f"{'':{len(when)}}  See {printable(capture.report)}", style="dim")

    def _spark(self, options: ConsoleOptions) -> Text:
        history = [(step, ns) for step, ns, is_profiled in self.job.history if not is_profiled]
        history = history or [(step, ns) for step, ns, _ in self.job.history]
        count = min(len(history), max(options.max_width - 45, 10))
        edges = [len(history) * at // count for at in range(count + 1)]
        times = [sorted(ns for _, ns in history[a:b])[(b - a) // 2] for a, b in pairwise(edges)]
        levels, most = _LEVELS[options.ascii_only], max(times) or 1
        bars = "".join(levels[min(len(levels) * ns // most, len(levels) - 1)] for ns in times)
        told = f"  steps {history[0][0]:,} to {history[-1][0]:,}, from 0 to {format_time(most)}"
        return Text.assemble((bars, "cyan"), (told, "dim"))


def _rates(rows: list[RankRow]) -> Iterator[str]:
    for field, unit in (("samples_per_s", "samples"), ("tokens_per_s", "tokens")):
        if total := sum(getattr(row, field) or 0 for row in rows):
            yield f"{total:,.{int(total < 100)}f} {unit}/s"
    if shares := [row.flop_utilisation for row in rows if row.flop_utilisation]:
        yield f"{format_share(fmean(shares))} of peak FLOPs"
    elif rates := [row.tflops for row in rows if row.tflops and row.tflops >= 1e-5]:
        rate, prefix = (fmean(rates), "T") if fmean(rates) >= 1 else (fmean(rates) * 1000, "G")
        yield f"{rate:,.{0 if rate >= 100 else 2}f} {prefix}FLOP/s a rank"


def _told(capture: CaptureRow) -> str:
    last = capture.first_step + capture.steps - 1
    told = f"Capture {capture.number} ({capture.reason}), steps {capture.first_step:,} to {last:,}"
    states = {"pending": ", is coming", "stored": ", is not analysed yet", "missed": ", was missed"}
    told += states.get(capture.state, "")
    if capture.change_after is not None:
        told += f"; steps after it {capture.change_after:+.0%}"
    is_news = capture.headline and capture.reason != HEALTHY
    return f"{told}\n{capture.headline}" if is_news else told


def _time_of_day(time_ns: int) -> str:
    try:
        return time.strftime("%b %d %H:%M:%S", time.localtime(time_ns / SECOND))
    except (OverflowError, ValueError, OSError):
        return "?"
