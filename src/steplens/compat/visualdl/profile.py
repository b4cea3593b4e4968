"""One worker's span, with what several routes need worked out once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from steplens.compat.visualdl.stages import Stage, Stages, stages_of_phases, stages_of_ranges
from steplens.compat.visualdl.tree import Tree, Type, tree_of_kinds, tree_of_paddle
from steplens.core.arrays import Ints, split_by
from steplens.core.intervals import Intervals
from steplens.readers.paddle import proto, text
from steplens.readers.paddle.window import window_of
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT
from steplens.store.dataset import Part

VIEWS = ("Overview", "Operator", "GPU Kernel", "Distributed", "Trace", "Memory")
CPU_TYPES = (
    *(Type.Operator, Type.CudaRuntime, Type.PythonUserDefined),
    *(Type.OperatorInner, Type.Communication, Type.PythonOp),
)
GPU_TYPES = (Type.Kernel, Type.Memcpy, Type.Memset)


@dataclass(frozen=True)
class TypeTime:
    calls: int
    time_ns: int
    """The length of their union."""


class Profile:
    def __init__(self, part: Part) -> None:
        self.info = part.info
        self.tables = part.stored.load()
        self.is_paddle = part.info.format in (text.FORMAT, proto.FORMAT)

    @cached_property
    def window(self) -> dict[str, Any]:
        return window_of(self.tables.args) if self.is_paddle else {}

    @cached_property
    def tree(self) -> Tree:
        if not self.is_paddle:
            return tree_of_kinds(self.tables.events)
        is_json = self.info.format == text.FORMAT
        return tree_of_paddle(self.tables, self.info.origin_ns, is_json)

    @property
    def has_paddle_steps(self) -> bool:
        return self.is_paddle and bool((self.tree.type == Type.ProfileStep).any())

    @cached_property
    def stages(self) -> Stages:
        if self.has_paddle_steps:
            return stages_of_ranges(self.tree)
        return stages_of_phases(self.tree, self.tables, self.info.format.startswith("xplane"))

    @cached_property
    def has_gpu(self) -> bool:
        return bool(self.tree.is_work.any())

    @cached_property
    def kernels(self) -> Ints:
        return self.tree.rows(Type.Kernel)

    @cached_property
    def compiled_work(self) -> Ints:
        """Work that names its own op, which never ran on the host."""
        work = np.flatnonzero(self.tree.is_work)
        return work[self.tables.has_stated_op(work)]

    @cached_property
    def is_distributed(self) -> bool:
        """Paddle's runs are so only on a GPU. Others may communicate between hosts alone."""
        has_collectives = bool((self.tree.type == Type.Communication).any())
        return self.has_gpu or (has_collectives and self._is_timeline and not self.is_paddle)

    @property
    def _is_timeline(self) -> bool:
        return self.info.format not in (MEMORY_SNAPSHOT, FLIGHT_RECORD)

    def views(self) -> list[str]:
        offered = (
            Stage.Forward in self.stages.ranges if self.has_paddle_steps else self._is_timeline,
            len(self.tree.rows(Type.Operator)) or len(self.compiled_work),
            len(self.kernels),
            self.is_distributed,
            True,
            len(self.tables.allocations),
        )
        return [view for view, has_data in zip(VIEWS, offered, strict=True) if has_data]

    def covered(self, rows: Ints) -> Intervals:
        return Intervals.covering(*self.tree.events.spans(rows))

    @cached_property
    def type_times(self) -> dict[Type, dict[Stage, TypeTime]]:
        """Only the types that occur, and of each the stages in which it does."""
        found = {}
        stage = self.stages.stage
        for type_ in (*CPU_TYPES, *GPU_TYPES):
            if len(rows := np.flatnonzero((self.tree.type == type_) & (stage >= 0))):
                found[type_] = {
                    Stage(stage[own[0]]): TypeTime(len(own), self.covered(own).length)
                    for own in split_by(rows, stage[rows])
                }
        return found

    def type_ns(self, type_: Type, stage: Stage | None = None) -> int:
        """In one stage, or summed over all."""
        times = self.type_times.get(type_, {})
        return sum(own.time_ns for each, own in times.items() if stage in (None, each))

    @cached_property
    def kernel_ns(self) -> Ints:
        """By stage and step, how long any kernel ran."""
        step = self.stages.step
        stage = self.stages.stage
        times = np.zeros((len(Stage), len(self.stages.numbers)), np.int64)
        rows = self.kernels[step[self.kernels] >= 0]
        for own in split_by(rows, step[rows] * len(Stage) + stage[rows]):
            times[stage[own[0]], step[own[0]]] = self.covered(own).length
        return times
