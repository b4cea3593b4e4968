"""A capture's events as VisualDL sees them: in its types, on its clock, in one tree a thread."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, take_or
from steplens.core.lazy import use_native
from steplens.core.trees import nearest_ancestor, subtree_sums
from steplens.core.units import DAY, US
from steplens.readers.chrome.values import values_among
from steplens.readers.chrome.vocabulary import Key
from steplens.store.capture import Tables
from steplens.store.nesting import native_parents, portable_parents
from steplens.store.schema import ArgValues, Events, Kind


class Type(IntEnum):
    """Paddle's categories, under their own names. Those up to `CudaRuntime` are host spans."""

    ProfileStep = 0
    Dataloader = 1
    Forward = 2
    Backward = 3
    Optimization = 4
    Operator = 5
    OperatorInner = 6
    PythonOp = 7
    PythonUserDefined = 8
    UserDefined = 9
    Communication = 10
    CudaRuntime = 11
    Kernel = 12
    Memcpy = 13
    Memset = 14
    Ignored = 15


_TYPE_OF_KIND = {
    Kind.STEP: Type.ProfileStep,
    Kind.LOADER: Type.Dataloader,
    Kind.ANNOTATION: Type.PythonUserDefined,
    Kind.SPAN: Type.UserDefined,
    Kind.OP: Type.Operator,
    Kind.HOST_COLLECTIVE: Type.Communication,
    Kind.LAUNCH: Type.CudaRuntime,
    Kind.RUNTIME: Type.CudaRuntime,
    Kind.KERNEL: Type.Kernel,
    Kind.COLLECTIVE: Type.Kernel,
    Kind.COPY: Type.Memcpy,
    Kind.MEMSET: Type.Memset,
}


@dataclass(frozen=True)
class Tree:
    events: Events
    """Row for row the capture's. A parent is always a host span, and never a runtime call."""
    type: Ints

    def rows(self, *types: Type) -> Ints:
        return np.flatnonzero(np.isin(self.type, types))

    @property
    def is_span(self) -> Flags:
        return self.type < Type.CudaRuntime

    @property
    def is_work(self) -> Flags:
        return _is_work(self.type)

    @cached_property
    def gpu_ns(self) -> Ints:
        """The plain sum of the device work beneath each event."""
        return subtree_sums(self.events.parent, np.where(self.is_work, self.events.duration_ns, 0))

    def visited(self, rows: Ints) -> Ints:
        """Host spans depth first, with a parent first and then its latest child."""
        return rows[np.lexsort((-self.events.spans(rows)[1], self.events.track[rows]))]


def _is_work(types: Ints) -> Flags:
    return (types >= Type.Kernel) & (types <= Type.Memset)


def tree_of_kinds(events: Events) -> Tree:
    types = np.array([_TYPE_OF_KIND.get(kind, Type.Ignored) for kind in Kind], np.uint8)
    type_ = types[events.kind]
    parent = nearest_ancestor(events.parent, type_ < Type.CudaRuntime, events.parent)
    return Tree(replace(events, parent=parent), type_)


def tree_of_paddle(tables: Tables, origin_ns: int, is_json: bool) -> Tree:
    """Nests again, since our own tree keeps a `Forward` range apart, as a module."""
    events = tables.events
    type_ = events.category.map(
        lambda name: Type.__members__.get(name, Type.Ignored), np.uint8, Type.Ignored
    )
    is_work = _is_work(type_)
    on_host = type_ <= Type.CudaRuntime
    type_[is_work & (events.launch < 0)] = Type.Ignored
    host = np.flatnonzero(on_host)
    if len(host):
        first_ns = int(events.start_ns[host].min())
        events = replace(events, start_ns=events.start_ns - first_ns)
        if is_json:
            events = _as_in_the_text(events, tables.arg_values, origin_ns + first_ns)
    parent = np.full(len(events), NONE, np.int32)
    parents = native_parents if use_native() else portable_parents
    # A span is a child of whatever is open at its start, however much later it ends.
    parent[host] = take_or(host, parents(events.track[host], *events.spans(host), DAY))
    parent[is_work] = events.launch[is_work]
    return Tree(
        replace(events, parent=nearest_ancestor(parent, type_ < Type.CudaRuntime, parent)), type_
    )


def _as_in_the_text(events: Events, values: ArgValues, origin_ns: int) -> Events:
    """VisualDL goes by the `start_time` and `end_time` arguments, where we trust `dur`."""
    start = events.start_ns
    length = events.duration_ns.copy()
    rows, stated = values_among(values, np.ones(len(events), bool), Key.RECORDED_DURATION)
    is_rounding = (stated >= 0) & (np.abs(stated - length[rows]) < US)
    length[rows[is_rounding]] = stated[is_rounding]
    # Memory records have whole microseconds only, and count from the first event's whole one.
    is_point = events.kind >= Kind.ALLOCATION
    end = _through_a_float(start + length)
    start = np.where(is_point, start + origin_ns % US, _through_a_float(start))
    return replace(events, start_ns=start, duration_ns=np.where(is_point, 0, end - start))


def _through_a_float(times: Ints) -> Ints:
    """VisualDL reads microseconds as floats and truncates, which can lose a nanosecond."""
    return (times / US * US).astype(np.int64)
