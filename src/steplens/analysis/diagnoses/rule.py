"""The shape of a rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from steplens.analysis.distributed.causes import Explanation
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.platforms import Platform
from steplens.analysis.replay.change import Change
from steplens.analysis.replay.excerpt import Excerpt
from steplens.analysis.replay.gaps import idle_by_cause
from steplens.analysis.replay.scene import Member, Scene
from steplens.analysis.replay.timeline import Timeline
from steplens.core.arrays import Floats, Ints, follow, sums
from steplens.core.intervals import NEVER, Intervals
from steplens.core.notes import Notes
from steplens.core.trees import outermost
from steplens.core.units import format_time
from steplens.store.columns import Text
from steplens.store.schema import Events, Kind, among
from steplens.taxonomy.tags import Tag


@dataclass(frozen=True)
class Candidate:
    """What a rule saw on one rank. It becomes a finding if the replay shows that it matters."""

    title: str
    detail: str
    fix: str
    evidence: Ints
    """Events of the excerpt, the most telling first."""
    size_ns: float
    """The time per step that is involved. Of several ranks, the largest speaks for all."""
    change: Change | None = None
    """The fix, for the replay."""
    at_most_ns: float = np.inf
    """A limit on the gain that the replay does not know of. With no change, the gain itself."""
    holds_up_others: bool = False
    """The ranks outside the scene are late only through this one, so the fix ends those waits."""
    is_warning: bool = False
    """Reported although it has no time to win."""


@dataclass(frozen=True)
class RuleContext:
    """One rank in one scene, with what many rules need."""

    member: Member
    scene: Scene
    comparison: Comparison
    notes: Notes

    @property
    def timeline(self) -> Timeline:
        return self.member.timeline

    @property
    def excerpt(self) -> Excerpt:
        return self.timeline.excerpt

    @property
    def events(self) -> Events:
        return self.timeline.events

    @property
    def step_ns(self) -> float:
        return self.scene.step_ns

    @cached_property
    def platform(self) -> Platform:
        return Platform.of(self.comparison.job.dataset.parts[0].info.format, self.excerpt.whole)

    @cached_property
    def kernels(self) -> Ints:
        return self.events.of_kind(Kind.KERNEL)

    @cached_property
    def families(self) -> Text:
        """Of `kernels`."""
        return self.excerpt.tables.kernel_families(self.kernels)

    @cached_property
    def idle(self) -> dict[str, Intervals]:
        """By cause, on the rank's first device."""
        return idle_by_cause(self.timeline, next(iter(self.timeline.activities)))

    @cached_property
    def explanation(self) -> Explanation | None:
        return self.comparison.explained(self.scene, self.timeline)

    @cached_property
    def optimizer_steps(self) -> Ints:
        return self.find(Tag.OPTIMIZER_STEP, Kind.ANNOTATION, Kind.SPAN)

    @cached_property
    def setting_up(self) -> Ints:
        """The outermost ops in which a library makes its streams, as it does on first use."""
        calls = self.events.with_tag(self.timeline.host.calls, Tag.STREAM_CREATE)
        ops = outermost(self.events.parent, among(self.events.kind, Kind.OP), calls)
        return np.unique(ops[ops >= 0])

    def find(self, tag: Tag, *kinds: Kind) -> Ints:
        """The events of these kinds that have the tag, and do not end before the window starts."""
        rows = self.events.with_tag(self.events.of_kind(*kinds), tag)
        return rows[self.events.spans(rows)[1] > self.excerpt.start]

    def per_step(self, total: float | np.number[Any]) -> float:
        return self.timeline.per_step(total)

    def time_ns(self, rows: Ints) -> float:
        """Per step, the union of some events."""
        return self.per_step(self.excerpt.time_of(rows).length)

    def count(self, rows: Ints, noun: str) -> str:
        """As in "3 calls a step", or "2 calls in 5 steps"."""
        steps = len(self.excerpt.step_numbers)
        count = round(len(rows) / steps) if len(rows) >= steps else len(rows)
        when = "a step" if len(rows) >= steps else f"in {steps} steps"
        plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
        return f"{count:,} {noun if count == 1 else plural} {when}"

    def told(self, rows: Ints, noun: str) -> str:
        """As in "3 calls a step take 2 ms"."""
        counted, time = self.count(rows, noun), format_time(self.time_ns(rows))
        verb = "takes" if counted.startswith("1 ") else "take"
        return f"{counted} {verb} {time}{' a step' * (not counted.endswith('a step'))}"

    def longest(self, rows: Ints) -> Ints:
        return rows[np.argsort(-self.events.duration_ns[rows], kind="stable")]

    def main_event(self, rows: Ints) -> Ints:
        """An array of one event: the first with the name under which these take the most time."""
        names = self.events.name.take(rows)
        totals = sums(names.codes, self.events.duration_ns[rows] + 1, len(names.values))
        return rows.compress(names.codes == totals.argmax())[:1]

    def main_name(self, rows: Ints) -> str:
        """The name under which these events take the most time."""
        return self.events.display_name(self.main_event(rows)[0]) if len(rows) else "no op"

    def argument(self, name: str, rows: Ints) -> Text:
        """A text column of `args`, for some events."""
        column: Text = getattr(self.excerpt.tables.args, name)
        return column.take(follow(self.events.args, rows))

    def faster(self, rows: Ints, factor: Floats | float) -> Change:
        """Kernels, each at a share of its time."""
        return Change(work=rows, work_factor=factor)

    def without(self, spans: Ints, time: Intervals = NEVER) -> Change:
        """Host spans, gone with all that they launch and wait for."""
        excerpt, timeline = self.excerpt, self.timeline
        time |= excerpt.time_of(spans)
        removed = timeline.streams.rows[time.holds(timeline.streams.issued)]
        calls = timeline.waits.call[time.holds(timeline.waits.start)]
        return Change(host=time, removed=removed, unwaited=calls[calls >= 0])


Rule = Callable[[RuleContext], Candidate | None]
RULES: list[Rule] = []
"""Every diagnosis, in order of definition. The function's name is the `kind` of its finding."""
IDLE_TIME_RULES: set[Rule] = set()


def diagnosis(rule: Rule) -> Rule:
    """Registers a rule, so that `diagnose` runs it on each rank."""
    RULES.append(rule)
    return rule


def idle_time_diagnosis(rule: Rule) -> Rule:
    """Registers a rule that is skipped when lost kernels or a wrong clock may fake idle time."""
    IDLE_TIME_RULES.add(rule)
    return diagnosis(rule)
