"""Small TOML files that users write."""

from pathlib import Path
from typing import TypeVar

import msgspec

from steplens.core.errors import SteplensError, os_reason
from steplens.core.versions import loads_toml

_Settings = TypeVar("_Settings")


def decode_text(data: bytes) -> str:
    """Decodes UTF-8 or UTF-16, with or without the byte order mark that Windows editors add."""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, errors="replace")


def read_toml(path: Path, shape: type[_Settings], advice: str) -> _Settings:
    """Reads the file and checks it against `shape`. An error message ends with `advice`."""
    try:
        table = loads_toml(decode_text(path.read_bytes()))
        return msgspec.convert(table, shape, strict=False)
    except OSError as error:
        raise SteplensError(f"{path}: {os_reason(error)}; check the path") from None
    except RecursionError:
        raise SteplensError(f"{path}: it is nested too deeply; {advice}") from None
    # Bad TOML, and a number of more digits than Python converts, are both a `ValueError`.
    except (ValueError, msgspec.ValidationError) as error:
        raise SteplensError(f"{path}: {error}; {advice}") from None
