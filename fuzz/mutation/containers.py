"""Changes what is inside folders, archives and compression, and packs it soundly again."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from functools import partial

from fuzz import folders
from fuzz.mutation.values import RandomValues

_CODECS = {
    b"\x1f\x8b": (gzip.decompress, partial(gzip.compress, mtime=0)),
    b"BZh": (bz2.decompress, partial(bz2.compress, compresslevel=1)),
    b"\xfd7zXZ": (lzma.decompress, partial(lzma.compress, preset=0)),
}
_SLOT_MAGIC = b"steplens-slot-1\n"
_SLOT_RECORD = struct.Struct("III4x")
_BROKEN = (OSError, EOFError, ValueError, RuntimeError, OverflowError, MemoryError, struct.error)
_BROKEN += (zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


def folder(data: bytes, values: RandomValues) -> bytes | None:
    """Changes one file. Names never change, so fuzzed text is never used as a path."""
    if not (files := folders.unpack(data)):
        return None
    if len(files) > 1 and values.rng.random() < 0.03:
        del files[values.rng.choice([*files])]
    else:
        _change_one(files, values)
    return folders.pack(files)


def _change_one(files: dict[str, bytes], values: RandomValues) -> None:
    names = [*files]
    # What starts like JSON, a pickle or an archive has more to it than a tensor's bytes have.
    weights = [8 if files[name].startswith((b"{", b"\x80", b"PK")) else 1 for name in names]
    (name,) = values.rng.choices(names, weights)
    is_swapped = values.rng.random() < 0.02
    files[name] = files[values.rng.choice(names)] if is_swapped else values.mutate(files[name])


def mutate_compressed(data: bytes, values: RandomValues) -> bytes | None:
    for magic, (expand, compress) in _CODECS.items():
        if data.startswith(magic) and values.rng.random() < 0.7:
            try:
                inner = expand(data)
            except _BROKEN:
                return None
            return compress(values.mutate(inner))
    return None


def mutate_zip(data: bytes, values: RandomValues) -> bytes | None:
    if not data.startswith(b"PK\x03\x04"):
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {entry.filename: archive.read(entry) for entry in archive.infolist()}
            method = archive.infolist()[0].compress_type
    except (*_BROKEN, IndexError):
        return None
    if values.rng.random() < 0.1:
        directory = max(data.find(b"PK\x01\x02"), 0)
        return data[:directory] + values.corrupt(data[directory:])
    return zip_of(_change_members(members, values), method)


def mutate_tar(data: bytes, values: RandomValues) -> bytes | None:
    if data[257:262] != b"ustar":
        return None
    if values.rng.random() < 0.4:
        header = values.corrupt(data[:512]).ljust(512, b"\0")[:512]
        checksum = sum(header[:148] + b" " * 8 + header[156:])
        return header[:148] + b"%06o\0 " % checksum + header[156:] + data[512:]
    try:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            small = [each for each in archive if each.isfile() and each.size < len(data)]
            members = {each.name: archive.extractfile(each).read() for each in small}
    except _BROKEN:
        return None
    return tar_of(_change_members(members, values)) if members else None


def _change_members(members: dict[str, bytes], values: RandomValues) -> dict[str, bytes]:
    name = values.rng.choice([*members])
    action = values.rng.random()
    if action < 0.04:
        del members[name]
    elif action < 0.12:
        members[values.text(name)] = members.pop(name) if action < 0.08 else members[name]
    else:
        _change_one(members, values)
    return members


def zip_of(members: Mapping[str, bytes], method: int = zipfile.ZIP_DEFLATED) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            plain = name.encode(errors="replace").decode()[:20_000]
            archive.writestr(zipfile.ZipInfo(plain), content, method)
    return packed.getvalue()


def tar_of(members: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        end = packed.tell() + 1024
    return packed.getvalue()[:end]


def safetensors(data: bytes, values: RandomValues) -> bytes | None:
    end = 8 + int.from_bytes(data[:8], "little")
    if data[8:9] != b"{" or end > len(data):
        return None
    header = values.mutate(data[8:end])
    return struct.pack("<Q", len(header)) + header + data[end:]


def slot(data: bytes, values: RandomValues) -> bytes | None:
    """Changes a file of shared metrics: a header with the used length, then checksummed records."""
    if not data.startswith(_SLOT_MAGIC):
        return None
    records = []
    at = len(_SLOT_MAGIC) + 8
    while at + _SLOT_RECORD.size <= len(data):
        key_size, size, _ = _SLOT_RECORD.unpack_from(data, at)
        start = at + _SLOT_RECORD.size
        at = start + key_size + size
        records.append([data[start : start + key_size], data[start + key_size : at]])
    if not records:
        return None
    record = values.rng.choice(records)
    if values.rng.random() < 0.6:
        # Later records refer to this one by its offset, so they stay put where there is room.
        record[0] = values.mutate(record[0]).replace(b", ", b",").ljust(len(record[0]))
    else:
        record[1] = (values.corrupt(record[1]) + record[1])[: len(record[1])]
    body = b"".join(_SLOT_RECORD.pack(len(k), len(w), zlib.crc32(k)) + k + w for k, w in records)
    return _SLOT_MAGIC + struct.pack("<Q", len(_SLOT_MAGIC) + 8 + len(body)) + body
