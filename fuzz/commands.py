"""Runs commands on an input as the terminal would, in all their forms."""

import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from fuzz import folders
from fuzz.refusals import refusable
from steplens.api.operation import RunContext, RunOpener
from steplens.cli.parser import OPERATIONS
from steplens.core.progress import Progress
from steplens.store.dataset import Dataset
from steplens.store.saved import find_faults
from steplens.views.blocks import Display, note_lines
from steplens.views.result import Result
from steplens.views.serialization import csv_chunks, json_chunks
from steplens.views.terminal import render_text

_Analysis = TypeVar("_Analysis")

ALL_ANALYSES_VARIABLE = "FUZZ_EVERY_ANALYSIS"
OPENER = RunOpener(None, None, None, Progress())
_ANALYSES = [
    *((name, {}) for name in ("summary", "diagnose", "path", "idle", "comm", "ranks", "steps")),
    *((name, {}) for name in ("kernels", "modules", "memory")),
    ("ops", {"by": "shape"}),
    ("ops", {"by": "stack"}),
    ("roofline", {"device": "h100"}),
    ("predict", {"on": "h200", "source": "h100"}),
    ("export", {}),
    ("compare", {}),
]


def pick_analyses(analyses: Sequence[_Analysis], data: bytes) -> Sequence[_Analysis]:
    """Picks one by the input's checksum, because all take ten times as long as reading."""
    return (
        analyses
        if os.environ.get(ALL_ANALYSES_VARIABLE)
        else [analyses[zlib.crc32(data) % len(analyses)]]
    )


def render_result(result: Result) -> None:
    json.loads(b"".join(json_chunks(result)))
    b"".join(csv_chunks(result))
    render_text([*result.blocks(Display(top=5, width=100)), *note_lines(result.notes)], width=100)


def read_and_analyse(data: bytes, scratch: Path) -> bool:
    path = folders.write(data, scratch)
    with refusable():
        analyse(OPENER.open(path), scratch, data)
        return True
    return False


def analyse(dataset: Dataset, scratch: Path, data: bytes) -> None:
    for part in dataset.parts:
        assert not (fault := next(find_faults(part.stored.load()), None)), fault
    for name, arguments in pick_analyses(_ANALYSES, data):
        run = OPERATIONS[name].run
        with refusable():
            if name == "compare":
                render_result(run(OPENER, paths=[Path(dataset.path)] * 2))
            elif name == "export":
                for output in (scratch / "exported.json", scratch / "exported.steplens"):
                    run(RunContext(dataset, Progress()), output=output)
            else:
                render_result(run(RunContext(dataset, Progress()), **arguments))
