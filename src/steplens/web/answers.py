# SHIM: this whole file goes with /tmp/later/result.patch
# ruff: noqa
# mypy: ignore-errors
from typing import Any
from types import SimpleNamespace
from steplens.web.results import ServedRun, result_of_runs as answer_across


class Answers:
    def of(library, run):
        return SimpleNamespace(
            get=lambda name, *narrowing: ServedRun.of(library, run, *narrowing).result(name)
        )
