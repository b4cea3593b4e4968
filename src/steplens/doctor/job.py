"""What a check works with: a framework's devices, and the other ranks."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from steplens.doctor.results import name_ranks

Work = Callable[[], Any]
"""Launches work on a device, and returns what `Backend.wait` takes."""
_LATE_RANK_SECONDS = 0.05
_MAX_LATE_RANKS = 20
_MIN_SILENCE_SECONDS = 5
_FAREWELL_SECONDS = 5


class JobDevice(NamedTuple):
    id: int
    """Its number in a `Mesh`."""
    rank: int
    host: str
    name: str
    """Its name on its host, such as `cuda:3`."""
    product: str
    serial: str | None
    """What tells it from any other device of its host, if that is known."""

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.name} on {self.host})"


class Backend(Protocol):
    """A framework that has joined the job."""

    framework: str
    rank: int
    world_size: int
    device_type: str
    devices: list[JobDevice]
    """This process's own."""
    precision: str
    """The type that `matmul` multiplies in."""

    def settings(self) -> dict[str, str]: ...
    def put(self, key: str, text: str) -> None: ...
    def get(self, key: str, seconds: float) -> str | None:
        """Waits for a key of the job's store. None if it does not come."""

    def wait(self, result: Any) -> None: ...
    def matmul(self, device: JobDevice, side: int) -> Work: ...
    def copy(self, device: JobDevice, size_bytes: int) -> Work:
        """Reads this many bytes of the device's memory, and writes as many."""

    def exchange(self, first: JobDevice, second: JobDevice, size_bytes: int) -> Work:
        """Sends this many bytes each way. The ranks of both devices call it."""

    def training_step(self, side: int, repeats: int, has_collective: bool = False) -> Work:
        """A step that is found without marking, with `repeats` products and their gradients."""

    def forbidding_syncs(self) -> AbstractContextManager[None]:
        """Inside it, waiting for the device is an error, where the framework can tell."""

    def capture_graph(self, seconds: float) -> bool:
        """Takes this long to capture a CUDA graph. True if it then replays correctly."""

    def to_tensor(self, array: Any) -> Any: ...
    def to_numpy(self, shard: Any) -> Any: ...


class PeerFailedError(Exception):
    """The first error with which ranks left the current check. Later ones mostly follow from it."""

    def __init__(self, errors: dict[int, tuple[float, str]]) -> None:
        super().__init__(first := min(errors.values())[1])
        self.ranks = [rank for rank, (_, text) in errors.items() if text == first]


class PeerSilentError(Exception):
    def __init__(self, ranks: list[int], waited_seconds: float) -> None:
        # A rank that had only a moment to answer is not at fault.
        self.ranks = ranks if waited_seconds >= _MIN_SILENCE_SECONDS else []
        silence = f"No answer came from {name_ranks(ranks)} in {waited_seconds:.0f} s"
        super().__init__(silence if self.ranks else "Time ran out")


@dataclass
class DoctorJob:
    backend: Backend
    deadline: float
    """When waiting for other ranks ends, as `time.time` gives it."""
    scratch: Path
    """A local folder of this rank's own."""
    shared: Path
    """A folder that rank 0 makes, and all ranks should see."""
    is_shared: bool = False
    devices: list[JobDevice] = field(default_factory=list)
    """Those of all ranks, in the order of their ids."""
    rates: dict[str, list[list[float]]] = field(default_factory=dict)
    """By kind, for each of `devices`, its rate in each round."""
    _gathers: int = 0

    @property
    def is_cpu(self) -> bool:
        return self.backend.device_type == "cpu"

    def gather(self, value: Any = None, error: tuple[float, str] | None = None) -> list[Any]:
        """Every rank's value, through the store and not the devices' links.

        A rank that has failed gives the time and text of its `error` once, which ends the check
        on all of them.
        """
        started = time.time()
        answers = [[value, error]]
        if self.backend.world_size > 1:
            answers = self._exchange(json.dumps(answers[0]))
        if silent := [rank for rank, answer in enumerate(answers) if answer is None]:
            raise PeerSilentError(silent, time.time() - started)
        if errors := {rank: error for rank, (_, error) in enumerate(answers) if error}:
            raise PeerFailedError(errors)
        return [value for value, _ in answers]

    def leave(self) -> None:
        """Rank 0 may hold the store, so it leaves last."""
        with suppress(RuntimeError):
            if self.backend.rank:
                self.backend.put(f"doctor/left/{self.backend.rank}", "left")
            elif self.backend.world_size > 1:
                self._collect("doctor/left", time.time() + _FAREWELL_SECONDS)

    def _exchange(self, text: str) -> Any:
        self._gathers += 1
        key = f"doctor/{self._gathers}"
        if self.backend.rank == 0:
            texts = [text, *self._collect(key, self.deadline - 1)]
            joined: str | None = f"[{','.join(each or 'null' for each in texts)}]"
            self.backend.put(f"{key}/all", str(joined))
        else:
            self.backend.put(f"{key}/{self.backend.rank}", text)
            joined = self.backend.get(f"{key}/all", max(self.deadline - time.time(), 1))
        return json.loads(joined or "[null]")

    def _collect(self, key: str, deadline: float) -> list[str | None]:
        """The text of each rank but 0, or None for one that is late."""
        texts: list[str | None] = []
        late = 0
        for rank in range(1, self.backend.world_size):
            seconds = max(deadline - time.time(), _LATE_RANK_SECONDS)
            is_hopeless = late >= _MAX_LATE_RANKS
            texts.append(None if is_hopeless else self.backend.get(f"{key}/{rank}", seconds))
            late += texts[-1] is None
        return texts


def time_calls(backend: Backend, work: Work, calls: int) -> float:
    """The seconds of one call, from several in a row. The device must be idle at first."""
    started = time.perf_counter()
    for _ in range(calls):
        result = work()
    backend.wait(result)
    return (time.perf_counter() - started) / calls
