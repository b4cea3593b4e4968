"""Looks up the lifted integer arguments of events."""

import numpy as np

from steplens.core.arrays import MISSING, Flags, Ints
from steplens.readers.chrome.vocabulary import Key
from steplens.store.schema import ArgValues


def values_among(table: ArgValues, wanted: Flags, *keys: Key) -> tuple[Ints, Ints]:
    """The wanted events that have one of these arguments, and its value."""
    has_key = np.logical_or.reduce([table.key.codes == int(key) for key in keys])
    rows = np.flatnonzero(has_key)
    rows = rows[wanted.take(table.event.take(rows))]
    return table.event.take(rows), table.value.take(rows)


def values_for(table: ArgValues, wanted: Flags, *keys: Key) -> Ints:
    """The argument of each wanted event, in the order of the events, or missing."""
    rows = np.flatnonzero(wanted)
    found = np.full(len(rows), MISSING)
    if len(rows):
        events, values = values_among(table, wanted, *keys)
        found[np.searchsorted(rows, events)] = values
    return found
