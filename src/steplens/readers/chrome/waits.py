"""Who waited for which work, from the sync records of `enable_cuda_sync_events`."""

import numpy as np

from steplens.core.arrays import NONE, Ints, find, follow, runs
from steplens.readers.chrome.fields import label
from steplens.readers.chrome.values import values_among, values_for
from steplens.readers.chrome.vocabulary import Key
from steplens.store.args import decode_args
from steplens.store.schema import (
    DEVICE_WORK,
    RUNTIME_CALLS,
    Args,
    ArgValues,
    Events,
    Kind,
    Tracks,
    Waits,
    among,
)
from steplens.taxonomy.calls import SYNCS, call_pattern

_SYNC = call_pattern(*SYNCS)


def waits_table(events: Events, tracks: Tracks, args: Args, values: ArgValues) -> Waits:
    is_record = among(events.kind, Kind.SYNC) & (events.launch >= 0)
    if not len(records := np.flatnonzero(is_record)):
        return Waits.of()
    call, own_track = events.launch[records], events.track[records]
    calls, ids = values_among(values, among(events.kind, *RUNTIME_CALLS), Key.CORRELATION)
    event_record = follow(calls, find(ids, values_for(values, is_record, Key.EVENT_RECORD)))

    named = args.json.take(events.args[records]).relabelled(_awaited_stream)
    places = list(zip(tracks.device.tolist(), tracks.tid.tolist(), strict=True))
    track_of = {place: track for track, place in enumerate(places)}
    wanted = zip(tracks.device.take(own_track).tolist(), named.tolist(), strict=True)
    other_track = np.array([track_of.get(place, NONE) for place in wanted])

    is_stream_sync = events.name.take(records).where("Stream Sync".__eq__)
    awaited = _launched_beside(
        events,
        np.where(is_stream_sync & (other_track < 0), own_track, other_track),
        np.where(is_stream_sync, call, event_record),
        offset=-1,
    )
    # `cudaEventQuery` gets a record too, but never waits.
    blocks = events.name.take(call).where(_SYNC.match)
    is_stream_wait = events.name.take(records).where("Stream Wait Event".__eq__)
    waiter = np.where(
        is_stream_wait,
        _launched_beside(events, own_track, call, offset=0),
        np.where(blocks, call, NONE),
    )
    return Waits(records, waiter, awaited).take(np.flatnonzero((waiter >= 0) & (awaited >= 0)))


def _awaited_stream(text: str) -> str | None:
    """Newer Kinetos draw a stream's syncs on a track of their own, so the arguments must tell."""
    args = decode_args(text)
    return label(args.get("wait_on_stream", args.get("stream")))


def _launched_beside(events: Events, track: Ints, call: Ints, offset: int) -> Ints:
    """On each stream, the first work launched after a call; with offset -1, the last before."""
    found = np.full(len(call), NONE)
    work = events.of_kind(*DEVICE_WORK)
    work = work[events.launch[work] >= 0]
    for stream in runs(events.track[work]):
        rows = work[stream]
        launched = np.maximum.accumulate(events.start_ns[events.launch[rows]])
        asked = np.flatnonzero((track == events.track[rows[0]]) & (call >= 0))
        at = np.searchsorted(launched, events.start_ns[call[asked]]) + offset
        found[asked] = follow(rows, np.where(at < len(rows), at, NONE))
    return found
