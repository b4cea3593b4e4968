"""The folder through which ranks and watchers talk. Each file has one writer, or is made once.

    rank0.monitor.jsonl, rank0.older.monitor.jsonl    the log
    captures/2-slowdown/, 2-slowdown.txt and .json    a capture, and its report
    .live/                                            statuses, requests, incidents and stacks

This is read inside the job, so it needs only the standard library.
"""

import json
import math
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import IO, Any, get_args, get_origin

from steplens.core.errors import SteplensError
from steplens.core.monitoring import LOG_SUFFIX, VERSION
from steplens.core.numbers import NumberSet
from steplens.core.versions import Self
from steplens.fs.disk import new_file
from steplens.record.folder import JAX_SUFFIX, TORCH_SUFFIX

HEALTHY = "healthy"
SLOWDOWN = "slowdown"
REQUEST = "request"
SKIPPED = "skipped"
COUNT_SPENT = "the budget of captures is spent"
_MAX_MESSAGE_BYTES = 1 << 20
_NOTICE_INTERVALS = 3


@dataclass(frozen=True)
class _FolderMessage:
    def encoded(self) -> bytes:
        return json.dumps({"version": VERSION, **vars(self)}).encode()

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Reads a message; None if it is absent, half written, damaged or too new."""
        try:
            with open_nonblocking(path) as file:
                found = json.loads(file.read(_MAX_MESSAGE_BYTES))
            # An error or a stack may quote a path that is not UTF-8, but output must be.
            found = json.loads(json.dumps(found, ensure_ascii=False).encode(errors="replace"))
            own = {each.name: found[each.name] for each in fields(cls) if each.name in found}
            is_sound = all(_has_type(own[f.name], f.type) for f in fields(cls) if f.name in own)
            return cls(**own) if is_sound and found["version"] <= VERSION else None
        except (OSError, ValueError, TypeError, LookupError, RecursionError, SteplensError):
            return None

    def create(self, path: Path) -> bool:
        """Writes the message unless the file exists. Returns whether this call wrote it."""

        def refuse() -> None:
            raise FileExistsError

        try:
            with new_file(path, refuse, is_durable=False) as file:
                file.write(self.encoded())
        except FileExistsError:
            return False
        return True


@dataclass(frozen=True)
class RankStatus(_FolderMessage):
    """One rank, as it last wrote. Times are its machine's, since the epoch."""

    rank: int
    world_size: int | None
    host: str
    machine: str
    pid: int
    process_started: int
    thread: int
    started_ns: int
    interval_ns: int
    time_ns: int
    step: int
    """The number of the step that the rank is in."""
    step_started_ns: int
    hang_ns: int
    phase: str
    state: str = "running"
    error: str | None = None
    stack: list[str] = field(default_factory=list)
    """The Python stack, innermost first. Set only when the step is overdue or has failed."""
    is_in_sync: bool = False
    """Whether an overdue step stands on a line that waits for the device."""
    collectives: dict[str, int] = field(default_factory=dict)
    """How many an overdue rank has launched, in each of its process groups."""
    is_evaluating: bool = False
    progress_ns: int | None = None
    """When work was last seen inside a late step."""
    usual_ns: int | None = None
    quickest_ns: int | None = None
    slowdown: float | None = None
    is_slow: bool = False
    flops_per_step: float | None = None
    flops_are_estimated: bool = False
    peak_tflops: float | None = None
    readings: dict[str, dict[str, float]] = field(default_factory=dict)
    lacks_clocks: str | None = None
    lost: dict[str, int] = field(default_factory=dict)
    capture_steps: int = 0
    cannot_capture: str | None = None
    after_captures: dict[str, float] = field(default_factory=dict)
    is_serving: bool | None = None

    @property
    def overdue_ns(self) -> int:
        return self.time_ns - self.step_started_ns - self.hang_ns


@dataclass(frozen=True)
class CaptureRequest(_FolderMessage):
    """Asks every rank to record the same steps."""

    number: int
    reason: str
    time_ns: int
    first_step: int
    steps: int
    analyst: int
    """The rank that starts the analysis of the capture."""
    slowdown: float | None = None
    step_ns: int = 0
    """The step time when the request was made."""
    ranks: str | None = None
    """The ranks that record, such as `0,4-7`; None for all."""
    shapes: bool = True
    stacks: bool = False
    memory: bool = False
    is_counted: bool = True
    """Whether it is one of the monitor's `captures`. That of `record --now` is not."""

    def __post_init__(self) -> None:
        if self.reason not in (HEALTHY, SLOWDOWN, REQUEST):
            raise ValueError(self.reason)
        NumberSet.of(self.ranks)

    def wants(self, rank: int) -> bool:
        return (chosen := NumberSet.of(self.ranks)) is None or rank in chosen

    @classmethod
    def after(cls, status: RankStatus, number: int, reason: str, now_ns: int) -> Self:
        """A request whose first step is far enough ahead for every rank to see it in time."""
        notice_ns = max(now_ns - status.time_ns, 0) + _NOTICE_INTERVALS * max(status.interval_ns, 1)
        first = status.step + math.ceil(notice_ns / (status.quickest_ns or notice_ns)) + 3
        step_ns = max((status.usual_ns or 0) * (status.slowdown or 1), status.quickest_ns or 0)
        own = (status.capture_steps, status.rank, status.slowdown, round(step_ns))
        return cls(number, reason, now_ns, first, *own)

    @property
    def name(self) -> str:
        return f"{self.number}-{self.reason}"


@dataclass(frozen=True)
class Incident(_FolderMessage):
    """A hang, failure or slowdown, as it was seen at the time."""

    kind: str
    ranks: list[int]
    step: int
    time_ns: int
    message: str


@dataclass(frozen=True)
class CaptureReport(_FolderMessage):
    """What the analysis of a capture found."""

    headline: str
    rank: int | None = None
    cause: str | None = None
    delta_ns: int | None = None
    findings: list[str] = field(default_factory=list)
    flops_per_step: dict[str, float] = field(default_factory=dict)


class MonitorFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.live = path / ".live"
        self.captures = path / "captures"

    def log(self, rank: int, older: bool = False) -> Path:
        return self.path / f"rank{rank}{'.older' if older else ''}{LOG_SUFFIX}"

    def of_rank(self, rank: int, what: str) -> Path:
        return self.live / f"rank{rank}.{what}"

    def status(self, rank: int) -> RankStatus | None:
        found = RankStatus.read(self.of_rank(rank, "status"))
        return found if found and found.rank == rank else None

    def request(self, number: int) -> Path:
        return self.live / f"request{number}.json"

    def incident(self, incident: Incident) -> Path:
        return self.live / f"incident-{incident.kind}-{incident.ranks[0]}-{incident.step}.json"

    @property
    def exit(self) -> Path:
        """Where the launcher records that the job's command failed."""
        return self.live / "exit.json"

    def report(self, request: CaptureRequest, suffix: str = ".json") -> Path:
        return self.captures / f"{request.name}{suffix}"

    def skip_mark(self, request: CaptureRequest, rank: int) -> Path:
        """Where a rank says why it has no trace."""
        return self.captures / request.name / f".rank{rank}.{SKIPPED}"

    def skip_reasons(self, request: CaptureRequest) -> list[str]:
        marks = (self.captures / request.name).glob(f".rank*.{SKIPPED}")
        return [mark.read_text("utf-8", "replace") for mark in marks]

    def traced_ranks(self, request: CaptureRequest) -> list[int]:
        suffixes = "|".join(map(re.escape, (TORCH_SUFFIX, JAX_SUFFIX)))
        return _numbered_files(self.captures / request.name, rf"rank(\d{{1,9}})(?:{suffixes})")

    def awaited_ranks(self, request: CaptureRequest, world_size: int) -> set[int]:
        """The ranks of a capture that have stored neither a trace nor a reason for having none."""
        skipped = _numbered_files(self.captures / request.name, rf"\.rank(\d{{1,9}})\.{SKIPPED}")
        return set(filter(request.wants, range(world_size))) - {
            *self.traced_ranks(request),
            *skipped,
        }

    def ranks(self) -> list[int]:
        return _numbered_files(self.live, r"rank(\d{1,9})\.status")

    def requests(self) -> list[CaptureRequest]:
        paths = map(self.request, _numbered_files(self.live, r"request(\d{1,9})\.json"))
        return [request for path in paths if (request := CaptureRequest.read(path))]

    def next_number(self) -> int:
        taken = _numbered_files(self.live, r"request(\d{1,9})\.json")
        return max([0, *taken, *_numbered_files(self.captures, r"(\d{1,9})-\w+")]) + 1


def open_nonblocking(path: Path) -> IO[bytes]:
    """Opens a file for reading, without blocking if it turns out to be a pipe."""
    return os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)), "rb")


def _numbered_files(folder: Path, pattern: str) -> list[int]:
    try:
        names = [path.name for path in folder.iterdir()]
    except OSError:
        return []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(pattern, name)))


def _has_type(value: object, type_: Any) -> bool:
    origin = get_origin(type_)
    inner = get_args(type_)
    if origin is UnionType:
        return any(_has_type(value, each) for each in inner)
    if origin:
        items = value.values() if isinstance(value, dict) else value
        return type(value) is origin and all(_has_type(item, inner[-1]) for item in items)  # type: ignore[attr-defined]
    if type(value) is int:
        return type_ in (int, float) and abs(value) < 2**80
    return type(value) is type_ and (not isinstance(value, float) or abs(value) < 2**80)
