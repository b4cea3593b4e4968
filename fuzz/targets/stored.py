"""What steplens writes and reads again: saved runs, baselines, cache entries and recordings."""

import io
import json
from functools import cache, partial
from pathlib import Path

from fuzz import folders
from fuzz.commands import OPENER, read_and_analyse, show
from fuzz.refusals import refusable
from steplens.api.compare_commands import compare
from steplens.ingest.read import read_file
from steplens.readers.rules import Rules
from steplens.store import packfile
from steplens.store.cache import Cache
from steplens.store.capture import Capture
from tests import traces

_STORED = Path(__file__).parents[2] / "tests/run/stored"
_TRACE = traces.text(traces.training(1)).encode()


@cache
def _parsed(scratch: Path) -> list[Capture]:
    return list(read_file(folders.write(_TRACE, scratch), Rules.load(), 1, lambda _: None))


def _packed(captures: list[Capture]) -> bytes:
    packfile.write(file := io.BytesIO(), captures)
    return file.getvalue()


def seeds(scratch: Path) -> list[bytes]:
    recording = {"version": 1, "rank": 1, "world_size": 2, "settings": {"shapes": "on"}}
    recording |= {"unprofiled_step_ns": 10, "profiled_step_ns": 20}
    inputs = [
        folders.read(_STORED / "run-v1.steplens"),
        {"baseline.json": (_STORED / "baseline-v1.json").read_bytes()},
        {"entry": _packed(_parsed(scratch))},
        {"a.pt.trace.json": _TRACE, "a.recording.json": json.dumps(recording).encode()},
    ]
    return list(map(folders.pack, inputs))


def run(data: bytes, scratch: Path) -> bool:
    names = folders.unpack(data).keys()
    if "entry" in names:
        captures = _parsed(scratch)
        entry, parse = folders.write(data, scratch) / "entry", partial(list, captures)
        found = Cache().fetch(entry, parse, parse).captures
        # Whatever the damage, it is noticed, and the trace is parsed again.
        assert _packed([Capture(each.info, each.load()) for each in found]) == _packed(captures)
        return True
    if "baseline.json" not in names:
        return read_and_analyse(data, scratch)
    sides = [folders.write(data, scratch) / "baseline.json", _STORED / "baseline-v1.json"]
    with refusable():
        for pair in (sides, sides[::-1]):
            show(answer := compare(OPENER, pair, fail_above="2%", fail_memory_above="5%"))
            answer.markdown(5)
        return True
    return False
