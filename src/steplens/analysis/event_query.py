"""Finds the events that a row of a table, or a finding, stands for.

A query is a small JSON object that fits in a link. Its first member says what is wanted, and the
others narrow it: `{"op": "aten::mm", "shapes": "[[8,4],[4,2]]"}`. Each kind of query finds its
events the way that its analysis groups them.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import numpy as np

from steplens.analysis.distributed.groups import paired_operations
from steplens.analysis.distributed.job import DistributedJob
from steplens.core.arrays import Flags, Ints
from steplens.core.errors import SteplensError
from steplens.core.numbers import format_numbers
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.store import schema
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import DEVICE_WORK, Kind
from steplens.taxonomy import stable_names
from steplens.taxonomy.kernel_names import short_kernel_name
from steplens.taxonomy.regions import region_name

# A longer value, such as a stack, is written as its start and a digest.
_MAX_VALUE_CHARS = 160
_KEPT_CHARS = 120
_EVENT_LIST = re.compile(r"(-?[0-9]{1,9}):([0-9]{1,9}):([0-9]{1,9}(?:,[0-9]{1,9})*)")
_NO_ROWS: Ints = np.empty(0, np.int64)
_SUBJECTS = {
    "op": "Calls of",
    "kernel": "Calls of",
    "region": "Region",
    "module": "Module",
    "collective": "Collective",
    "rated": "The work of",
    "compared": "Calls of",
    "work": "Calls of",
    "named": "Events called",
    "finding": "Evidence for:",
}
_QUALIFIERS = {
    "shapes": "with shapes {}",
    "stack": "from one stack",
    "launched_by": "launched by {}",
    "of_op": "launched by {}",
    "in_region": "in {}",
    "group": "of group {}",
    "step_kind": "in {} steps",
}


def _abbreviate(text: str) -> str:
    if len(text) <= _MAX_VALUE_CHARS:
        return text
    digest = hashlib.blake2s(text.encode(errors="replace"), digest_size=6).hexdigest()
    return f"{text[:_KEPT_CHARS]}…{digest}"


def query_text(**members: str | None) -> str:
    """The query with these members, in this order. None matches only what lacks a value."""
    short = {name: value and _abbreviate(value) for name, value in members.items()}
    return msgspec.json.encode(short).decode()


@dataclass(frozen=True)
class EventQuery:
    members: dict[str, str | None]

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            members = msgspec.json.decode(text.encode(errors="replace"), type=dict[str, str | None])
        except msgspec.DecodeError:
            members = {}
        is_known = next(iter(members), "") in _SUBJECTS
        if not is_known or ("finding" in members and not cls(members)._event_list):
            raise SteplensError("this link is damaged or cut short; copy it again")
        return cls(members)

    @property
    def subject(self) -> str:
        return next(iter(self.members))

    @property
    def _event_list(self) -> re.Match[str] | None:
        return _EVENT_LIST.fullmatch(self.members.get("events") or "")

    @property
    def evidence(self) -> tuple[int, int, list[int]]:
        """A finding's rank, capture and events, the most telling first."""
        assert self._event_list
        rank, capture, events = self._event_list.groups()
        return int(rank), int(capture), list(map(int, events.split(",")))

    @property
    def title(self) -> str:
        name = self.members[self.subject] or self.members.get("kernel") or "of unknown kind"
        phrases = [
            template.format(value)
            for member, template in _QUALIFIERS.items()
            if (value := self.members.get(member))
        ]
        name = short_kernel_name(name) if self.subject == "kernel" else name
        return " ".join([_SUBJECTS[self.subject], name, *phrases])

    def accepts(self, member: str, value: str | None) -> bool:
        """Whether the query lacks this member, or has it with this value."""
        if member not in self.members:
            return True
        return self.members[member] == (value and _abbreviate(value))

    def flags(self, member: str, values: Text) -> Flags:
        if self.members[member] is None:
            return values.codes < 0
        return values.where(partial(self.accepts, member))

    def narrow(self, rows: Ints, member: str, values_of: Callable[[Ints], Text]) -> Ints:
        """Those of the rows that the member accepts. Their values are found only if it is there."""
        if member not in self.members or not len(rows):
            return rows
        return rows[self.flags(member, values_of(rows))]

    def events_of(self, tables: Tables) -> Ints:
        """The sorted rows of one capture, for any subject but a finding or a collective."""
        rows = _FINDERS[self.subject](self, tables)
        if "in_region" in self.members:
            from steplens.analysis.regions import RegionPaths

            rows = rows[
                RegionPaths(tables.events).is_inside(rows, partial(self.accepts, "in_region"))
            ]
        if "step_kind" in self.members:
            steps = tables.steps.step[self.flags("step_kind", tables.steps.kind)]
            rows = rows[np.isin(tables.events.step[rows], steps)]
        return np.sort(rows)


def collective_events(query: EventQuery, job: DistributedJob) -> list[Ints]:
    """For each capture, the calls of one row of `comm`. Its group may be one that is inferred."""
    groups = Text.of(group.name or None for group in job.groups).take(job.matches.group)
    is_wanted = query.flags("collective", paired_operations(job))
    if "group" in query.members:
        is_wanted &= query.flags("group", groups)
    if "ranks" in query.members:
        members = Text.of(format_numbers(group.ranks) or None for group in job.groups)
        is_wanted &= query.flags("ranks", members.take(job.matches.group))
    own = map(job.rows_of, range(len(job.summaries)))
    return [np.sort(job.calls.event[rows][is_wanted[rows]]) for rows in own]


def _ops(query: EventQuery, tables: Tables) -> Ints:
    from steplens.analysis.totals import calls_of_op

    by = "stack" if "stack" in query.members else "shape" if "shapes" in query.members else "name"
    found = []
    for rows, keys in calls_of_op(tables, by, partial(query.accepts, "op")):
        members = keys.keys() & query.members.keys()
        flags = [query.flags(member, keys[member]) for member in members]
        found.append(rows[np.logical_and.reduce(flags)] if flags else rows)
    return np.unique(np.concatenate([_NO_ROWS, *found]))


def _kernels(query: EventQuery, tables: Tables) -> Ints:
    events = tables.events
    rows = query.narrow(events.of_kind(*DEVICE_WORK), "kernel", events.name.take)
    rows = query.narrow(rows, "launched_by", tables.op_names)
    if (events.kind[rows] == Kind.KERNEL).all():
        rows = query.narrow(rows, "family", tables.kernel_families)
    return rows


def _regions(query: EventQuery, tables: Tables) -> Ints:
    from steplens.analysis.regions import RegionPaths

    return RegionPaths(tables.events).calls(partial(query.accepts, "region"))


def _modules(query: EventQuery, tables: Tables) -> Ints:
    from steplens.analysis.modules import calls_of_module

    return calls_of_module(tables, partial(query.accepts, "module"))


def _rated(query: EventQuery, tables: Tables) -> Ints:
    from steplens.analysis.roofline.table import rated_calls

    found = [
        kernels
        for name, shapes, precision, kernels in rated_calls(tables)
        if query.accepts("rated", name)
        and query.accepts("shapes", shapes)
        and query.accepts("precision", precision)
    ]
    return np.concatenate([_NO_ROWS, *found])


def _compared(query: EventQuery, tables: Tables) -> Ints:
    """A comparison names work without serial numbers or scopes, and at times by the other side."""
    events = tables.events
    wanted = stable_names.without_vendor(query.members["compared"] or "")

    def spellings(name: str) -> Iterator[str]:
        stable = stable_names.stable_name(name)
        for each in (stable, region_name(stable)):
            yield _abbreviate(stable_names.without_vendor(stable_names.split_scope(each)[1] or ""))

    def is_op(name: str) -> bool:
        return wanted in spellings(name)

    work = events.of_kind(*DEVICE_WORK)
    collectives = tables.collectives.event[tables.collectives.operation.where(is_op)]
    of_op = np.union1d(work[tables.op_names(work).where(is_op)], collectives)
    if "kernel" in query.members:
        calls = events.of_kind(*DEVICE_WORK, Kind.HOST_COLLECTIVE)
        kernels = events.with_name(
            calls, lambda name: query.accepts("kernel", stable_names.stable_kernel(name))
        )
        if len(kernels):
            return own if len(own := np.intersect1d(kernels, of_op)) else kernels
    spans = events.with_name(events.of_kind(*schema.HOST_SPANS), is_op)
    return spans if len(spans) else of_op


def _named(query: EventQuery, tables: Tables) -> Ints:
    events = tables.events
    is_drawn = ~events.is_kind(Kind.ALLOCATION, *schema.CAPTURED)
    return np.flatnonzero(query.flags("named", events.name) & is_drawn)


def _work(query: EventQuery, tables: Tables) -> Ints:
    """A part of the drill-down. `work` is only its title, and `named` is a name or else an op."""
    from steplens.analysis.step_work import WorkLabels

    labels = WorkLabels(tables)
    rows = query.narrow(labels.rows, "name", labels.name)
    if "named" in query.members:
        of_op = query.narrow(rows, "named", labels.op)
        rows = of_op if len(of_op) else query.narrow(rows, "named", labels.name)
    return query.narrow(query.narrow(rows, "category", labels.category), "of_op", labels.op)


_FINDERS: dict[str, Callable[[EventQuery, Tables], Ints]] = {
    "op": _ops,
    "kernel": _kernels,
    "region": _regions,
    "module": _modules,
    "rated": _rated,
    "compared": _compared,
    "work": _work,
    "named": _named,
}
