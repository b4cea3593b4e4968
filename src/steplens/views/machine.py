# SHIM: this whole file goes with /tmp/later/result.patch
# ruff: noqa
# mypy: ignore-errors
from typing import Any
from steplens.views.result import Result
from steplens.views.serialization import csv_chunks, json_chunks
from steplens.views.terminal import TerminalView

Result.view = lambda self, top: TerminalView(self.blocks, top)


def json_pieces(key, rows, extra, notes):
    return json_chunks(Result([], lambda: rows, list, notes, extra, key))


def csv_pieces(columns, rows):
    return csv_chunks(Result(columns, lambda: rows, list))
