"""Takes the README's picture: the timeline of a GPU trace, at its longest kernel."""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import steplens

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))
from tests.web.serving import CHROMIUM, QUIET, Tab, served  # noqa: E402

CHOSEN = """select k.rank, k.capture, k.id, l.start_ns, k.start_ns + k.duration_ns
from events k join events l on (l.rank, l.capture, l.id) = (k.rank, k.capture, k.launch)
where k.kind = 'kernel' order by k.duration_ns desc limit 1"""


def main(trace: str) -> None:
    rank, capture, event, launched, ended = steplens.open(trace).sql(CHOSEN).row(0)
    room = max(ended - launched, 2_000_000)
    view = f"from={launched - room // 2}&to={ended + room // 2}&event={rank}:{capture}:{event}"
    with (
        tempfile.TemporaryDirectory() as cache,
        served(trace, cache) as base,
        sync_playwright() as playwright,
    ):
        tab = Tab(playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET), base, 1280, 720)
        tab.open(f"run=.&page=timeline&{view}").screenshot(path=ROOT / "docs/timeline.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
