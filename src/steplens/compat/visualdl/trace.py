"""A worker's span as trace events, for the client's own timeline."""

import io
from dataclasses import replace
from pathlib import Path

import msgspec

from steplens.compat.visualdl.catalog import OpenRun
from steplens.core.progress import Progress
from steplens.export.chrome import write_chrome
from steplens.readers.paddle.text import FORMAT as PADDLE_JSON
from steplens.store.dataset import Part


def trace_of(run: OpenRun, part: Part) -> msgspec.Raw:
    if source := _paddle_source(run, part):
        return source
    alone = replace(run.dataset, origin_ns=part.info.origin_ns, parts=(replace(part, offset_ns=0),))
    write_chrome(alone, written := io.BytesIO(), Progress())
    return msgspec.Raw(written.getvalue())


def _paddle_source(run: OpenRun, part: Part) -> msgspec.Raw | None:
    """The file as it is, if it is a listed one and whole, plain JSON."""
    if not isinstance(root := run.listed.path, Path):
        return None
    path = root if root.is_file() else root / part.source
    is_listed = any(stamp.path == path for stamp in run.listed.files)
    if part.info.format != PADDLE_JSON or part.info.is_export or not is_listed:
        return None
    try:
        return msgspec.json.decode(path.read_text("utf-8"), type=msgspec.Raw)
    except (OSError, ValueError, RecursionError):
        return None
