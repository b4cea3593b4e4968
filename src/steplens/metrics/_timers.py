"""Timers that add microseconds to a cell."""

import functools
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from steplens.core.versions import Self
from steplens.metrics._cells import CounterCell, SamplerCell
from steplens.metrics.profiler_range import enter_range

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Section:
    """One use of a timer."""

    __slots__ = ("counts", "is_open", "range", "start_ns", "timer")

    def __init__(self, timer: "MonitoredTimer", counts: bool, range_: Any) -> None:
        self.timer = timer
        self.counts = counts
        self.range = range_
        self.is_open = True
        self.start_ns = time.perf_counter_ns()


# A task inherits these from the one that made it, and may outlive them: hence `is_open`.
_SECTIONS: ContextVar[tuple[_Section, ...]] = ContextVar("steplens_sections", default=())


class MonitoredTimer:
    """Adds the microseconds that its block takes to a counter's cell, or to a sampler's.

    With `avoid_repetitive_counting` it adds nothing inside a timer of the same name, in the same
    thread or task. One timer can be used again, and by many at once.
    """

    __slots__ = ("_open", "avoid_repetitive_counting", "cell", "monitored_section_name")

    def __init__(
        self,
        cell: CounterCell | SamplerCell,
        monitored_section_name: str | None = None,
        avoid_repetitive_counting: bool = False,
    ) -> None:
        if not (isinstance(cell, SamplerCell) or hasattr(cell, "increase_by")):
            raise TypeError(f"a timer needs the cell of a Counter or Sampler, not {cell!r:.60}")
        self.cell = cell
        self.monitored_section_name = monitored_section_name
        self.avoid_repetitive_counting = avoid_repetitive_counting
        self._open: list[_Section] = []

    def __enter__(self) -> Self:
        name = self.monitored_section_name
        repeats = self.avoid_repetitive_counting and name in MonitoredTimerSections
        series = getattr(self.cell, "_series", None)
        label = name or (series.family.definition.name if series else "MonitoredTimer")
        section = _Section(self, not repeats, enter_range(label))
        self._open.append(section)
        _SECTIONS.set((*_SECTIONS.get(), section))
        return self

    def __exit__(self, *_: object) -> None:
        now = time.perf_counter_ns()
        sections = _SECTIONS.get()
        own = [each for each in sections if each.timer is self and each.is_open]
        # A generator may end in another thread or task than it began in.
        section = (own or self._open)[-1]
        section.is_open = False
        self._open.remove(section)
        _SECTIONS.set(tuple([each for each in sections if each.is_open]))
        if section.range:
            section.range.__exit__(None, None, None)
        if section.counts:
            elapsed_ns = max(now - section.start_ns, 0)
            if isinstance(self.cell, SamplerCell):
                self.cell.add(elapsed_ns / 1000)
            else:
                self.cell.increase_by(elapsed_ns // 1000)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


class _OpenNames:
    """The names of the timers that are open in this thread or task."""

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        names = (each.timer.monitored_section_name for each in _SECTIONS.get() if each.is_open)
        return filter(None, names)


MonitoredTimerSections = _OpenNames()


def monitored_timer(cell: CounterCell | SamplerCell) -> Callable[[_Function], _Function]:
    """Times each call of a function. A coroutine is timed until it ends."""
    from inspect import iscoroutinefunction

    timer = MonitoredTimer(cell)

    def decorate(function: _Function) -> _Function:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with timer:
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with timer:
                return await function(*args, **kwargs)

        wrapper = awaited if iscoroutinefunction(function) else timed
        return cast(_Function, functools.wraps(function)(wrapper))

    return decorate
