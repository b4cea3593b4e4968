"""Finds the `Site` of each event: its part of the step, phase, module, caller, op and kernel."""

from functools import cached_property

import numpy as np

from steplens.analysis.spans import node_paths
from steplens.analysis.step_profile.model import Site, StepPart
from steplens.core.arrays import (
    NONE,
    Flags,
    Ints,
    group_ids,
    group_ordinals,
    index_of,
    renumbering,
    take_or,
)
from steplens.core.trees import nearest_ancestor, outermost_ancestor
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import (
    BACKWARD_LINK,
    DEVICE_WORK,
    NAMED_SPANS,
    RUNTIME_CALLS,
    Kind,
    Phase,
    among,
)
from steplens.taxonomy.stable_names import (
    is_generated,
    module_type,
    split_scope,
    stable_kernel,
    stable_name,
)
from steplens.taxonomy.tags import Tag

_PARTS = list(StepPart)


class EventSites:
    """The sites of some host spans and device work.

    `rows` are sorted events that include all their own ancestors. Every column here has a value
    for each of them, and refers to another of them by its position in `rows`.
    """

    def __init__(self, tables: Tables, rows: Ints, on_host: bool) -> None:
        self.tables = tables
        self.events = events = tables.events
        self.rows = rows
        self.on_host = on_host
        self.kind = events.kind[rows]
        self.is_work = among(self.kind, *DEVICE_WORK)
        self._phase = events.phase[rows]
        self._positions = renumbering(rows, len(events))
        self._names = events.name.take(rows).pruned()
        self._stable_names = self._names.map_text(stable_name)
        parent = events.parent[rows]
        parent[self.is_work] = events.op_of(rows[self.is_work])
        self.parent = self.position(parent)
        self._loader = np.where(self.is_work, NONE, self._nearest(self.kind == Kind.LOADER))
        self._autograd_node = self._outermost_op(Tag.BACKWARD_NODE)

    def position(self, events: Ints) -> Ints:
        return take_or(self._positions, events)

    def _nearest(self, wanted: Flags) -> Ints:
        return nearest_ancestor(self.parent, wanted, np.arange(len(self.rows)))

    def _outermost_op(self, tag: Tag) -> Ints:
        wanted = (self.kind == Kind.OP) & self.events.has_tag(self.rows, tag)
        return outermost_ancestor(self.parent, wanted, np.arange(len(self.rows)))

    @cached_property
    def op(self) -> Ints:
        """The innermost named span. All that a loader does on the host belongs to the loader."""
        named = self._nearest(among(self.kind, *NAMED_SPANS))
        return np.where(self._loader >= 0, self._loader, named)

    @cached_property
    def _caller(self) -> Ints:
        """The enclosing autograd node, or else the optimizer, or else the outermost library op."""
        is_optimizer = (self.kind == Kind.ANNOTATION) & (self._phase == Phase.OPTIMIZER)
        found = self._outermost_op(Tag.LIBRARY_CALL)
        for better in (self._nearest(is_optimizer), self._autograd_node):
            found = np.where(better >= 0, better, found)
        return np.where(self._loader >= 0, NONE, found)

    @cached_property
    def _forward(self) -> Ints:
        """The forward op whose gradient an event helps to compute."""
        links = self.tables.links
        is_backward = links.kind.is_in(BACKWARD_LINK)
        source, target = (self.position(ends[is_backward]) for ends in (links.source, links.target))
        node = take_or(self._autograd_node, target)
        return take_or(source[node >= 0], index_of(node[node >= 0], self._autograd_node))

    def _modules(self) -> Text:
        """The path of module types around each event. Backward takes that of its forward op."""
        events = self.events
        is_module = among(events.kind, Kind.MODULE)
        if not len(modules := np.flatnonzero(is_module)):
            return Text(np.full(len(self.rows), NONE), [])
        spans = np.where(self.is_work, events.origin_of(self.rows), self.rows)
        spans = np.where(self._forward >= 0, self.rows[self._forward], spans)
        position = renumbering(modules, len(events))
        own, parent = (
            take_or(position, nearest_ancestor(events.parent, is_module, frames))
            for frames in (take_or(events.frame, spans), events.parent[modules])
        )
        return node_paths(events.name.take(modules).map_text(module_type), parent, own, "/")

    def _parts(self) -> Ints:
        """Each event's `StepPart`, as a position in `_PARTS`."""
        is_in_op = take_or(self.kind, self.op, Kind.STEP) == Kind.OP
        loads = (self._loader >= 0) | ((self._phase == Phase.INPUT) & ~is_in_op)
        cases = {
            StepPart.COMMUNICATION: among(self.kind, Kind.COLLECTIVE, Kind.HOST_COLLECTIVE),
            StepPart.COPY: among(self.kind, Kind.COPY, Kind.MEMSET),
            StepPart.INPUT: ~self.is_work & loads,
            StepPart.COMPUTE: self.is_work | ((self.kind == Kind.OP) & self.on_host),
        }
        codes = list(map(_PARTS.index, cases))
        return np.select(list(cases.values()), codes, _PARTS.index(StepPart.HOST))

    @cached_property
    def is_call(self) -> Flags:
        """True once per call of an op, however many kernels or wrappers of its own name it has."""
        names = self._stable_names.codes
        is_op = self.op == np.arange(len(self.rows))
        found = (is_op & (take_or(names, self.parent) != names)) | (self.op < 0)
        launched = np.flatnonzero(self.is_work & ~found)
        found[launched] = group_ordinals(group_ids(self.op[launched], self.kind[launched])[0]) == 0
        return np.asarray(found | (self.is_work & self.tables.has_stated_op(self.rows)))

    def call_names(self, calls: Ints) -> Text:
        """For these events, which are runtime calls, the name of their caller or else their own."""
        own = self.position(calls)
        caller = take_or(self._caller, own)
        return self._stable_names.take(np.where(caller >= 0, caller, own))

    @cached_property
    def distinct(self) -> tuple[Ints, list[Site]]:
        """The position of each event's site in a list of the distinct sites, and that list."""
        tables = self.tables
        names = self._stable_names
        own = np.arange(len(self.rows))
        is_bare_call = among(self.kind, *RUNTIME_CALLS) & (self.op < 0)
        is_kernel = (self.op != own) & ~is_bare_call & (self.kind != Kind.STEP)
        has_stated = self.is_work & tables.has_stated_op(self.rows)
        stated = tables.args.op.take(np.where(has_stated, self.events.args[self.rows], NONE))
        texts = [
            self._modules(),
            names.take(self._caller),
            names.take(take_or(self._caller, self._forward)),
            names.take(np.where(is_bare_call, own, self.op)),
            stated.map_text(stable_name),
            tables.collectives.operation.take(index_of(tables.collectives.event, self.rows)),
            self._names.take(np.where(is_kernel, own, NONE)).map_text(stable_kernel),
        ]
        in_compiled = self._nearest(self.events.has_tag(self.rows, Tag.COMPILED_CODE)) >= 0
        part = self._parts()
        ids, firsts = group_ids(part, self._phase, in_compiled, *(text.codes for text in texts))
        sites = []
        for row in firsts.tolist():
            module, caller, forward, span, stated_op, collective, kernel = (t[row] for t in texts)
            scope, op = split_scope(collective or stated_op or span)
            site = Site(
                part=_PARTS[part[row]],
                phase=self.phase_name(self._phase[row]),
                module=module or scope,
                caller=None if caller == span else caller,
                forward=forward,
                op=op,
                kernel=kernel,
                compiled=bool(in_compiled[row]) or is_generated(kernel or op or ""),
            )
            sites.append(site)
        return ids, sites

    def phase_name(self, phase: int) -> str | None:
        return Phase(phase).name.lower() if len(self.tables.phases) else None
