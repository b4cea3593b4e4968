"""How fast the timeline answers as a run grows, what a tab takes, and twenty clients at once.

With no arguments it grows a real trace from `../shared` to 1 and 10 million events.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from ingest import HERE, Bench, Target
from playwright.sync_api import sync_playwright

sys.path.append(str(HERE.parent))
from tests.web.serving import CHROMIUM, QUIET, Tab, served

# Of the trace with stacks: 1 and 10 million events.
MEGABYTES = (305, 3050)
VIEWS, WIDTH, LANES_ON_SCREEN, CLIENTS = 400, 1700, 55, 20


def viewports(client: httpx.Client, count: int, seed: int) -> list[tuple[float, int]]:
    """Seconds and bytes of random views, from the whole run down to a microsecond."""
    rng, layout = random.Random(seed), client.get("timeline/tracks", params={"part": 0}).json()
    lanes = [
        f"0:{number}:{lane}-{lane}"
        for number, track in enumerate(layout["tracks"])
        for lane in range(track["lanes"] or 1)
    ]
    first, whole, costs = layout["start_ns"], layout["end_ns"] - layout["start_ns"], []
    for _ in range(count):
        length = int(1000 * (whole / 1000) ** min(rng.uniform(0, 1.1), 1))
        start, top = (
            first + rng.randint(0, max(whole - length, 0)),
            rng.randint(0, max(len(lanes) - LANES_ON_SCREEN, 0)),
        )
        view = {"start": start, "end": start + length, "width": WIDTH}
        view["lanes"] = ",".join(lanes[top : top + LANES_ON_SCREEN])
        began = time.perf_counter()
        answer = client.get("timeline/slices", params=view).raise_for_status()
        costs.append((time.perf_counter() - began, len(answer.content)))
    return costs


def tab_bytes(base: str) -> int:
    """The most that the tab's process has resident, while zooming and panning. Linux."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        tab, most = Tab(browser, base, 1920, 1080), 0
        tab.open("run=.&page=timeline")
        processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")
        ids = [each["id"] for each in processes["processInfo"] if each["type"] == "renderer"]
        for key in ("wwdwwawwdw" * 3 + "0") * 3:
            tab.page.keyboard.press(key)
            tab.settled()
            most = max(most, *(_resident(pid) for pid in ids))
        assert not tab.problems, tab.problems
        return most


def _resident(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) * 1024


def measured(trace: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=trace.parent) as cache, served(trace, cache) as base:

        def connected() -> httpx.Client:
            return httpx.Client(
                base_url=f"{base}api/", params={"run": "."}, timeout=600, trust_env=False
            )

        began = time.perf_counter()
        # All ask before the run has been read. Any error ends the benchmark.
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda seed: viewports(connected(), 5, seed), range(CLIENTS)))
        opening = time.perf_counter() - began
        seconds, sizes = zip(*viewports(connected(), VIEWS, 0), strict=True)
        found = {
            "events": connected().get("summary").json()["ranks"][0]["events"],
            "first_views_s": opening,
            "median_ms": 1000 * statistics.median(seconds),
            "p95_ms": 1000 * statistics.quantiles(seconds, n=20)[-1],
            "most_kb": max(sizes) / 1000,
            "tab_mb": tab_bytes(base) / 1e6,
        }
    print(
        trace.name, json.dumps({name: round(value, 1) for name, value in found.items()}), flush=True
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="your own files")
    parser.add_argument("--shared", type=Path, default=HERE.parents[1] / "shared")
    parser.add_argument("--work", type=Path, default=HERE / ".work", help="needs 5 GB free")
    options = parser.parse_args()
    for trace in options.traces:
        measured(trace)
    if options.traces:
        return
    options.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.work, 1)
    small, large = (measured(bench.tiled(options.shared, "stacks", size)) for size in MEGABYTES)
    results = [
        Target("millions of events", large["events"] / 1e6, at_least=10),
        Target("ms for a view, 95th percentile", large["p95_ms"], at_most=50),
        Target("kB in the largest view", large["most_kb"], at_most=1000),
        Target("95th percentile, large over small", large["p95_ms"] / small["p95_ms"], at_most=2),
        Target("MB in the tab", large["tab_mb"], at_most=300),
    ]
    print("", *results, sep="\n")
    sys.exit(not all(target.met for target in results))


if __name__ == "__main__":
    main()
