"""A real server in a process of its own, and a real browser that may reach nothing else."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
DRAWN = "[data-section], .figure:not([data-drawn]), canvas:not([data-current=true])"
SETTLED = f"main[aria-busy=false]:not(:has({DRAWN}, [href*='partial=1']))"


@contextmanager
def served(folder, cache, *flags, env=None, guarded=False):
    """Gives the address that it prints. It has a token and may open a browser only if `guarded`."""
    flags += () if guarded else ("--no-token", "--no-browser")
    command = [sys.executable, "-m", "steplens", "serve", folder, "--port", "0", *flags]
    environment = os.environ | {"STEPLENS_CACHE": str(cache)} | (env or {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process.stdout.readline().split(" at ")[-1].strip()
        finally:
            process.terminate()


def state(page):
    # The page writes its view to the address on a shorter timer, which fires first at any load.
    url = page.evaluate("() => new Promise(done => setTimeout(() => done(location.href), 250))")
    return {key: value[0] for key, value in parse_qs(urlsplit(url).fragment).items()}


class Tab:
    def __init__(self, browser, base, width=1360, height=800):
        self.page = browser.new_page(viewport={"width": width, "height": height})
        self.base, self.problems = base, []
        self.page.set_default_timeout(90_000)
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("console", lambda m: m.type == "error" and self.problems.append(m.text))
        self.page.on("dialog", lambda dialog: self.problems.append("a script ran"))
        self.page.route(lambda url: not url.startswith(base), self._refuse)

    def _refuse(self, route):
        self.problems.append(f"asked for {route.request.url}")
        route.abort()

    def open(self, address):
        self.page.goto("about:blank")
        self.page.goto(f"{self.base}#{address}")
        return self.settled()

    def settled(self):
        # The page takes a moment to notice a new address.
        self.page.wait_for_timeout(50)
        self.page.wait_for_selector(SETTLED)
        return self.page
