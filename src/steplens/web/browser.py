"""Opens the served page in the user's browser."""

import html
import os
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SIGNS_OF_A_BROWSER = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")


def has_browser() -> bool:
    """On a server with no screen, Python would start a text browser in this terminal."""
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, _SIGNS_OF_A_BROWSER))


@contextmanager
def opened_in_browser(link: str) -> Iterator[None]:
    """Any user can read a command line, so the browser gets a private file that leads on."""
    with tempfile.TemporaryDirectory(prefix="steplens-") as folder:
        page = Path(folder, "open.html")
        target = html.escape(link)
        page.write_text(f'<meta http-equiv="refresh" content="0;url={target}">\n', "utf-8")
        # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()
        yield
