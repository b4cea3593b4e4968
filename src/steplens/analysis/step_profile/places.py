"""Says where in the program each event belongs: its module, caller, op and kernel."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.analysis.stacks import paths
from steplens.analysis.step_profile.model import Part, Place
from steplens.analysis.step_profile.names import (
    is_generated,
    module_type,
    split_scope,
    stable_kernel,
    stable_name,
)
from steplens.core.arrays import NONE, Flags, Ints, find, follow, group_ids, ordinals, renumbering
from steplens.core.trees import nearest, outermost
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import (
    BACKWARD_LINK,
    DEVICE_WORK,
    NAMED_SPANS,
    RUNTIME_CALLS,
    Events,
    Kind,
    Phase,
    among,
)

_NODE = re.compile(r"^autograd::engine::evaluate_function|^\w+Backward\d*$")
_LIBRARY_OP = re.compile(r"^(?!autograd::|torch::autograd)\w+::")
_COMPILED = re.compile(r"Torch-Compiled Region|CompiledF(unction|xGraph)|^TorchDynamo")
_PARTS = list(Part)


@dataclass(frozen=True)
class Places:
    """For some host spans and device work, in the table's order, with all their ancestors."""

    tables: Tables
    rows: Ints
    on_host: bool

    @property
    def events(self) -> Events:
        return self.tables.events

    @cached_property
    def kind(self) -> Ints:
        return self.events.kind[self.rows]

    @cached_property
    def is_work(self) -> Flags:
        return among(self.kind, *DEVICE_WORK)

    @cached_property
    def parent(self) -> Ints:
        """Like every row number below, a position in `rows`."""
        parent = self.events.parent[self.rows]
        parent[self.is_work] = self.events.op_of(self.rows[self.is_work])
        return self.position(parent)

    def position(self, events: Ints) -> Ints:
        return follow(self._position, events)

    @cached_property
    def _position(self) -> Ints:
        return renumbering(self.rows, len(self.events))

    @cached_property
    def _names(self) -> Text:
        return self.events.name.take(self.rows).relabelled(str)

    @cached_property
    def _stable_names(self) -> Text:
        return self._names.relabelled(stable_name)

    def _above(self, wanted: Flags) -> Ints:
        return nearest(self.parent, wanted, np.arange(len(self.rows)))

    @cached_property
    def _loader(self) -> Ints:
        return np.where(self.is_work, NONE, self._above(self.kind == Kind.LOADER))

    @cached_property
    def op(self) -> Ints:
        """The innermost named span. All that a loader does on the host is the loader's."""
        return np.where(
            self._loader >= 0, self._loader, self._above(among(self.kind, *NAMED_SPANS))
        )

    @cached_property
    def _node(self) -> Ints:
        return self._outermost((self.kind == Kind.OP) & self._names.where(_NODE.match))

    def _outermost(self, wanted: Flags) -> Ints:
        return outermost(self.parent, wanted, np.arange(len(self.rows)))

    @cached_property
    def caller(self) -> Ints:
        is_optimizer = (self.kind == Kind.ANNOTATION) & (self._phase == Phase.OPTIMIZER)
        found = self._outermost((self.kind == Kind.OP) & self._names.where(_LIBRARY_OP.match))
        for better in (self._above(is_optimizer), self._node):
            found = np.where(better >= 0, better, found)
        return np.where(self._loader >= 0, NONE, found)

    @cached_property
    def _phase(self) -> Ints:
        return self.events.phase[self.rows]

    @cached_property
    def _forward(self) -> Ints:
        """The forward op whose gradient an event helps to compute."""
        links = self.tables.links
        is_backward = links.kind.where(BACKWARD_LINK.__eq__)
        source, target = (self.position(ends[is_backward]) for ends in (links.source, links.target))
        node = follow(self._node, target)
        return follow(source[node >= 0], find(node[node >= 0], self._node))

    def _modules(self) -> Text:
        events = self.events
        is_module = among(events.kind, Kind.MODULE)
        if not len(modules := np.flatnonzero(is_module)):
            return Text(np.full(len(self.rows), NONE), [])
        spans = np.where(self.is_work, events.origin_of(self.rows), self.rows)
        spans = np.where(self._forward >= 0, self.rows[self._forward], spans)
        position = renumbering(modules, len(events))
        own, parent = (
            follow(position, nearest(events.parent, is_module, frames))
            for frames in (follow(events.frame, spans), events.parent[modules])
        )
        return paths(events.name.take(modules).relabelled(module_type), parent, own, "/")

    def _part(self) -> Ints:
        kind, op_kind = self.kind, follow(self.kind, self.op, Kind.STEP)
        cases = {
            Part.COMMUNICATION: among(kind, Kind.COLLECTIVE, Kind.HOST_COLLECTIVE),
            Part.COPY: among(kind, Kind.COPY, Kind.MEMSET),
            Part.INPUT: ~self.is_work
            & ((self._loader >= 0) | (self._phase == Phase.INPUT) & (op_kind != Kind.OP)),
            Part.COMPUTE: self.is_work | ((kind == Kind.OP) & self.on_host),
        }
        return np.select(
            list(cases.values()), list(map(_PARTS.index, cases)), _PARTS.index(Part.HOST)
        )

    @cached_property
    def is_call(self) -> Flags:
        """An op counts once, however many kernels it launches or wrappers of its name it has."""
        own, names = np.arange(len(self.rows)), self._stable_names.codes
        found = ((self.op == own) & (follow(names, self.parent) != names)) | (self.op < 0)
        launched = np.flatnonzero(self.is_work & ~found)
        found[launched] = ordinals(group_ids(self.op[launched], self.kind[launched])[0]) == 0
        return np.asarray(found | (self.is_work & self.tables.has_stated_op(self.rows)))

    def label(self, rows: Ints) -> Text:
        """What to call each runtime call: by its outermost op, if it has one."""
        caller = follow(self.caller, rows)
        return self._stable_names.take(np.where(caller >= 0, caller, rows))

    @cached_property
    def distinct(self) -> tuple[Ints, list[Place]]:
        """The distinct places, and for each event which it is."""
        tables, names, own = self.tables, self._stable_names, np.arange(len(self.rows))
        is_bare_call = among(self.kind, *RUNTIME_CALLS) & (self.op < 0)
        is_detail = (self.op != own) & ~is_bare_call & (self.kind != Kind.STEP)
        has_stated = self.is_work & tables.has_stated_op(self.rows)
        stated = tables.args.op.take(np.where(has_stated, self.events.args[self.rows], NONE))
        collective = find(tables.collectives.event, self.rows)
        texts = {
            "module": self._modules(),
            "caller": names.take(self.caller),
            "forward": names.take(follow(self.caller, self._forward)),
            "op": names.take(np.where(is_bare_call, own, self.op)),
            "stated": stated.relabelled(stable_name),
            "operation": tables.collectives.operation.take(collective),
            "kernel": self._names.take(np.where(is_detail, own, NONE)).relabelled(stable_kernel),
        }
        is_compiled = self._above(self._names.where(_COMPILED.search)) >= 0
        part = self._part()
        ids, firsts = group_ids(part, self._phase, is_compiled, *(t.codes for t in texts.values()))
        columns = {name: text.take(firsts).tolist() for name, text in texts.items()}
        return ids, [
            _place(
                _PARTS[part[row]],
                self.phase_name(self._phase[row]),
                bool(is_compiled[row]),
                {name: values[at] for name, values in columns.items()},
            )
            for at, row in enumerate(firsts.tolist())
        ]

    def phase_name(self, phase: int) -> str | None:
        return Phase(phase).name.lower() if len(self.tables.phases) else None


def _place(part: Part, phase: str | None, is_compiled: bool, names: dict[str, str | None]) -> Place:
    scope, op = split_scope(names["operation"] or names["stated"] or names["op"])
    return Place(
        part=part,
        phase=phase,
        module=names["module"] or scope,
        caller=None if names["caller"] == names["op"] else names["caller"],
        forward=names["forward"],
        op=op,
        kernel=names["kernel"],
        compiled=is_compiled or is_generated(names["kernel"] or op or ""),
    )
