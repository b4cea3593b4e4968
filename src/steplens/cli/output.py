"""Prints an answer."""

import os
import sys
from typing import Literal

from rich.console import Console

from steplens.api.declaration import Answer
from steplens.core.errors import SteplensError, os_reason
from steplens.views.machine import csv_pieces, json_pieces
from steplens.views.table import MAX_NOTES, note_lines

# In a pipe or a log there is no screen to fit, and cut names are of no use to grep.
_PIPE_WIDTH = 160


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which here means that a gate failed.
        raise BrokenPipeError


def print_answer(
    answer: Answer, style: Literal["text", "json", "csv", "markdown"], top: int | None
) -> None:
    try:
        _print(answer, style, top)
    except OSError as error:
        # Or Python would try the rest of its buffer again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise SteplensError(f"cannot write the output: {os_reason(error)}") from None


def _print(answer: Answer, style: str, top: int | None) -> None:
    if style == "json":
        pieces = json_pieces(answer.rows_key, answer.rows(), answer.extra, answer.notes)
        sys.stdout.buffer.writelines(pieces)
    elif style == "csv":
        sys.stdout.buffer.writelines(csv_pieces(answer.columns, answer.rows()))
        for line in note_lines(answer.notes):
            print(line.plain, file=sys.stderr)
    elif style == "markdown" and answer.markdown:
        sys.stdout.buffer.write(answer.markdown(top or 0).encode())
    else:
        is_wide = top is not None and not (sys.stdout.isatty() or "COLUMNS" in os.environ)
        console = _Console(width=_PIPE_WIDTH if is_wide else None, highlight=False, emoji=False)
        console.print(answer.view(answer.usual_top if top is None else top), crop=False)
        if answer.notes:
            console.print()
        for line in note_lines(answer.notes, None if top == 0 else MAX_NOTES):
            console.print(line, soft_wrap=True)
    sys.stdout.flush()
