"""What has to happen in one step, whichever framework or file it came from."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steplens.core.errors import LimitError
from steplens.core.notes import Notes

MULTIPLYING = ("matmul", "convolution", "attention", "recurrent")
STREAMING = ("elementwise", "reduction", "normalization", "softmax", "lookup", "optimizer")
COLLECTIVE = "collective"
VIEW = "view"
"""Runs on the host alone."""
SYNC = "sync"
"""The host waits for the device."""
OTHER = "other"
"""Has no model."""

MAIN_STREAM = 0
MAX_OPS = 2_000_000


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]


class Kernel(NamedTuple):
    """All that an op's time depends on. Shapes, types and scalars are as a trace has them."""

    name: str
    kind: str
    shapes: tuple[Any, ...] = ()
    dtypes: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()
    precision: str = "fp32"
    flops: int | None = None
    bytes: int | None = None
    """Read and written; of a collective, its full buffer."""
    sizes: tuple[float, ...] = ()
    """By kind. matmul: batch, m, n, k, and whether each side is transposed. attention: batch,
    heads, key-value heads, queries, keys, width, and whether it is causal. convolution: output
    positions, those of one image, inputs and outputs of a group, window, and stride. recurrent:
    steps, batch, inputs and width. normalization and softmax: the bytes of a row."""
    variant: str = ""
    """Names another code path of the same op."""
    scratch_bytes: int = 0
    operation: str | None = None
    """Of a collective, such as `all_reduce`."""
    group: Group | None = None
    recorded_ns: int | None = None


class Node(NamedTuple):
    kernel: Kernel
    phase: str
    rank: int
    stream: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    after: tuple[int, ...]


@dataclass(slots=True)
class Block:
    """The memory of a tensor and of its views."""

    shape: tuple[int, ...] | None
    dtype: str | None
    bytes: int
    role: str
    rank: int = 0
    made: int | None = None
    """The op that allocates it; None if it is there before the step."""
    freed: int | None = None
    """The last op that runs before it is freed; None if it outlives the step."""


@dataclass
class Graph:
    """Each rank launches its ops in this order, and every op follows all that it waits for."""

    nodes: list[Node] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    devices: int = 1
    """The ranks that are not among the ops do as the nearest lower one does."""
    is_compiled: bool = False
    _writer: dict[int, int] = field(default_factory=dict)
    _readers: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """For each block, its last reader on each stream since it was written."""

    @property
    def ranks(self) -> list[int]:
        return sorted({node.rank for node in self.nodes})

    def block(self, block: Block) -> int:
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
        """The op also follows whatever last wrote its tensors, or still reads what it writes."""
        at, reads, writes, before = len(self.nodes), tuple(reads), tuple(writes), set(after)
        check_size(at)
        if kernel.kind != VIEW:
            before.update(self._writer[b] for b in (*reads, *writes) if b in self._writer)
            for block in reads:
                self._readers[block][stream] = at
            for block in writes:
                before.update(self._readers.pop(block, {}).values())
                self._writer[block] = at
        waits = tuple(sorted(before - {at}))
        self.nodes.append(Node(kernel, phase, rank, stream, reads, writes, waits))
        return at


def check_size(ops: int) -> None:
    if ops > MAX_OPS:
        raise LimitError(
            f"the step has more than {MAX_OPS:,} ops; use fewer micro-batches or layers"
        )
