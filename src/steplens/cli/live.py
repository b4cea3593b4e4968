"""Shows an answer on the whole terminal, and keeps it fresh."""

import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from steplens.api.declaration import Answer
from steplens.core.errors import SteplensError
from steplens.views.names import printable
from steplens.views.table import note_lines

_SECONDS, _SECONDS_TO_READ = 1, 5
_MAX_NOTES = 3


def follow(answer: Answer, top: int) -> Answer:
    """Until `q` or Ctrl+C. Gives the last answer."""
    assert answer.live
    live, refusal, refused_at = answer.live, "", 0.0
    actions = {name[0]: action for name, action in live.actions.items()}
    hint = "  ".join(f"{name[0]}: {name}" for name in (*live.actions, "quit"))
    console = Console(highlight=False, emoji=False)
    screen = Live(console=console, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), _keys() as wait_for_key, screen:
        while True:
            is_fresh = time.monotonic() - refused_at < _SECONDS_TO_READ
            keys = Text.assemble((hint, "dim"), "  ", (printable(refusal) * is_fresh, "yellow"))
            notes = note_lines(answer.notes, _MAX_NOTES)
            screen.update(Group(keys, answer.view(top), Text(), *notes), refresh=True)
            if (key := wait_for_key()) == "q":
                break
            try:
                answer = actions.get(key, live.again)()
            except SteplensError as error:
                refusal, refused_at = str(error), time.monotonic()
    return answer


@contextmanager
def _keys() -> Iterator[Callable[[], str]]:
    """A function that waits a moment for a key, and gives "" if none came."""

    def pause() -> str:
        time.sleep(_SECONDS)
        return ""

    def read() -> str:
        if not select.select([sys.stdin], [], [], _SECONDS)[0]:
            return ""
        # At the end of input, the terminal has gone.
        return os.read(sys.stdin.fileno(), 1).decode(errors="replace").lower() or "q"

    if sys.platform == "win32" or not sys.stdin.isatty():
        yield pause
        return
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield read
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
