"""Ties device work to the call, and the op, that launched it."""

import re

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, find, follow
from steplens.core.trees import nearest
from steplens.readers.chrome.values import values_among
from steplens.readers.chrome.vocabulary import Key
from steplens.store.schema import (
    DEVICE_WORK,
    NAMED_SPANS,
    RUNTIME_CALLS,
    ArgValues,
    Events,
    Kind,
    among,
)

_EXTERNAL_IDS = (Key.EXTERNAL_ID, Key.OLD_EXTERNAL_ID)
_MIN_AGREEMENT = 0.9
_GRAPH_CAPTURE = re.compile(r"Stream(Begin|End)Capture")


def link_launches(events: Events, values: ArgValues) -> Ints:
    """Fills in `launch` and `parent` of device work. Gives the launches whose work is lost."""
    is_call = among(events.kind, *RUNTIME_CALLS)
    calls, call_ids = values_among(values, is_call, Key.CORRELATION)
    on_device = among(events.kind, *DEVICE_WORK, Kind.SYNC)
    work, work_ids = values_among(values, on_device, Key.CORRELATION)
    launch = follow(calls, find(call_ids, work_ids))
    events.launch[work] = launch
    events.parent[work] = nearest(events.parent, ~is_call, launch)
    _link_by_external_id(events, values)
    return lost_launches(events)


def lost_launches(events: Events) -> Ints:
    """The launches that should have device work, and have none."""
    # A runtime call and the driver call inside it are one launch, whichever has the kernel.
    launches = events.of_kind(Kind.LAUNCH)
    has_work = np.zeros(len(events) + 1, bool)
    has_work[events.launch.compress(events.launch >= 0)] = True
    has_work[events.parent[launches[has_work[launches]]]] = True
    outermost = ~events.has_parent_of(launches, Kind.LAUNCH)
    bare = launches.compress(outermost & ~has_work[launches])
    return bare.compress(~_is_captured(events, bare)) if len(bare) else bare


def _is_captured(events: Events, launches: Ints) -> Flags:
    """While a graph is captured, a launch on any thread adds a node to it and runs nothing."""
    calls = events.of_kind(Kind.RUNTIME)
    edges = calls[events.name.take(calls).where(_GRAPH_CAPTURE.search)]
    edges = edges[np.argsort(events.start_ns[edges])]
    begins = events.name.take(edges).where(lambda name: "Begin" in name)
    # The trace may start in the middle of a capture.
    is_open_after = np.append(not begins[:1].all(), begins)
    return is_open_after[np.searchsorted(events.start_ns[edges], events.start_ns[launches])]


def _link_by_external_id(events: Events, values: ArgValues) -> None:
    """Finds the op of work whose launch is missing, or is on a thread of another name."""
    is_work = among(events.kind, *DEVICE_WORK)
    if not (events.parent[is_work] < 0).any():
        return
    work, ids = values_among(values, is_work, *_EXTERNAL_IDS)
    if not ((events.parent[work] < 0) & (ids != 0)).any():
        return
    is_span = among(events.kind, Kind.STEP, *NAMED_SPANS)
    spans, span_ids = values_among(values, is_span, *_EXTERNAL_IDS)
    op = follow(spans, find(span_ids, ids))
    op[(ids == 0) | (events.start_ns[op] > events.start_ns[work])] = NONE
    # Some versions put the correlation id here. Trust it only where it agrees with what is known.
    known = events.parent[work] >= 0
    if not known.any() or np.mean(op[known] == events.parent[work[known]]) >= _MIN_AGREEMENT:
        events.parent[work[~known]] = op[~known]
