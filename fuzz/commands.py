"""Runs commands on an input as the terminal would, in all their forms."""

import io
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from rich.console import Console

import steplens.cluster.commands  # noqa: F401 (it declares `predict`)
from fuzz import folders
from fuzz.refusals import refusable
from steplens.api.declaration import OPERATIONS, Answer, Opener, Request
from steplens.core.progress import Progress
from steplens.store.dataset import Dataset
from steplens.store.soundness import faults
from steplens.views.machine import csv_pieces, json_pieces
from steplens.views.table import note_lines

_Analysis = TypeVar("_Analysis")

ALL_ANALYSES_VARIABLE = "FUZZ_EVERY_ANALYSIS"
OPENER = Opener(None, None, None, Progress())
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


def render_answer(answer: Answer) -> None:
    json.loads(b"".join(json_pieces(answer.rows_key, answer.rows(), answer.extra, answer.notes)))
    b"".join(csv_pieces(answer.columns, answer.rows()))
    Console(file=io.StringIO(), width=100).print(answer.view(5), *note_lines(answer.notes))


def read_and_analyse(data: bytes, scratch: Path) -> bool:
    path = folders.write(data, scratch)
    with refusable():
        analyse(OPENER.open(path), scratch, data)
        return True
    return False


def analyse(dataset: Dataset, scratch: Path, data: bytes) -> None:
    for part in dataset.parts:
        assert not (fault := next(faults(part.stored.load()), None)), fault
    for name, arguments in pick_analyses(_ANALYSES, data):
        function = OPERATIONS[name].function
        with refusable():
            if name == "compare":
                render_answer(function(OPENER, [Path(dataset.path)] * 2))
            elif name == "export":
                for output in (scratch / "exported.json", scratch / "exported.steplens"):
                    function(Request(dataset, Progress()), output)
            else:
                render_answer(function(Request(dataset, Progress()), **arguments))
