"""Times each page of the web app on traces that are already in the cache.

    python benchmarks/pages.py TRACE...

Each page is asked of a server that has just started, so nothing of the run is in memory, although
the code is imported. `first` is the time until the page shows, `whole` until its last section does,
and `again` that of a second visit. The browser's own time is not counted.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request

from steplens.ingest.library import Library
from steplens.readers.rules import TraceRules
from steplens.web.endpoints import all_endpoints

ENDPOINTS = {each.path: each for each in all_endpoints()}
TARGET_SECONDS = 1
LANES_ON_SCREEN = 55
WIDTH_PIXELS = 1700
STATES: dict[str, dict[str, str]] = {"predict": {"on": "h200"}, "compare": {"old": "."}}


def ask(library: Library, route: str, **query: object) -> Any:
    request = Request({"type": "http", "query_string": urlencode({"run": ".", **query}).encode()})
    return json.loads(bytes(ENDPOINTS[route].handle(library, request).body))


def open_timeline(library: Library) -> None:
    ask(library, "timeline/layout")
    capture = ask(library, "timeline/tracks", part=0)
    lanes = [
        f"0:{number}:{lane}-{lane}"
        for number, track in enumerate(capture["tracks"])
        for lane in range(1 if track["kind"] == "python" else track["lanes"] or 1)
    ]
    view = {"start": capture["start_ns"], "end": capture["end_ns"], "width": WIDTH_PIXELS}
    ask(library, "timeline/slices", lanes=",".join(lanes[:LANES_ON_SCREEN]), **view)


def visit(library: Library, page: str) -> tuple[float, float]:
    """The seconds until the page shows, and until it is whole."""
    start = time.perf_counter()
    get = partial(ask, library, **STATES.get(page, {}))
    get("pages/tabs")
    blocks = [] if page == "timeline" else get(f"pages/{page}")["blocks"]
    if page == "timeline":
        open_timeline(library)
    first = time.perf_counter() - start
    for block in blocks:
        if block["type"] == "later":
            get(f"pages/{block['section']}")
    return first, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--pages", nargs="*", help="only these")
    arguments = parser.parse_args()
    for trace in arguments.traces:
        tabs = ask(Library(trace, TraceRules.load()), "pages/tabs")["tabs"]
        small = Library(Path(__file__).parents[1] / "src/steplens/cli/demo", TraceRules.load())
        for page in arguments.pages or tabs:
            visit(small, page)
            library = Library(trace, TraceRules.load())
            first, whole = visit(library, page)
            again = visit(library, page)[1]
            verdict = "" if first <= TARGET_SECONDS else "  over the target"
            print(
                f"{trace.name:22} {page:12} first {first:5.2f} s  whole {whole:5.2f} s  "
                f"again {again:5.2f} s{verdict}",
                flush=True,
            )


if __name__ == "__main__":
    main()
