"""This process's series, and where their words lie: in its own memory, or in a shared slot.

Nothing here ever waits for a lock, since the holder may be the very code that a signal handler or
a GC callback has interrupted. Work is queued, and whoever holds the lock does it.
"""

import os
from _thread import allocate_lock
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from steplens.metrics._definition import OVERFLOW, Counting, Definition, Labels, Words

if TYPE_CHECKING:
    from steplens.metrics._slots import Slot

FOLDER_VARIABLE = "STEPLENS_METRICS_DIR"
MAX_CELLS = 1000


class Series(Words):
    """What is exported for one name and one set of labels."""

    __slots__ = ("family", "is_in_slot", "labels")

    def __init__(self, family: "Family", labels: Labels) -> None:
        self.family = family
        self.labels = labels
        self.is_asleep = self.is_in_slot = False
        self.point(family.definition.empty())

    def wake(self) -> None:
        self.is_asleep = False
        REGISTRY.soon(lambda: REGISTRY.move_to_slot(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.family.series_for, (self.labels,)

    def start_over(self) -> None:
        """Resets the series, whose counts so far belong to another process's or folder's total."""
        definition = self.family.definition
        self.point(memoryview(bytearray(self.view)) if definition.is_gauge else definition.empty())
        self.is_in_slot = False


class Family:
    def __init__(self, definition: Definition, description: str, max_cells: int) -> None:
        self.definition = definition
        self.description = description
        self.max_cells = max_cells
        self.series: dict[Labels, Series] = {}
        self.overflow = (OVERFLOW,) * len(definition.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return declare, (self.definition, self.description, self.max_cells)

    def series_for(self, labels: Labels) -> Series:
        if labels not in self.series and len(self.series) >= self.max_cells:
            REGISTRY.count_loss("labels")
            labels = self.overflow
        if labels not in self.series:
            self.series.setdefault(labels, Series(self, labels)).wake()
        return self.series[labels]


class Registry:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}
        self.folder = os.environ.get(FOLDER_VARIABLE) or None
        self.folder = self.folder and os.path.abspath(self.folder)  # noqa: PTH100 (a light import)
        self._slot: Slot | None = None
        self._is_refused = False
        self._pid = os.getpid()
        self._lock = allocate_lock()
        self._queue = deque[Callable[[], None]]()
        definition = Definition("steplens_metrics_lost_total", "Counter", ("reason",))
        about = (
            "Requests for cells past a metric's cap, and cells that found no space to be shared."
        )
        self._lost = self.declare(definition, about, MAX_CELLS)
        self._losses = {reason: self._loss_counter(reason) for reason in ("labels", "space")}

    def declare(self, definition: Definition, description: str, max_cells: int) -> Family:
        new = Family(definition, description, max_cells)
        family = self.families.setdefault(definition.name, new)
        if (known := family.definition) != definition:
            has_same_labels = known.labels == definition.labels
            other = "other buckets" if has_same_labels else f"labels {known.labels}"
            how = f" with {other}" if known.kind == definition.kind else ""
            raise ValueError(f"{known.name!r} is already a {known.kind}{how}; use another name")
        return family

    def count_loss(self, reason: str) -> None:
        self._losses[reason].increase_by(1)

    def every_series(self) -> list[Series]:
        # A copy is made in one go, where iterating could meet a change.
        families = self.families.copy().values()
        return [series for family in families for series in family.series.copy().values()]

    def soon(self, work: Callable[[], None]) -> None:
        # Another library's fork handler may record before ours has run.
        self.after_fork()
        self._queue.append(work)
        while self._queue and self._lock.acquire(blocking=False):
            try:
                while self._queue:
                    self._queue.popleft()()
            finally:
                self._lock.release()

    def share(self, folder: str, slot: "Slot") -> None:
        def switch() -> None:
            for series in self.every_series():
                if series.is_in_slot:
                    series.start_over()
            self._leave_slot()
            self.folder = folder
            self._slot = slot
            self._move_losses()
            for series in self.every_series():
                self.move_to_slot(series)

        self.soon(switch)

    def move_to_slot(self, series: Series) -> None:
        if series.is_in_slot or not self.folder:
            return
        family = series.family
        labels = series.labels
        try:
            slot = self._slot or self._claim(self.folder)
            if not slot.has_room(family.definition, labels, family.max_cells):
                if labels != family.overflow:
                    self.count_loss("labels")
                labels = family.overflow
            words = slot.words(family.definition, family.description, labels)
        except OSError:
            # It still counts, and this process's own exports still have it.
            if family is not self._lost:
                self.count_loss("space")
            return
        private = series.view
        series.is_in_slot = True
        series.point(words)
        family.definition.absorb(words, private)

    def after_fork(self) -> None:
        """A child takes a slot only once it records, which most loader workers never do."""
        if self._pid == os.getpid():
            return
        # One statement, so that a signal handler never sees the new id with the parent's lock.
        self._pid, self._lock, self._queue = os.getpid(), allocate_lock(), deque()
        # What is recorded meanwhile must not reach the parent's slot, or move twice.
        with self._lock:
            self._leave_slot()
            for series in self.every_series():
                series.start_over()
                series.is_asleep = True
        self.soon(lambda: None)

    def _claim(self, folder: str) -> "Slot":
        if self._is_refused:
            raise OSError
        self._is_refused = True
        try:
            from pathlib import Path

            from steplens.metrics._slots import Slot
        except ImportError:
            raise OSError from None
        self._slot = Slot.claim(Path(folder))
        self._is_refused = False
        self._move_losses()
        return self._slot

    def _leave_slot(self) -> None:
        slot = self._slot
        self._slot = None
        self._is_refused = False
        if slot:
            slot.release()

    def _move_losses(self) -> None:
        """Moves the loss counters to the slot first, so that a full slot can still be reported."""
        for series in self._lost.series.values():
            self.move_to_slot(series)

    def _loss_counter(self, reason: str) -> Counting:
        series = self._lost.series[reason,] = Series(self._lost, (reason,))
        series.is_asleep = True
        counter = Counting()
        counter._bind(Series(self._lost, (reason,)), series)
        return counter


def declare(definition: Definition, description: str, max_cells: int) -> Family:
    return REGISTRY.declare(definition, description, max_cells)


REGISTRY = Registry()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=REGISTRY.after_fork)
