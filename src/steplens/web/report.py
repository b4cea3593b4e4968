"""The report: a run or a comparison, with a timeline, in one HTML file of under 10 MB."""

import base64
import hashlib
import html
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from steplens.analysis.event_query import EventQuery, query_text
from steplens.api.timeline import RunTimeline
from steplens.core.errors import SteplensError
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT
from steplens.store.dataset import Dataset
from steplens.views.scripts import bundle, static_text
from steplens.views.serialization import to_json
from steplens.views.text import printable, truncate
from steplens.web.embedding import Embedded, embed, pack
from steplens.web.excerpts import EventId, choose_excerpts
from steplens.web.pages import blocks
from steplens.web.pages.blocks import PageBlock
from steplens.web.pages.links import Link
from steplens.web.pages.registry import REPORT_PAGES, tabs_of
from steplens.web.results import ServedRun

MAX_BYTES = 10_000_000
# The pages may take this share of the room beside the scripts. The timeline gets all that is left.
_PAGES_SHARE = 0.4
# Beside the typical and the worst step, all evidence together counts as this much of one.
_EVIDENCE_WEIGHT = 0.4
# Links grow once they name an excerpt, by less than this share of the pages.
_LINK_GROWTH = 0.5
# For the markup, and the titles and remarks of the excerpts.
_RESERVED_BYTES = 50_000
_MAX_EVIDENCE = 6
_MAX_TITLE_CHARS = 200
_ROW_LIMITS = (300, 50, 10)
_NEED_A_SERVER = ("choice", "editor", "form")
_NAME_MEMBERS = {"op", "kernel", "name", "named"}
_GENERATOR_TAG = '<meta name="generator" content="steplens">'

_Pages = Mapping[str, list[PageBlock]]


def plotly_script() -> Path:
    """The copy in Plotly's wheel, so that viewing needs no network."""
    if not (spec := find_spec("plotly")) or not spec.origin:
        raise SteplensError(
            "plotly is not installed; install steplens again, with its dependencies"
        )
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def run_report(title: str, run: ServedRun) -> bytes:
    by_name = {page.__name__: page for page in REPORT_PAGES}
    pages = {name: by_name[name](run) for name in tabs_of(run.whole) if name in by_name}
    return _report(title, pages, {"": run.dataset})


def comparison_report(title: str, page: list[PageBlock], runs: Mapping[str, Dataset]) -> bytes:
    """`runs` has those that are no baseline files, each under a label such as `Old`."""
    return _report(title, {"compare": page}, runs)


def _report(title: str, pages: _Pages, runs: Mapping[str, Dataset]) -> bytes:
    plotly = plotly_script().read_bytes()
    packed_plotly = pack(plotly)
    script = bundle("report")
    style = static_text("style.css") + static_text("report.css")
    room = MAX_BYTES - _RESERVED_BYTES - len(packed_plotly) - len((script + style).encode())
    pages = _fit(pages, int(room * _PAGES_SHARE))
    pages_bytes = int(min(len(_inline(pages)) * (1 + _LINK_GROWTH), room * _PAGES_SHARE))
    # A comparison's links do not say which of its runs they mean.
    is_one_run = "" in runs
    items = (item for page in pages.values() for block in page for item in block.get("items", ()))
    evidence = list(dict.fromkeys(filter(None, (_evidence_of(item.get("link")) for item in items))))
    excerpts = _embed_runs(runs, evidence[:_MAX_EVIDENCE] if is_one_run else [], room - pages_bytes)
    links = _Links(list(pages), excerpts if is_one_run else [])
    offline = {name: list(map(links.of_block, page)) for name, page in pages.items()}
    room -= sum(len(each.packed or "") for each in excerpts)
    data = {"pages": _fit(offline, room), "excerpts": list(map(_describe, excerpts))}
    hashes = (hashlib.sha256(each).digest() for each in (plotly, script.encode()))
    allowed = " ".join(f"'sha256-{base64.b64encode(each).decode()}'" for each in hashes)
    policy = f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data:"
    name = html.escape(printable(truncate(title, _MAX_TITLE_CHARS)))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
{_GENERATOR_TAG}
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{name} · steplens</title>
<style>{style}</style>
</head>
<body>
<header>
<span class="brand">steplens</span><span class="subject">{name}</span><nav id="pages"></nav>
</header>
<main id="main"></main>
<script type="application/json" id="data">{_inline(data).decode()}</script>
<script type="text/plain" id="plotly">{packed_plotly}</script>
<script type="module">{script}</script>
</body>
</html>
""".encode()


def _inline(data: object) -> bytes:
    """JSON that cannot end the script element that holds it."""
    return to_json(data).replace(b"<", b"\\u003c")


def _fit(pages: _Pages, max_bytes: int) -> _Pages:
    """Drops the controls that need a server, and cuts the largest blocks until all of them fit."""
    kept = {
        (name, at): _first_rows(block, _ROW_LIMITS[0])
        for name, page in pages.items()
        for at, block in enumerate(page)
        if block["type"] not in _NEED_A_SERVER
    }
    sizes = {place: len(_inline(block)) for place, block in kept.items()}
    while sum(sizes.values()) > max_bytes:
        place = max(sizes, key=sizes.__getitem__)
        kept[place] = _smaller(kept[place])
        sizes[place] = len(_inline(kept[place]))
    return {name: [block for (own, _), block in kept.items() if own == name] for name in pages}


def _first_rows(block: PageBlock, limit: int) -> PageBlock:
    """A table says by itself how many of its rows it shows."""
    return block | {"rows": block["rows"][:limit]} if "rows" in block else block


def _smaller(block: PageBlock) -> PageBlock:
    for limit in _ROW_LIMITS:
        if len(block.get("rows", ())) > limit:
            return _first_rows(block, limit)
    title = truncate(block.get("title") or "This part", _MAX_TITLE_CHARS)
    return blocks.empty(f"{title}: left out", "It is too large for a report; use steplens serve.")


def _embed_runs(
    runs: Mapping[str, Dataset], evidence: Sequence[EventId], max_bytes: int
) -> list[Embedded]:
    """Each excerpt gets its share of the room that those before it have left."""
    wanted = []
    for label, dataset in runs.items():
        if dataset.parts[0].info.format not in (MEMORY_SNAPSHOT, FLIGHT_RECORD):
            timeline = RunTimeline(dataset)
            for each in choose_excerpts(timeline.runs[0].index, evidence):
                title = f"{label}, {each.title.lower()}" if label else each.title
                wanted.append((timeline, replace(each, title=title)))
    each_evidence = _EVIDENCE_WEIGHT / max(sum(bool(each.evidence) for _, each in wanted), 1)
    weights = [each_evidence if each.evidence else 1 for _, each in wanted]
    embedded: list[Embedded] = []
    for at, (timeline, excerpt) in enumerate(wanted):
        event = excerpt.evidence
        if event and any(each.has(event) for each in embedded):
            continue
        fitted = embed(timeline, excerpt, int(max_bytes * weights[at] / sum(weights[at:])))
        if not event or fitted.has(event):
            embedded.append(fitted)
            max_bytes -= len(fitted.packed or "")
    return embedded


def _describe(embedded: Embedded) -> dict[str, Any]:
    text = {"title": embedded.excerpt.title, "detail": embedded.excerpt.detail}
    return text | {"remarks": embedded.remarks, "packed": embedded.packed}


class _Links:
    """Keeps the links whose target is in the report, and names the excerpt that has it."""

    def __init__(self, pages: Sequence[str], excerpts: Sequence[Embedded]) -> None:
        self._pages = pages
        self._excerpts = excerpts
        # A query abbreviates a long name, so names are looked up as a query would have them.
        self._searches = {
            query_text(name=name): {"page": "timeline", "excerpt": at, "search": name}
            for at, each in reversed(list(enumerate(excerpts)))
            for name in each.names
        }

    def of_block(self, block: PageBlock) -> PageBlock:
        offline = {key: value for key, value in block.items() if key not in ("csv", "links")}
        for key in {"rows", "items"} & offline.keys():
            offline[key] = [each | {"link": self._link(each.get("link"))} for each in offline[key]]
        if action := offline.get("action"):
            offline["action"] = (link := self._link(action[1])) and (action[0], link)
        if block["type"] in ("figure", "headline"):
            offline["lines"] = [line for line in offline["lines"] if not line.startswith("Click")]
        return offline

    def _link(self, link: Link | None) -> Link | None:
        if event := _evidence_of(link):
            holders = (at for at, each in enumerate(self._excerpts) if each.has(event))
            return next(({**(link or {}), "excerpt": at} for at in holders), None)
        if link and "of" in link:
            return self._search(link)
        return link if link and link.keys() == {"page"} and link["page"] in self._pages else None

    def _search(self, link: Link) -> Link | None:
        """A search finds the same events as a query that asks for a name and nothing more."""
        members = dict(EventQuery.parse(str(link["of"])).members)
        # This member is only the title.
        members.pop("work", None)
        if len(members) != 1 or not members.keys() <= _NAME_MEMBERS:
            return None
        search = self._searches.get(query_text(name=next(iter(members.values()))))
        return search and {**link, "of": None, **search}


def _evidence_of(link: Link | None) -> EventId | None:
    """The first event that a finding's link leads to."""
    if (
        not link
        or "of" not in link
        or (query := EventQuery.parse(str(link["of"]))).subject != "finding"
    ):
        return None
    rank, capture, rows = query.evidence
    return EventId(rank, capture, rows[0])


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR_TAG.encode() in file.read(200)
