"""A ledger as a file to commit: JSON with a record on each line, in a fixed order."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from steplens.analysis.step_profile.model import Ledger
from steplens.core import limits
from steplens.core.errors import SteplensError
from steplens.core.settings import decode_text
from steplens.fs.output import OutputPath
from steplens.fs.url import Location

FORMAT = "steplens-baseline"
VERSION = 2
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"')
_AGAIN = "restore it, or save it again with steplens baseline"


class _Versioned(msgspec.Struct):
    format: Literal["steplens-baseline"]
    version: int


def file_content(path: Path) -> bytes:
    """Empty if it cannot be a baseline."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= limits.MAX_BASELINE_BYTES:
            return path.read_bytes()
    return b""


def _text_if_baseline(content: bytes) -> str | None:
    """An editor may have sorted the keys, so the mark can be anywhere."""
    text = decode_text(content)
    return (
        text if FORMAT in text and _MARK.search(text) and "traceEvents" not in text[:4096] else None
    )


def read_baseline(path: Location, content: bytes) -> Ledger | None:
    """None if the path is something else."""
    if (text := _text_if_baseline(content)) is None:
        return None
    try:
        members = msgspec.json.decode(text, type=dict[str, Any])
        if (version := msgspec.convert(members, _Versioned, strict=False).version) > VERSION:
            raise SteplensError(
                f"{path} is a baseline of version {version}, and this steplens reads up to "
                f"{VERSION}; upgrade steplens, or save the baseline again with this one"
            )
        del members["format"], members["version"]
        if version == 1:
            members["has_old_steps"] = True
        return msgspec.convert(members, Ledger, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = "it has a merge conflict" if "\n<<<<<<<" in text else error
        raise SteplensError(f"{path} is a damaged baseline ({cause}); {_AGAIN}") from None


def baseline_output(path: Path, overwrite: bool, inputs: Sequence[Path]) -> OutputPath:
    def is_baseline(file: Path) -> bool:
        return bool(_text_if_baseline(file_content(file)))

    # An input that is no baseline is safe by its kind.
    return OutputPath(path, "a baseline", is_baseline, overwrite, list(filter(is_baseline, inputs)))


def write_baseline(ledger: Ledger, output: OutputPath) -> int:
    members = {"format": FORMAT, "version": VERSION} | msgspec.to_builtins(ledger)
    return output.write(b"{\n%s\n}\n" % b",\n".join(_member(*m) for m in members.items()))


def _member(key: str, value: object) -> bytes:
    def line(each: object) -> bytes:
        return msgspec.json.format(msgspec.json.encode(each), indent=0)

    if isinstance(value, dict):
        lines = [line({name: each})[1:-1] for name, each in value.items()]
        brackets = b"{}"
    elif isinstance(value, list | tuple) and value:
        lines = list(map(line, value))
        brackets = b"[]"
    else:
        return b" %s: %s" % (line(key), line(value))
    return b" %s: %c\n  %s\n %c" % (line(key), brackets[0], b",\n  ".join(lines), brackets[1])
