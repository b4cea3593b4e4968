# SHIM: this whole file goes with /tmp/later/result.patch
# ruff: noqa
# mypy: ignore-errors
from typing import Any
from steplens.views.compare import comparison_blocks
from steplens.views.terminal import TerminalView


def ComparisonView(text: Any) -> Any:
    return TerminalView(lambda display: comparison_blocks(text.difference, display), text.top)
