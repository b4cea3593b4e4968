"""What can be wrong with a checkpoint, or with what is asked of one."""

import json
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.wire import WireError


class CheckpointError(SteplensError):
    """The checkpoint cannot give what was asked for."""


class DamageError(CheckpointError):
    """A file is missing, cut short, or not what its index or checksum says."""


class ChecksumError(DamageError):
    """All the bytes are there, but they are not those that were saved."""


class UnreadableError(CheckpointError):
    """An entry is undamaged, but only running its author's code could rebuild it."""


class UnreachableError(CheckpointError):
    """The store failed, which says nothing about the checkpoint."""


class OverflowingCastError(CheckpointError):
    """A cast would overflow. Unlike after other failures, running again cannot help."""


class NameClashError(CheckpointError):
    """Two paths of keys give one dotted name. `parsing` adds the file."""


_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    NotImplementedError,
    RecursionError,
    TypeError,
    ValueError,
    WireError,
    msgspec.DecodeError,
    struct.error,
    zipfile.BadZipFile,
)
_DESCRIPTIVE = (ValueError, json.JSONDecodeError, msgspec.DecodeError, msgspec.ValidationError)


@contextmanager
def parsing(where: str, what: str) -> Iterator[None]:
    """Reports any failure to parse `where` as damage to a `what`.

    A damaged index can have any structure, so nearly any operation on it may fail.
    """
    try:
        yield
    except NameClashError as error:
        raise CheckpointError(f"in {where}, {error}; rename a key and save it again") from None
    except _MALFORMED as error:
        cause = f" ({str(error)[:160]})" if type(error) in _DESCRIPTIVE else ""
        raise DamageError(f"{where} is not a sound {what}{cause}; copy it again") from None
