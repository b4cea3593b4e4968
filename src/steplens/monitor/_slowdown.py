"""Tells a lasting slowdown from noise, stalls and the cost of a capture."""

from collections import deque
from statistics import median

_BLOCKS, _MIN_STEPS, _MAX_USUAL = 5, 3, 30
# Three standard deviations, in median absolute deviations.
_NOISE = 3 * 1.4826
_AROUND_A_CAPTURE, _MIN_AFTER = 100, 20


class Detector:
    """Steps are slow when each of the last five blocks of them is slower than usual.

    A block gives its mean, which holds when the host runs ahead and catches up every few steps.
    A checkpoint or an evaluation spoils one block and not all five.
    """

    def __init__(self, slowdown: float, patience_ns: float) -> None:
        self._least, self._block_ns = 1 + slowdown, patience_ns / _BLOCKS
        self._total = self._count = 0
        self._is_warm = False
        self._recent = deque[float](maxlen=_BLOCKS)
        self._counts = deque[int](maxlen=_BLOCKS)
        self._usual: list[float] = []
        self.usual_ns: float | None = None
        self.ratio: float | None = None
        """Of the recent steps to the usual ones."""
        self.limit = self._least
        self.is_slow, self.is_well = False, True

    @property
    def quickest_ns(self) -> float | None:
        return min(self._recent.copy(), default=None)

    @property
    def recent_steps(self) -> int:
        return sum(self._counts)

    def add(self, step_ns: int) -> None:
        self._total += step_ns
        self._count += 1
        # After a long step, a host that runs ahead has just caught up.
        is_even = step_ns * self._count >= self._total or self._total >= 2 * self._block_ns
        if is_even and self._total >= self._block_ns and self._count >= _MIN_STEPS:
            # The first block has the compiling and the tuning.
            if self._is_warm:
                self._counts.append(self._count)
                self._judge(self._total / self._count)
            self._is_warm, self._total, self._count = True, 0, 0

    def _judge(self, mean: float) -> None:
        self._recent.append(mean)
        if self.usual_ns and max(self._recent) * self.limit < self.usual_ns:
            self._usual = list(self._recent)
        # What is usual then stays put, or a slow creep would become usual.
        elif len(self._usual) < _MAX_USUAL and mean <= (self.usual_ns or mean) * self.limit:
            self._usual.append(mean)
        if len(self._usual) < _BLOCKS or not (usual := median(self._usual)):
            return
        spread = median(abs(each - usual) for each in self._usual) / usual
        self.usual_ns, self.ratio = usual, median(self._recent) / usual
        self.limit = max(self._least, 1 + _NOISE * spread)
        slow = [each > usual * self.limit for each in self._recent]
        self.is_slow = all(slow) or (self.is_slow and self.ratio > (1 + self.limit) / 2)
        self.is_well = not (self.is_slow or any(slow))


class Aftermath:
    """A profiler can leave a job slower for good. This measures the steps around each capture."""

    def __init__(self) -> None:
        self._steps = deque[int](maxlen=_AROUND_A_CAPTURE)
        self._capture, self._before = 0, 0.0
        self.changes: dict[str, float] = {}
        """For each capture's number, the median step after it over the one before, less 1."""

    def add(self, step_ns: int) -> None:
        self._steps.append(step_ns)
        if self._before and len(self._steps) % _MIN_AFTER == 0:
            self.changes[str(self._capture)] = median(self._steps) / self._before - 1
            if len(self._steps) == _AROUND_A_CAPTURE:
                self._before = 0

    def add_profiled(self, capture: int, detector: Detector) -> None:
        if capture != self._capture:
            # The steps before a slowdown began say nothing about its capture.
            alike = list(self._steps)[-detector.recent_steps if detector.is_slow else 0 :]
            usual, latest = median(alike or [0]), median(alike[-_BLOCKS:] or [0])
            self._capture, self._before = (
                capture,
                latest if latest > usual * detector.limit else usual,
            )
            self._steps.clear()
