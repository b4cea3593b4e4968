"""Changes the fields of a protobuf, also inside TensorFlow's table with its checksums."""

import struct

import google_crc32c

from fuzz.mutation.values import RandomValues
from steplens.core.wire import WireError, fields, varint
from tests import formats

_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48


def protobuf(data: bytes, values: RandomValues, depth: int = 0) -> bytes | None:
    try:
        found = [(n, bytes(v) if isinstance(v, memoryview) else v) for n, v in fields(data)]
    except WireError:
        return None
    if not found or depth > 12:
        return None
    rng = values.rng
    weights = [len(value) + 4 if isinstance(value, bytes) else 4 for _, value in found]
    (at,) = rng.choices(range(len(found)), weights if rng.random() < 0.7 else None)
    (number, old) = found[at]
    action = rng.random()
    is_text = isinstance(old, bytes) and old.isascii() and old.decode().isprintable()
    if action < 0.04:
        del found[at]
    elif action < 0.08:
        found.insert(rng.randint(0, len(found)), found[at])
    elif action < 0.12:
        found.append((rng.randint(1, 12), rng.choice([old, _leaf(None, values)])))
    elif isinstance(old, bytes) and not is_text and action < 0.97:
        found[at] = number, protobuf(old, values, depth + 1) or values.corrupt(old)
    else:
        found[at] = number, _leaf(old.decode() if is_text else old, values)
    return formats.message(*found)


def _leaf(near: object, values: RandomValues) -> int | float | str:
    new = values.value(near)
    return new if isinstance(new, int | float | str) else 0


def sorted_table(data: bytes, values: RandomValues) -> bytes | None:
    if not data.endswith(_TABLE_MAGIC):
        return None
    try:
        _, at = _handle(data[-_FOOTER_BYTES:], 0)
        index, _ = _handle(data[-_FOOTER_BYTES:], at)
        blocks = [data[_handle(value, 0)[0]] for _, value in _entries(data[index])]
        entries = [entry for block in blocks for entry in _entries(block)]
        at = values.rng.randrange(len(entries))
    except (WireError, ValueError):
        return None
    (key, value) = entries[at]
    action = values.rng.random()
    if action < 0.05:
        del entries[at]
    elif action < 0.2:
        entries[at] = values.corrupt(key), value
    elif action < 0.85:
        entries[at] = key, protobuf(value, values) or values.corrupt(value)
    block = values.corrupt(_block(entries)) if action >= 0.85 else _block(entries)
    place = formats.varint(0) + formats.varint(len(block))
    return table_of(block, [values.corrupt(place) if action > 0.97 else place])


def table_of(block: bytes, places: list[bytes]) -> bytes:
    index_block = _block([(b"\xff", place) for place in places])
    footer = b"\0\0" + formats.varint(len(block) + 5) + formats.varint(len(index_block))
    return (
        _with_checksum(block) + _with_checksum(index_block) + footer.ljust(40, b"\0") + _TABLE_MAGIC
    )


def _handle(data: bytes, at: int) -> tuple[slice, int]:
    start, at = varint(data, at)
    size, at = varint(data, at)
    return slice(start, start + size), at


def _entries(block: bytes) -> list[tuple[bytes, bytes]]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    entries = []
    key = b""
    at = 0
    while at < end:
        shared, at = varint(block, at)
        own, at = varint(block, at)
        size, at = varint(block, at)
        if min(own, size) < 0:
            raise WireError
        key = key[:shared] + block[at : at + own]
        entries.append((key, block[at + own : at + own + size]))
        at += own + size
    return entries


def _block(entries: list[tuple[bytes, bytes]]) -> bytes:
    rows = (b"\0" + formats.varint(len(k)) + formats.varint(len(v)) + k + v for k, v in entries)
    return b"".join(rows) + struct.pack("<II", 0, 1)


def _with_checksum(block: bytes) -> bytes:
    crc = google_crc32c.value(block + b"\0")
    return block + struct.pack("<BI", 0, ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
