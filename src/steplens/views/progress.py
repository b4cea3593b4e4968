"""A progress bar on stderr, on a terminal only, and only once the work has taken a while."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from threading import Lock
from typing import TYPE_CHECKING

from steplens.core.progress import Progress

if TYPE_CHECKING:
    import rich.progress

_QUIET_SECONDS = 0.3


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if sys.stderr and sys.stderr.isatty():
        with closing(_TerminalProgress()) as bar:
            yield bar
    else:
        yield Progress()


class _TerminalProgress(Progress):
    def __init__(self) -> None:
        self._lock = Lock()
        self._show_from = time.monotonic() + _QUIET_SECONDS
        self._display: rich.progress.Progress | None = None
        self.begin("", 0)

    def begin(self, activity: str, total: int) -> None:
        with self._lock:
            self._activity = activity
            self._total = total
            self._done = 0

    def advance(self, units: int) -> None:
        with self._lock:
            self._done += units
            if time.monotonic() >= self._show_from:
                self._display = self._display or _start_display()
                self._display.update(
                    self._display.task_ids[0],
                    # After the last byte is read, the tables are still to be built.
                    description=self._activity if self._done < self._total else "Working",
                    total=self._total + 1,
                    completed=self._done,
                )

    def close(self) -> None:
        with self._lock:
            self._show_from = float("inf")
            if self._display:
                self._display.stop()


def _start_display() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    display.add_task("")
    display.start()
    return display
