"""Runs a notebook in JupyterLab, drives its timeline in Chromium, and saves screenshots.

    python scripts/check_jupyterlab.py LAB_PYTHON OUTPUT_FOLDER [TRACES]

LAB_PYTHON has jupyterlab, anywidget and plotly. The kernel is this Python, so the two can share
nothing but the kernel's connection, as with a remote kernel.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import Page, sync_playwright

from steplens.cli.parser import DEMO_FOLDER

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
DRAWN = "canvas[data-current=true]"


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@contextmanager
def jupyterlab(python: str, folder: Path) -> Iterator[str]:
    """Gives the address of `check.ipynb`."""
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel = {"argv": command, "display_name": "steplens", "language": "python"}
    write_json(folder / "data/kernels/steplens/kernel.json", kernel)
    settings = folder / "config/lab/user-settings/@jupyterlab"
    news = {"fetchNews": "false", "checkForUpdates": False}
    write_json(settings / "apputils-extension/notification.jupyterlab-settings", news)
    write_json(
        settings / "extensionmanager-extension/plugin.jupyterlab-settings", {"enabled": False}
    )
    token = secrets.token_hex()
    places = {f"JUPYTER_{n.upper()}_DIR": str(folder / n) for n in ("data", "config", "runtime")}
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
    ]
    command = [python, "-m", "jupyterlab", "--log-level=ERROR", *flags, *OFFLINE]
    environment = os.environ | places | {"JUPYTER_TOKEN": token}
    with subprocess.Popen(command, cwd=folder, env=environment) as server:
        try:
            while not (found := list(folder.glob("runtime/jpserver-*.json"))):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.5)
            time.sleep(1)
            yield f"{json.loads(found[0].read_text())['url']}lab/tree/check.ipynb?token={token}"
        finally:
            server.terminate()


def command(page: Page, name: str, **arguments: object) -> None:
    page.evaluate("([n, a]) => void jupyterapp.commands.execute(n, a)", [name, arguments])


def drive(page: Page, output: Path, cells: int) -> None:
    page.get_by_text("steplens | Idle").wait_for()
    command(page, "application:toggle-left-area")
    command(page, "notebook:run-all-cells")
    page.wait_for_selector(DRAWN)
    page.wait_for_selector(".js-plotly-plot")
    canvas = page.locator(".steplens-timeline canvas")
    before = canvas.screenshot()
    canvas.click(position={"x": 600, "y": 10})
    # In JupyterLab these would add a cell, delete one, and make one Markdown.
    for key in "wwaddm":
        page.keyboard.press(key)
    search = page.get_by_label("Search the timeline")
    search.press_sequentially("add")
    search.press("Shift+Enter")
    page.wait_for_selector(".steplens-timeline .panel h2")
    page.wait_for_selector(DRAWN)
    assert canvas.screenshot() != before, "the timeline did not move"
    assert page.locator(".jp-CodeCell").count() == cells, "a key reached the notebook"
    page.screenshot(path=output / "light.png")
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    page.wait_for_selector(f".steplens-timeline[data-theme=dark] {DRAWN}")
    page.wait_for_selector("#jupyterlab-splash", state="detached")
    page.wait_for_selector(".js-plotly-plot .main-svg")
    page.screenshot(path=output / "dark.png")


def main(python: str, output: str, traces: str = str(DEMO_FOLDER)) -> None:
    opening = f"import steplens\nrun = steplens.open({str(Path(traces).resolve())!r})"
    cells = [opening, "run.summary()", "run.ranks()", "run.ops()", "run.timeline()"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "steplens", "display_name": "steplens"}
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        nbformat.write(notebook, Path(folder, "check.ipynb"))
        with jupyterlab(python, Path(folder)) as address:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=QUIET
            )
            page = browser.new_page(viewport={"width": 1280, "height": 4000})
            page.set_default_timeout(90_000)
            page.route(lambda url: not url.startswith(address[:17]), lambda route: route.abort())
            page.goto(address)
            try:
                drive(page, Path(output), len(cells))
            finally:
                page.screenshot(path=Path(output, "last.png"))
    print(f"The timeline works in JupyterLab. Screenshots are in {output}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
