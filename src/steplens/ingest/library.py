"""The runs that a server offers. Each is read once, however many ask for it at the same time."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

from steplens.core.errors import SteplensError
from steplens.core.progress import Progress
from steplens.core.units import SECOND
from steplens.fs.url import Location, Url
from steplens.ingest.listing import Listed, encodable, list_runs
from steplens.ingest.loading import load
from steplens.readers.rules import Rules
from steplens.store.dataset import Dataset

_Value = TypeVar("_Value")
_FRESH_SECONDS = 2
_LOG_FRESH_SECONDS = 60
# A listing takes a request for each thousand objects, and somebody pays for those.
_STORE_FRESH_SECONDS = 30
_MAX_RESULTS = 64


class UnknownRunError(SteplensError):
    pass


class Once:
    """Remembers the last few results. Whoever asks while one is being made waits for that one."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = Lock()
        self._futures: OrderedDict[Hashable, Future[Any]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        with self._lock:
            is_mine = key not in self._futures
            future: Future[_Value] = self._futures.setdefault(key, Future())
            self._futures.move_to_end(key)
            while len(self._futures) > self._most:
                self._futures.popitem(last=False)
        if is_mine:
            try:
                future.set_result(make())
            except BaseException as error:
                future.set_exception(error)
                # The cause may pass, as a full disk does.
                with self._lock:
                    self._futures.pop(key, None)
        return future.result()


class Reading(Progress):
    """How far the reading of one run has come."""

    def __init__(self) -> None:
        self.state = "reading"
        self.done = 0
        self.total = 0
        self.error: str | None = None

    def begin(self, activity: str, total: int) -> None:
        self.done = 0
        self.total = total

    def advance(self, units: int) -> None:
        self.done += units


class Library:
    def __init__(self, root: Location, rules: Rules, follow_links: bool = True) -> None:
        self.root = root
        self._rules = rules
        self._follow_links = follow_links
        self._lock = Lock()
        self._listed: dict[str, Listed] = {}
        self._listed_at = -float("inf")
        self._datasets = Once(_MAX_RESULTS)
        self.results = Once(_MAX_RESULTS)
        self.readings: dict[Listed, Reading] = {}

    def exists(self) -> bool:
        return isinstance(self.root, Url) or self.root.exists()

    def runs(self, afresh: bool = False) -> dict[str, Listed]:
        fresh_s = _STORE_FRESH_SECONDS if isinstance(self.root, Url) else _FRESH_SECONDS
        with self._lock:
            if afresh or time.monotonic() - self._listed_at > fresh_s:
                found = list_runs(self.root, self._follow_links)
                self._listed = {run.name: self._steadied(run) for run in found}
                self._listed_at = time.monotonic()
                for gone in set(self.readings) - set(self._listed.values()):
                    del self.readings[gone]
            return self._listed

    def _steadied(self, run: Listed) -> Listed:
        """A monitor's logs never stop changing, and are not read again for every request."""
        known = self._listed.get(run.name)
        if not (known and run.is_monitored and known.leads_outside == run.leads_outside):
            return run
        newest_ns = max((file.modified_ns for file in known.files), default=0)
        is_stale = time.time_ns() - newest_ns > _LOG_FRESH_SECONDS * SECOND
        return run if is_stale or len(run.files) != len(known.files) else known

    def monitored(self, name: str) -> Path:
        if not ((run := self.find(name)).is_monitored and isinstance(run.path, Path)):
            raise SteplensError(f"{name} is no monitor's folder; start a job with steplens monitor")
        live = run.path / ".live"
        has_links = live.is_symlink() or any(path.is_symlink() for path in live.glob("*"))
        self._check_links(run, run.leads_outside or (has_links and not self._follow_links))
        return run.path

    def _check_links(self, run: Listed, leads_outside: bool) -> None:
        if leads_outside:
            raise SteplensError(
                f"{run.name} has a link out of the served folder; pass --follow-links"
            )

    def find(self, name: str) -> Listed:
        """A request can name nothing but what is listed, so it reaches no other path."""
        run = self._listed.get(name) or self.runs(afresh=True).get(name)
        if not run:
            raise UnknownRunError(
                f"there is no run {name!r} here; choose one from the list of runs"
            )
        return run

    def dataset(self, name: str) -> Dataset:
        """Waits until the run is read. One whose files have changed is read again."""
        run = self.find(name)
        return self._datasets.get(run, lambda: self._read(run))

    def remembered(self, names: list[str], key: Hashable, make: Callable[[], _Value]) -> _Value:
        """A result that holds while these runs stay as they are."""
        return self.results.get((*map(self.find, names), key), make)

    def _read(self, run: Listed) -> Dataset:
        reading = self.readings[run] = Reading()
        try:
            self._check_links(run, run.leads_outside)
            dataset = load(run.path, self._rules, reading)
        except SteplensError as error:
            reading.state = "failed"
            reading.error = encodable(str(error))
            raise
        reading.state = "ready"
        return dataset
