"""Times steps and their phases. All of it runs in the training loop, so it only takes notes."""

from collections.abc import Iterable
from operator import sub
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from steplens.core.monitoring import OTHER
from steplens.monitor._cuda import DeviceClock

_MAX_MARKS, _DEEPEST, _MAX_PAUSES = 1000, 64, 16
_LONG_PAUSE_NS = 1_000_000

Marks = list[Any]
"""A time, the phase that began then, the next time, and so on."""


StepNote = tuple[int, int | None, int | None, int | None, int, Marks, int, list[tuple[int, int]]]
"""A step's number, capture, samples, tokens and signs of evaluation, and what `end_step` gives."""


def marks_of(start_ns: int, phases: Iterable[tuple[str, int]]) -> Marks:
    marks: Marks = [start_ns]
    for name, ns in phases:
        marks += name, marks[-1] + ns
    return marks


def lengths(marks: Marks) -> list[tuple[str, int]]:
    return list(zip(marks[1::2], map(sub, marks[2::2], marks[::2]), strict=False))


def totals(phases: Iterable[tuple[str, int]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, ns in phases:
        found[name] = found.get(name, 0) + ns
    return found


class Clock:
    """At each instant the step is in one phase, the innermost, so the phases add up to it.

    After a step's real work the caches are cold and each call costs microseconds, so the methods
    repeat two lines rather than share them.
    """

    def __init__(self) -> None:
        self.thread = get_ident()
        self.device: DeviceClock | None = None
        self.open = [OTHER]
        self.step = 0
        """The one that the host is in."""
        self.progress_ns = 0
        """When work was last seen inside a step, which shows that a long one is no hang."""
        self.signs = 0
        """Things in this step that an evaluation does, such as calling a module's `eval`."""
        self.batches = 0
        self.backward_calls = 0
        self.marks: Marks = [perf_counter_ns(), OTHER]
        self._gc_ns = self._gc_start = 0
        self._pauses: list[tuple[int, int]] = []

    def enter(self, name: str) -> None:
        if get_ident() == self.thread:
            self.open.append(name)
            self.marks += perf_counter_ns(), name
            if self.device:
                self.device.mark()
            if len(self.marks) > _MAX_MARKS:
                self._fold()

    def leave(self, name: str) -> None:
        """Also leaves whatever an exception has left open inside it."""
        if get_ident() == self.thread and name in (names := self.open) and len(names) > 1:
            while names.pop() != name and len(names) > 1:
                pass
            self.marks += perf_counter_ns(), names[-1]
            if self.device:
                self.device.mark()

    def go_on_as(self, name: str) -> None:
        """Until the next change. Any thread that the loop is waiting for may call this."""
        self.marks += perf_counter_ns(), name
        if self.device:
            self.device.mark()

    def end_step(self, number: int) -> tuple[Marks, int, list[tuple[int, int]]]:
        """Its marks, its time in garbage collection, and the longer pauses."""
        now, self.thread = perf_counter_ns(), get_ident()
        (marks := self.marks).append(now)
        timed = marks, self._gc_ns, self._pauses
        self.marks, self._gc_ns, self._pauses = [now, self.open[-1]], 0, []
        if self.device:
            self.device.end_step(number, marks[1::2], now)
        return timed

    def note_evaluation(self) -> None:
        self.signs += 1
        self.progress_ns = perf_counter_ns()

    def on_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._gc_start = perf_counter_ns()
        elif self._gc_start:
            pause = perf_counter_ns() - self._gc_start
            self._gc_ns += pause
            if pause >= _LONG_PAUSE_NS and len(self._pauses) < _MAX_PAUSES:
                self._pauses.append((self._gc_start, pause))

    def _fold(self) -> None:
        """An evaluation can have any number of batches. Their order is lost, their time is not."""
        marks = marks_of(self.marks[0], totals(lengths(self.marks)).items())
        self.marks = [*marks, self.marks[-1]]
        del self.open[1:-_DEEPEST]
        if self.device:
            self.device.skip_step()
