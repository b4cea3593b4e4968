"""What both scanners make of a run of JSON objects."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from steplens.core.arrays import Ints


@dataclass(frozen=True)
class Batch:
    """A row per object. Texts are raw JSON, unchecked, and listed once each."""

    start: Ints
    """`ts` in nanoseconds, or missing."""
    duration: Ints
    head: Ints
    """Into `heads`, each of which reads `[ph, cat, pid, tid]`."""
    name: Ints
    args: Ints
    """Into `arg_texts`: the arguments that were not lifted, or none."""
    value_row: Ints
    """Lifted integer arguments, as row, position in the list of keys, and value."""
    value_key: Ints
    value: Ints
    heads: list[bytes]
    names: list[bytes]
    arg_texts: list[bytes]

    @classmethod
    def of(cls, columns: Sequence[Ints], texts: Sequence[list[bytes]]) -> Self:
        fields: list[Any] = [*columns, *texts]
        return cls(*fields)


@dataclass
class Scanned:
    """The outcome for one chunk. Offsets count from the chunk's start."""

    batches: list[Batch] = field(default_factory=list)
    stop: int = 0
    """Everything before this was consumed."""
    closed: bool = False
    """The array ended at `stop`."""
    salvaged: int = 0
    skipped_at: list[int] = field(default_factory=list)
