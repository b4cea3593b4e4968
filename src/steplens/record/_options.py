"""What to record. The launcher hands it to the job's processes in one environment variable."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Self

from steplens.core.errors import SteplensError
from steplens.core.numbers import NumberSet

VARIABLE = "_STEPLENS_RECORD"


@dataclass(frozen=True)
class Options:
    output: str
    steps: int = 5
    warmup: int = 3
    rank: str | None = None
    shapes: bool = True
    stacks: bool = False
    memory: bool = False

    def __post_init__(self) -> None:
        if self.steps < 1 or self.warmup < 1:
            raise SteplensError("the numbers of steps and of warm-up steps must be 1 or more")
        NumberSet.of(self.rank)

    def wants(self, rank: int) -> bool:
        chosen = NumberSet.of(self.rank)
        return chosen is None or rank in chosen

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[VARIABLE]))


def say(message: str) -> None:
    print(f"steplens: {message}", file=sys.stderr, flush=True)


@contextmanager
def harmlessly(what: str) -> Iterator[None]:
    """No failure to record may break the job."""
    try:
        yield
    except Exception as error:
        say(f"could not {what} ({type(error).__name__}: {error}); the job carries on")
