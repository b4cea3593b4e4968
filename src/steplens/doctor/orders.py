"""What the doctor tells a worker, and the journal in which the worker answers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple


class WorkerOrders(NamedTuple):
    framework: str
    device_type: str | None
    checks: list[str]
    deadline: float
    """When the worker stops waiting for other ranks, as `time.time` gives it."""
    scratch: str
    shared: str


class Journal:
    """A line for each event, so that all up to a crash is kept."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "journal.jsonl"

    def add(self, **event: object) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def read(self, kind: str) -> list[Any]:
        """The values of one kind of event, in order."""
        with suppress(FileNotFoundError):
            lines = self._path.read_text("utf-8").split("\n")[:-1]
            return [event[kind] for event in map(json.loads, lines) if kind in event]
        return []
