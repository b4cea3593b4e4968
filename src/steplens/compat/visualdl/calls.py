"""Calls of operators and other spans, and their totals by name."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np

from steplens.compat.visualdl.figures import Grouping, Json, Tally, Unit
from steplens.compat.visualdl.profile import Profile
from steplens.compat.visualdl.tree import Tree, Type
from steplens.core.arrays import Flags, Ints, renumbering, take_or
from steplens.store.args import decode_args, input_shapes
from steplens.store.columns import Text


@dataclass(frozen=True)
class Total:
    name: str
    first: int
    """The position of its first call."""
    cpu: Tally
    gpu: Tally
    parts: tuple["Total", ...] = ()

    def on(self, gpu: bool) -> Tally:
        return self.gpu if gpu else self.cpu

    def row(self, unit: Unit, cpu_whole_ns: int, gpu_whole_ns: int | None) -> Json:
        row = {"name": self.name, "calls": self.cpu.calls}
        row |= self.cpu.cells(unit, cpu_whole_ns, "cpu_")
        return row if gpu_whole_ns is None else row | self.gpu.cells(unit, gpu_whole_ns, "gpu_")


@dataclass(frozen=True)
class Calls:
    event: Ints
    name: Text
    cpu_ns: Ints
    gpu_ns: Ints

    @classmethod
    def of(cls, tree: Tree, rows: Ints) -> Self:
        events = tree.events
        return cls(rows, events.name.take(rows), events.duration_ns[rows], tree.gpu_ns[rows])

    def take(self, chosen: Flags) -> Self:
        at = np.flatnonzero(chosen)
        return type(self)(self.event[at], self.name.take(at), self.cpu_ns[at], self.gpu_ns[at])

    def wholes(self, has_gpu: bool) -> tuple[int, int | None]:
        return int(self.cpu_ns.sum()), int(self.gpu_ns.sum()) if has_gpu else None

    def totals(self, grouping: Grouping | None = None) -> list[Total]:
        grouping = grouping or Grouping.by(self.name.codes)
        cpu = grouping.tallies(self.cpu_ns)
        gpu = grouping.tallies(self.gpu_ns)
        return [
            Total(self.name[first] or "", first, cpu[group], gpu[group])
            for group, first in enumerate(grouping.first.tolist())
        ]

    def totals_with_parts(self, tree: Tree, is_part: Flags, *keys: Text) -> list[Total]:
        """By name and these keys, each with the totals of those direct children that are parts."""
        grouping = Grouping.by(self.name.codes, *(key.codes for key in keys))
        rows = np.flatnonzero(is_part)
        call = take_or(renumbering(self.event, len(is_part)), tree.events.parent[rows])
        order = np.argsort(call, kind="stable")[np.count_nonzero(call < 0) :]
        children = Calls.of(tree, rows[order])
        owner = grouping.group[call[order]]
        parts = defaultdict(list)
        for part in children.totals(Grouping.by(owner, children.name.codes)):
            parts[int(owner[part.first])].append(part)
        totals = enumerate(self.totals(grouping))
        return [replace(total, parts=tuple(parts[group])) for group, total in totals]


def operator_calls(profile: Profile) -> Calls:
    """In a compiled program, each piece of work is a call of the op that it names."""
    tree = profile.tree
    work = profile.compiled_work
    host = Calls.of(tree, tree.visited(tree.rows(Type.Operator)))
    if not len(work):
        return host
    stated = profile.tables.op_names(work)
    codes = np.append(host.name.codes, stated.codes + len(host.name.values))
    return Calls(
        event=np.append(host.event, work),
        name=Text(codes, [*host.name.values, *stated.values]).compacted(),
        cpu_ns=np.append(host.cpu_ns, np.zeros(len(work), np.int64)),
        gpu_ns=np.append(host.gpu_ns, tree.events.duration_ns[work]),
    )


def shapes_of(profile: Profile, calls: Calls) -> Text:
    """For each call, a JSON list of texts such as `x:[[64, 512]]`; null with no shapes."""
    arguments = profile.tables.args.json.take(profile.tables.events.args[calls.event])
    return arguments.relabelled(_shapes)


def listed_shapes(shapes: str | None) -> list[str]:
    return msgspec.json.decode(shapes or "[]", type=list[str])


def _shapes(text: str) -> str | None:
    args = decode_args(text)
    named: Any = args.get("input_shapes")
    if not isinstance(named, dict):
        # Other frameworks do not name their arguments.
        listed = input_shapes(args)
        inputs = enumerate(listed if isinstance(listed, list) else ())
        named = {position: [shape] for position, shape in inputs if shape}
    texts = [f"{argument}:{shapes}" for argument, shapes in named.items()]
    return msgspec.json.encode(texts).decode() if texts else None
