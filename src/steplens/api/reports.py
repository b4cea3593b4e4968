# SHIM: this whole file goes with /tmp/later/result.patch
# ruff: noqa
# mypy: ignore-errors
from typing import Any
from steplens.api.results import ResultView
from steplens.views.result import Result


def Printable(view, notes):
    return ResultView(Result([], list, view._describe, notes), view._top)
