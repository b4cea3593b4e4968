"""What a running job writes: the monitor's logs, messages and stack dumps, and metric slots."""

import json
import os
from pathlib import Path
from unittest.mock import patch

from fuzz import folders
from fuzz.commands import OPENER, analyse, render_result
from fuzz.refusals import refusable
from steplens import metrics
from steplens.core.processes import Process
from steplens.core.progress import Progress
from steplens.metrics._definition import Definition
from steplens.metrics._registry import REGISTRY
from steplens.metrics._slots import Slot
from steplens.monitor.commands import watch
from steplens.monitor.job import request_capture
from tests.monitor.folders import SECOND, hung, write_rank

_STORED = Path(__file__).parents[2] / "tests/stored/monitor-v1"
_NOW = 1_800_000_001 * SECOND
_SLOT = "slot0.metrics"
_DEFINITIONS = [
    Definition("steps", "Counter", ("phase",)),
    Definition("time", "Sampler", ("phase",), (1.0, 2.5)),
    *(Definition(kind, f"{kind}Gauge", ("phase",)) for kind in ("Int", "Float", "Bool", "String")),
]


def seeds(scratch: Path) -> list[bytes]:
    with patch("time.time_ns", lambda: _NOW):
        write_rank(scratch / "slow", 0, 2)
        write_rank(scratch / "slow", 1, 2, {"input": 90}, is_slow=True, slowdown=1.9)
        write_rank(scratch / "hung", 0, 2, **hung("train.py:9 loop"))
        write_rank(scratch / "hung", 1, 2, time_ns=_NOW - 60 * SECOND, interval_ns=SECOND)
        slot = Slot.claim(scratch / "metrics")
        for definition in _DEFINITIONS:
            slot.words(definition, "About it. " * 3, ("forward and backward",))
        slot.release()
    dump = 'Thread 0x0000000000000001 (most recent call first):\n  File "a.py", line 3 in f\n'
    (scratch / "hung/.live/rank1.terminated").write_text(dump)
    with (scratch / "metrics" / _SLOT).open("rb") as file:
        header = file.read(24)
        used = header + file.read(int.from_bytes(header[16:], "little") - len(header))
    stored = folders.read(_STORED)
    jobs = [stored, folders.read(scratch / "slow"), folders.read(scratch / "hung")]
    return [*map(folders.pack, jobs), stored["rank0.monitor.jsonl"], folders.pack({_SLOT: used})]


def run(data: bytes, scratch: Path) -> bool:
    # A status from this machine would have the watcher look at the process that it names.
    if Process.of(os.getpid()).machine.encode() in data:
        return False
    path = folders.write(data, scratch)
    if (path / _SLOT).exists():
        return _read_slot(path)
    with refusable(), patch("time.time_ns", lambda: _NOW):
        if path.is_dir():
            render_result(watch(Progress(), path))
            with refusable():
                request_capture(path)
        else:
            analyse(OPENER.open(path), scratch, data)
        return True
    return False


def _read_slot(folder: Path) -> bool:
    with patch.object(REGISTRY, "folder", str(folder)):
        metrics.render(openmetrics=True).encode()
        merged = metrics.snapshot()
    json.dumps([*merged])
    os.truncate(folder / _SLOT, 32 << 20)
    slot = Slot.claim(folder)
    try:
        for definition in _DEFINITIONS:
            words = slot.words(definition, "", ("forward and backward",))
            definition.absorb(words, definition.empty())
    finally:
        slot.release()
    return not merged["steplens_metrics_unread"]["damage",]
