"""What `steplens record` hands to the job's processes, and the file that they write back."""

import json
import os
from dataclasses import asdict

from steplens.core.errors import SteplensError
from steplens.core.numbers import NumberSet
from steplens.core.records import dataclass
from steplens.core.versions import Self

SUFFIX = ".recording.json"
VERSION = 1
VARIABLE = "_STEPLENS_RECORD"
TIMES = ("unprofiled_step_ns", "profiled_step_ns", "export_ns")
GC_ANNOTATION = "Python GC"


@dataclass(frozen=True)
class RecordOptions:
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
