"""Puts each record on a host thread or a device stream."""

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, blocks, gather, group_ids
from steplens.core.numbers import natural_key
from steplens.readers.chrome.args import stated_devices
from steplens.readers.chrome.fields import short_text
from steplens.readers.chrome.vocabulary import DEVICE_KINDS, kind_of
from steplens.readers.scan.raw import RawTrace
from steplens.store.args import decode_args
from steplens.store.schema import Tracks

_Place = tuple[str | None, str, str]
"""Device, pid and tid. GPU 0's stream 0 is not thread 0 of process 0."""


def assign_tracks(raw: RawTrace, placed: Flags) -> tuple[Tracks, Ints]:
    """The tracks of the `placed` rows, and the track of every row that lies on one of them."""
    head_on_device = np.array([kind_of(head) in DEVICE_KINDS for head in raw.heads], bool)
    on_device = gather(head_on_device, raw.head)
    used = np.zeros(len(raw.heads), bool)
    for block in blocks(len(placed)):
        used[raw.head[block][placed[block]].astype(np.intp)] = True
    used &= ~head_on_device
    threads: list[_Place] = [(None, head.pid, head.tid) for head in raw.heads]

    device_rows = np.flatnonzero(placed & on_device)
    stated = stated_devices(raw.args.take(device_rows))
    stream, examples = _distinct(raw.head[device_rows], stated.codes)
    streams: list[_Place] = []
    for example in examples.tolist():
        head = raw.heads[raw.head[device_rows[example]]]
        streams.append((stated[example] or head.pid, head.pid, head.tid))

    places = sorted({*streams, *(threads[code] for code in np.flatnonzero(used))}, key=_order)
    number = {place: index for index, place in enumerate(places)}
    # A flow that ends on a stream says only its pid and tid.
    by_ids = {(None, *place[1:]): number[place] for place in streams} | number
    track = gather(np.array([by_ids.get(place, NONE) for place in threads], np.int32), raw.head)
    track[device_rows] = np.array([number[place] for place in streams], np.int32).take(stream)
    return _table(places, track_names(raw)), track


def _distinct(head: Ints, device: Ints) -> tuple[Ints, Ints]:
    """`group_ids`, but without a sort in the usual case that the head settles the device."""
    example = np.full(int(head.max(initial=0)) + 1, NONE)
    example[head] = np.arange(len(head))
    if not np.array_equal(device[example[head]], device):
        return group_ids(head, device)
    return (np.cumsum(example >= 0) - 1)[head], example[example >= 0]


def _order(place: _Place) -> tuple[object, ...]:
    device, pid, tid = place
    return device is not None, natural_key(device or ""), natural_key(pid), natural_key(tid)


def track_names(raw: RawTrace) -> dict[tuple[str, str | None], str | None]:
    """Names of processes and threads. Other metadata records may hold anything, and are dropped."""
    names: dict[tuple[str, str | None], str | None] = {}
    for row in raw.rows_with("M").tolist():
        head, what = raw.heads[raw.head[row]], raw.name[row]
        if what in ("process_name", "thread_name"):
            name = short_text(decode_args(raw.args[row]).get("name"))
            names[head.pid, head.tid if what == "thread_name" else None] = name and name.strip()
    return names


def _table(places: list[_Place], names: dict[tuple[str, str | None], str | None]) -> Tracks:
    return Tracks.of(
        [
            {
                "device": device,
                "pid": pid,
                "tid": tid,
                "process": names.get((pid, None)),
                "name": names.get((pid, tid)),
            }
            for device, pid, tid in places
        ]
    )
