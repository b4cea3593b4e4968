"""The pages of a run, or a comparison, as one HTML file that needs nothing else."""

import base64
import hashlib
import html
import re
from collections.abc import Mapping
from pathlib import Path

from steplens.store.capture import MEMORY_SNAPSHOT
from steplens.store.dataset import Dataset
from steplens.views.machine import to_json
from steplens.views.names import printable
from steplens.web.answers import Answers
from steplens.web.assets import STATIC, plotly_script
from steplens.web.library import Once
from steplens.web.pages import OF_ONE_RUN
from steplens.web.pages.blocks import Block
from steplens.web.pages.memory import memory
from steplens.web.pages.overview import overview
from steplens.web.pages.scope import Scope

# In the order in which they import each other.
_MODULES = ("dom", "table", "figure", "form", "blocks", "report")
_IMPORT, _EXPORT = re.compile(r"^import .*?;\n", re.M | re.S), re.compile(r"^export ", re.M)
_FOR_A_SERVER = ("choice", "editor")
_MAX_ROWS, _ANSWERS_KEPT = 300, 8
_MARK = '<meta name="generator" content="steplens">'


def pages_of(dataset: Dataset, steps: str | None) -> dict[str, list[Block]]:
    scope = Scope(Answers(dataset, Once(_ANSWERS_KEPT)), run=".", steps=steps)
    is_snapshot = dataset.parts[0].info.format == MEMORY_SNAPSHOT
    chosen = (memory, overview) if is_snapshot else OF_ONE_RUN
    return {page.__name__: page(scope) for page in chosen}


def report_html(title: str, pages: Mapping[str, list[Block]]) -> bytes:
    own = "".join((STATIC / f"{name}.js").read_text("utf-8") for name in _MODULES)
    scripts = [plotly_script().read_text("utf-8"), _EXPORT.sub("", _IMPORT.sub("", own))]
    hashes = (base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts)
    allowed = " ".join(f"'sha256-{each}'" for each in hashes)
    policy = f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data:"
    kept = {
        name: [_still(b) for b in each if b["type"] not in _FOR_A_SERVER]
        for name, each in pages.items()
    }
    data = to_json(list(kept.items())).decode().replace("<", "\\u003c")
    name = html.escape(printable(title))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
{_MARK}
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{name} · steplens</title>
<style>{(STATIC / "style.css").read_text("utf-8")}</style>
</head>
<body>
<header>
<span class="brand">steplens</span><span class="subject">{name}</span><nav id="pages"></nav>
</header>
<main id="main"></main>
<script type="application/json" id="data">{data}</script>
<script>{scripts[0]}</script>
<script type="module">{scripts[1]}</script>
</body>
</html>
""".encode()


def _still(block: Block) -> Block:
    """Without what leads to the server, and small enough to attach."""
    still = {key: value for key, value in block.items() if key not in ("csv", "links")}
    for key in {"rows", "items"} & still.keys():
        still[key] = [each | {"link": None} for each in still[key][:_MAX_ROWS]]
    if block["type"] == "figure":
        still["lines"] = [line for line in still["lines"] if not line.startswith("Click")]
    return still


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK.encode() in file.read(200)
