"""Reads a pickled memory snapshot or flight record, without running any code in it."""

import re
from typing import Any

from steplens.core import limits
from steplens.core.errors import LimitError, NotATraceError, SteplensError
from steplens.core.unpickling import load_data
from steplens.readers.builder.capture import RawCapture
from steplens.readers.dumps import flight_recorder, memory_snapshot
from steplens.readers.reader import HEAD_BYTES, Reader, ReaderInput

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_DUMP_KEYS = re.compile(rb"segments|device_traces|total_size|pg_config|profiling_name")


def read_pickle(source: ReaderInput) -> list[RawCapture]:
    head = source.stream.peek(HEAD_BYTES)
    is_dump = _DUMP_KEYS.search(head)
    # A small pickle is loaded in any case, to say plainly if it is one that would run code.
    if not is_dump and len(head) == HEAD_BYTES:
        raise NotATraceError("it is a pickle, but no memory snapshot or flight record")
    size = len(pickled := source.stream.read_rest())
    try:
        data = load_data(pickled)
    except SteplensError as error:
        raise error if is_dump else NotATraceError(str(error)) from None
    del pickled
    if memory_snapshot.is_snapshot(data):
        _require_unshared(data, size, memory_snapshot.MAX_DEPTH)
        return [memory_snapshot.read_snapshot(data, source.notes)]
    _require_unshared(data, size, flight_recorder.MAX_DEPTH)
    return [flight_recorder.read_flight_record(data, source.stream.label)]


READER = Reader(
    "pickle",
    lambda head, name: _PICKLE.match(head) and _DUMP_KEYS.search(head),
    read_pickle,
    resembles=lambda head, name: _PICKLE.match(head),
)


def _require_unshared(data: object, pickle_bytes: int, depth: int) -> None:
    """Refuses a pickle that shares objects so often that a reader's walk would never end.

    It counts the members and characters in the first `depth` levels. PyTorch shares only stack
    frames.
    """
    level: list[Any] = [data] if isinstance(data, dict | list) else []
    budget = limits.MAX_OBJECTS_PER_PICKLE_BYTE * pickle_bytes
    for _ in range(depth):
        level = [
            member
            for node in level
            for member in _members(node)
            if isinstance(member, (dict, list, tuple, set, frozenset, str))
        ]
        if (budget := budget - sum(map(len, level))) < 0:
            raise LimitError("it is a pickle that unfolds into far more objects than it has bytes")


def _members(node: Any) -> Any:
    if isinstance(node, dict):
        return (member for key, member in node.items() if key != "frames")
    return () if isinstance(node, str) else node
