"""Takes the README's picture: the demo's timeline, at its top finding."""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import steplens

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))
from tests.web.serving import CHROMIUM, QUIET, Tab, served  # noqa: E402

DEMO = ROOT / "src/steplens/cli/demo"


def main() -> None:
    run = steplens.open(DEMO)
    event = run.diagnose().findings["evidence"][0][0]
    first, last = (
        event["start_ns"] - event["duration_ns"] // 10,
        event["start_ns"] + 4 * event["duration_ns"],
    )
    view = f"rank=1,2&from={first}&to={last}&event={event['rank']}:0:{event['event']}"
    with (
        tempfile.TemporaryDirectory() as cache,
        served(DEMO, cache) as base,
        sync_playwright() as playwright,
    ):
        tab = Tab(playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET), base, 1280, 800)
        tab.open(f"run=.&page=timeline&{view}").screenshot(path=ROOT / "docs/timeline.png")


if __name__ == "__main__":
    main()
