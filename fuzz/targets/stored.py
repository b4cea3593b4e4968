"""What steplens writes and reads again: saved runs, baselines, cache entries and recordings."""

import io
import json
from functools import cache, partial
from pathlib import Path

from fuzz import folders
from fuzz.commands import OPENER, read_and_analyse, render_result
from fuzz.refusals import refusable
from steplens.api.commands import compare
from steplens.ingest.parse.documents import read_file
from steplens.readers.rules import TraceRules
from steplens.store.cache import Cache, write_entry
from steplens.store.capture import Capture
from tests import traces

_STORED = Path(__file__).parents[2] / "tests/stored"
_TRACE = traces.text(traces.training(1)).encode()


@cache
def _parse_trace(scratch: Path) -> list[Capture]:
    return list(read_file(folders.write(_TRACE, scratch), TraceRules.load(), 1, lambda _: None))


def _pack_captures(captures: list[Capture]) -> bytes:
    write_entry(file := io.BytesIO(), captures)
    return file.getvalue()


def seeds(scratch: Path) -> list[bytes]:
    recording = {"version": 1, "rank": 1, "world_size": 2, "settings": {"shapes": "on"}}
    recording |= {"unprofiled_step_ns": 10, "profiled_step_ns": 20}
    inputs = [
        folders.read(_STORED / "run-v1.steplens"),
        {"baseline.json": (_STORED / "baseline-v1.json").read_bytes()},
        {"entry": _pack_captures(_parse_trace(scratch))},
        {"a.pt.trace.json": _TRACE, "a.recording.json": json.dumps(recording).encode()},
    ]
    return list(map(folders.pack, inputs))


def run(data: bytes, scratch: Path) -> bool:
    names = folders.unpack(data).keys()
    if "entry" in names:
        captures = _parse_trace(scratch)
        entry = folders.write(data, scratch) / "entry"
        parse = partial(list, captures)
        found = Cache().fetch(entry, parse, parse).captures
        # Whatever the damage, it is noticed, and the trace is parsed again.
        assert _pack_captures(
            [Capture(each.info, each.load()) for each in found]
        ) == _pack_captures(captures)
        return True
    if "baseline.json" not in names:
        return read_and_analyse(data, scratch)
    sides = [folders.write(data, scratch) / "baseline.json", _STORED / "baseline-v1.json"]
    with refusable():
        for pair in (sides, sides[::-1]):
            render_result(result := compare(OPENER, pair, fail_above="2%", fail_memory_above="5%"))
            result.markdown(5)
        return True
    return False
