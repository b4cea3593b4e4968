# SHIM: this whole file goes with /tmp/later/result.patch
# ruff: noqa
# mypy: ignore-errors
from typing import Any
from steplens.views import blocks
from steplens.views.terminal import rich_text


def note_lines(*arguments: Any) -> Any:
    return map(rich_text, blocks.note_lines(*arguments))
