"""The GPU's own time for a step's phases, from CUDA events that are read once they have passed."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from steplens.core.units import MS
from steplens.record.torch_profiler import working_device

# An event costs microseconds, so quick steps are sampled.
_EVERY_NS = 250 * MS
_MAX_WAITING = 16


class OnDevice(NamedTuple):
    step: int
    phases: dict[str, int]


class DeviceClock:
    """Only the loop calls CUDA: a query from another thread would break a graph's capture."""

    def __init__(self, cuda: Any, report: Callable[[OnDevice], None]) -> None:
        self._cuda, self._report, self._device = cuda, report, working_device(cuda)
        self._events: list[Any] = []
        """Empty while a step is not being timed."""
        self._waiting = deque[tuple[int, list[str], list[Any]]]()
        self._next_ns: float = 0

    def mark(self) -> None:
        if self._events:
            self._events = [*self._events, event] if (event := self._recorded()) else []

    def skip_step(self) -> None:
        self._events = []

    def end_step(self, number: int, phases: list[str], now_ns: int) -> None:
        is_due = now_ns >= self._next_ns and len(self._waiting) < _MAX_WAITING
        event = self._recorded() if self._events or is_due else None
        if event and self._events:
            self._waiting.append((number, phases, [*self._events, event]))
        self._events = [event] if event and is_due else []
        if self._events:
            self._next_ns = now_ns + _EVERY_NS
        if self._waiting:
            self._read_passed()

    def _recorded(self) -> Any:
        try:
            if self._cuda.is_current_stream_capturing():
                return None
            event = self._cuda.Event(enable_timing=True)
            event.record(self._cuda.current_stream(self._device))
        except RuntimeError:
            # The job's own next call will raise it, with the right traceback.
            return None
        return event

    def _read_passed(self) -> None:
        try:
            if self._cuda.is_current_stream_capturing():
                return
            while self._waiting and self._waiting[0][2][-1].query():
                number, phases, events = self._waiting.popleft()
                totals = Counter[str]()
                for name, (start, end) in zip(phases, pairwise(events), strict=True):
                    totals[name] += round(start.elapsed_time(end) * MS)
                # Less than nothing means that the events lay on different streams.
                if min(totals.values()) >= 0:
                    self._report(OnDevice(number, totals))
        except (RuntimeError, ValueError):
            self._waiting.clear()
