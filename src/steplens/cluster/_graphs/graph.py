"""The ops and tensors of one step, whatever it was captured from, and its peak memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from steplens.core.errors import LimitError
from steplens.core.notes import Note, Notes
from steplens.costs.ops import VIEW, Kernel

MAIN_STREAM = 0
MAX_OPS = 2_000_000


class OpNode(NamedTuple):
    kernel: Kernel
    phase: str
    rank: int
    stream: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    after: tuple[int, ...]
    """The ops that must end first. `reads` and `writes` are indices into the graph's blocks."""


@dataclass(slots=True)
class MemoryBlock:
    """The memory of a tensor and of its views."""

    shape: tuple[int, ...] | None
    dtype: str | None
    bytes: int
    role: str
    rank: int = 0
    made_by: int | None = None
    """The index of the op that allocates it, or None if it exists before the step."""
    freed_after: int | None = None
    """The index of the last op before it is freed, or None if it outlives the step."""


class OpSpan(NamedTuple):
    """When an op is on the host and on the device, in nanoseconds from the start of the step."""

    called: int
    returned: int
    start: int
    end: int


@dataclass
class OpGraph:
    """The ops of a step, in the order in which each rank launches them."""

    nodes: list[OpNode] = field(default_factory=list)
    blocks: list[MemoryBlock] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    devices: int = 1
    """The number of ranks. One that has no ops of its own acts like the nearest lower one."""
    is_compiled: bool = False
    _last_writer: dict[int, int] = field(default_factory=dict)
    _last_readers: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """For each block, its last reader on each stream since it was written."""

    @property
    def ranks(self) -> list[int]:
        return sorted({node.rank for node in self.nodes})

    def add_block(self, block: MemoryBlock) -> int:
        self.blocks.append(block)
        return len(self.blocks) - 1

    def add(
        self,
        kernel: Kernel,
        phase: str,
        reads: Iterable[int] = (),
        writes: Iterable[int] = (),
        *,
        rank: int = 0,
        stream: int = MAIN_STREAM,
        after: Iterable[int] = (),
    ) -> int:
        """Append an op and return its index.

        Beside `after`, it follows whatever last wrote its tensors or still reads what it writes.
        """
        index = len(self.nodes)
        reads = tuple(reads)
        writes = tuple(writes)
        before = set(after)
        check_op_count(index)
        if kernel.kind != VIEW:
            before.update(self._last_writer[b] for b in (*reads, *writes) if b in self._last_writer)
            for block in reads:
                self._last_readers[block][stream] = index
            for block in writes:
                before.update(self._last_readers.pop(block, {}).values())
                self._last_writer[block] = index
        waits = tuple(sorted(before - {index}))
        self.nodes.append(OpNode(kernel, phase, rank, stream, reads, writes, waits))
        return index


def check_op_count(ops: int) -> None:
    if ops > MAX_OPS:
        raise LimitError(
            f"the step has more than {MAX_OPS:,} ops; use fewer micro-batches or layers"
        )


@dataclass(frozen=True)
class LiveTensor:
    """A tensor that is alive at the peak of a device's memory."""

    op: str | None
    """The op that made it, or None if it existed before the step."""
    role: str
    shape: tuple[int, ...] | None
    dtype: str | None
    bytes: int
    allocated_ns: int | None
    freed_ns: int | None
    """This and `allocated_ns` count from the start of the step, and are None outside it."""


@dataclass(frozen=True)
class PeakMemory:
    peak_bytes: int | None
    """None for a device that the step does not use, or whose memory is not known."""
    live: tuple[LiveTensor, ...] = ()
    """The tensors at the peak, largest first. They add up to it."""
    fits: bool | None = None
    notes: tuple[Note, ...] = ()


def op_label(graph: OpGraph, index: int) -> str:
    return f"{graph.nodes[index].kernel.name}#{index}"


def live_at_peak(graph: OpGraph, rank: int, spans: Sequence[OpSpan]) -> tuple[LiveTensor, ...]:
    """List a rank's tensors at its peak. As in a caching allocator, the host's order decides."""
    last = len(graph.nodes) - 1
    blocks = [block for block in graph.blocks if block.rank == rank and block.bytes]

    def lifetime(block: MemoryBlock) -> tuple[int, int]:
        return block.made_by or 0, last if block.freed_after is None else block.freed_after

    changes = np.zeros(last + 2, np.int64)
    for block in blocks:
        first, final = lifetime(block)
        changes[first] += block.bytes
        changes[final + 1] -= block.bytes
    scratch = [node.kernel.scratch_bytes if node.rank == rank else 0 for node in graph.nodes]
    peak = int((np.cumsum(changes)[:-1] + scratch).argmax())
    alive = [block for block in blocks if lifetime(block)[0] <= peak <= lifetime(block)[1]]
    if scratch[peak]:
        alive.append(MemoryBlock(None, None, scratch[peak], "temporary", rank, peak, peak))
    return tuple(
        LiveTensor(
            None if block.made_by is None else op_label(graph, block.made_by),
            *(block.role, block.shape, block.dtype, block.bytes),
            None if block.made_by is None else spans[block.made_by].called,
            None if block.freed_after is None else spans[block.freed_after].returned,
        )
        for block in sorted(alive, key=lambda block: -block.bytes)
    )
