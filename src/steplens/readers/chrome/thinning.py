"""Notices a trace from which some tool has dropped ops."""

import numpy as np

from steplens.core.arrays import distinct
from steplens.core.notes import Notes
from steplens.readers.chrome.values import values_among
from steplens.readers.chrome.vocabulary import Key
from steplens.store.schema import NAMED_SPANS, ArgValues, Events, among

_SAMPLE = 50_000
_MIN_OPS = 500
_MANY_SKIPS = 0.3
# Ids that go up in a few fixed strides were numbered that way.
_MIN_STRIDES = 12


def note_thinning(events: Events, values: ArgValues, notes: Notes) -> None:
    """The profiler numbers ops one by one, so in a whole trace almost no number is skipped."""
    sample = values.take(np.arange(min(len(values), _SAMPLE)))
    is_op = among(events.kind, *NAMED_SPANS)
    strides = np.diff(distinct(values_among(sample, is_op, Key.EXTERNAL_ID)[1]))
    if len(strides) < _MIN_OPS or len(distinct(strides)) < _MIN_STRIDES:
        return
    if np.mean(strides > 1) > _MANY_SKIPS:
        notes.warn(
            "ops_missing",
            "the ops' ids skip often, so events were dropped from this trace and some of its "
            "idle time is not real; use the original",
        )
