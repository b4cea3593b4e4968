"""Follows every link on every page of a run, through the routes that the browser calls.

Where a link lands is checked against what the row shows and what the event's panel shows, and never
against the link's own query.
"""

import json
import re
from collections import Counter, deque
from urllib.parse import parse_qsl, urlencode, urlsplit

from starlette.requests import Request

from steplens.core.errors import SteplensError
from steplens.ingest.library import Library
from steplens.readers.rules import TraceRules
from steplens.web.endpoints import all_endpoints

ENDPOINTS = {each.path: each for each in all_endpoints()}
KEPT = ("run", "rank", "steps")
# Flags of steplens that have a control on the page, or no use there.
OWN_FLAG = re.compile(
    r"(?<![\w-])--(rank|steps|step-marker|device|source|by|top|csv|json|on|what-if|method|tokens|"
    r"within|budget|serve|software|precision|optimizer|seq-len|global-batch|grad-accum)(?![\w-])"
    r"|steplens (diagnose|serving|memory|ranks|plan|ops|kernels)\b"
)


def letters(text):
    return re.sub(r"[^a-z]", "", text.lower())


class Crawl:
    """`max_rows` limits the links taken from each block, for a large run."""

    def __init__(self, folder, max_rows=None):
        self.library = Library(folder, TraceRules.load())
        self.max_rows = max_rows
        self.followed = Counter()
        self.faults = []

    def respond(self, route, **query):
        given = [(key, str(value)) for key, value in query.items() if value not in (None, "")]
        request = Request({"type": "http", "query_string": urlencode(given).encode()})
        return ENDPOINTS[route].handle(self.library, request)

    def get(self, route, **query):
        return json.loads(self.respond(route, **query).body)

    def blocks(self, state):
        """A page with its placeholders filled."""
        for block in self.get(f"pages/{state['page']}", **state)["blocks"]:
            if block["type"] == "later":
                yield from self.get(f"pages/{block['section']}", **state)["blocks"]
            else:
                yield block

    def run(self, name, old=None):
        tabs = self.get("pages/tabs", run=name)["tabs"]
        starts = [{"run": name, "page": tab} for tab in tabs if tab not in ("timeline", "compare")]
        starts += [{"run": name, "page": "compare", "old": old}] if old else []
        queue = deque(starts)
        seen = set()
        while queue:
            state = queue.popleft()
            if (key := str(sorted(state.items()))) not in seen:
                seen.add(key)
                try:
                    queue += list(self._visit(state, tabs))
                except SteplensError as error:
                    self.faults.append(f"{state}: {error}")
        return self.faults

    def _visit(self, state, tabs):
        for block in self.blocks(state):
            where = f"{state['page']}, {block.get('title')}"
            self._check_words(where, block, tabs)
            if block.get("csv"):
                url = urlsplit(block["csv"])
                text = self.respond(
                    url.path.removeprefix("api/"), **dict(parse_qsl(url.query))
                ).body
                if text.count(b"\n") < 2:
                    self.faults.append(f"{where}: its CSV has no row")
            for link, shown in list(self._links(block))[: self.max_rows]:
                base = (
                    {key: state[key] for key in KEPT if key in state} if "page" in link else state
                )
                target = {k: v for k, v in (base | link).items() if v not in (None, "")}
                self.followed[where.split(" at ")[0].split(" within ")[0]] += 1
                if target["page"] != "timeline":
                    yield target
                elif fault := self._check_timeline(target, block.get("title"), shown):
                    self.faults.append(f"{where}, {str(shown)[:200]}: {fault}")

    def _check_words(self, where, block, tabs):
        texts = [
            block.get("text"),
            block.get("error"),
            *(n["text"] for n in block.get("notes", ())),
        ]
        texts += [] if block["type"] == "code" else block.get("lines", [])
        for item in block.get("items", ()):
            texts += [item.get("fix"), *item.get("lines", ())]
        for text in filter(None, texts):
            named = {name.lower() for name in re.findall(r"the ([A-Z][a-z]+) page", text)}
            if OWN_FLAG.search(text) or named - {*tabs, "plan"}:
                self.faults.append(f"{where} says: {text}")

    def _links(self, block):
        """Each link, with the values that the user sees beside it."""
        if block["type"] == "table":
            titles = [column["title"] for column in block["columns"]]
            for row in (row for row in block["rows"] if row["link"]):
                yield row["link"], dict(zip(titles, row["keys"], strict=True))
        elif block["type"] == "figure" and block["links"]:
            yield from self._points(block)
        # Every other choice of a menu is the same page with another name in it.
        elif block["type"] == "choice" and not block.get("as_menu"):
            for value, _ in block["options"]:
                yield dict.fromkeys(block["resets"]) | {block["name"]: value}, {}
        yield from ((item["link"], item) for item in block.get("items", ()) if item["link"])
        if block.get("action") and block["type"] != "form":
            yield block["action"][1], {}

    def _points(self, block):
        traces = block["figure"]["data"]
        if traces[0]["type"] == "heatmap":
            lists = zip(block["links"], traces[0]["hovertext"], strict=True)
        elif any(isinstance(each, list) for each in block["links"]):
            texts = (trace.get("hovertext", ()) for trace in traces)
            lists = zip(block["links"], texts, strict=False)
        else:
            lists = [(block["links"], traces[0].get("hovertext") or traces[0]["text"])]
        for links, texts in lists:
            pairs = zip(links, texts, strict=bool(links))
            yield from ((link, {"hover": text}) for link, text in pairs if link)

    def _check_timeline(self, target, title, shown):
        run = {"run": target["run"], "below": target.get("below")}
        layout = self.get("timeline/layout", **run)
        if "below" in target:
            return None if len(layout["aligned"]) == 2 else "the runs are not aligned"
        if "show" in target:
            return self._check_step(run, layout["parts"], target["show"], shown)
        if "event" in target:
            rank, capture, row = map(int, target["event"].split(":"))
            places = [(part["rank"], part["capture"]) for part in layout["parts"]]
            event = self.get("timeline/event", **run, part=places.index((rank, capture)), event=row)
            return None if event["duration_ns"] == shown["duration_ns"] else "another event"
        for hit in (0, -1):
            found = self.get("timeline/search", **run, of=target["of"], hit=hit)
            if not found["count"]:
                return "it is dead"
            event = self.get("timeline/event", **run, part=found["part"], event=found["event"])
            if event["place"] is None and event["kind"] not in ("allocation", "instant"):
                return f"{event['name']} is on no track"
            if not is_what_it_names(title or "", shown, event, found["count"]):
                return f"it opens {event['kind']} {event['name'][:99]}, one of {found['count']}"
        return None

    def _check_step(self, run, parts, place, shown):
        rank, capture, *span = map(int, place.split(":"))
        if not any((part["rank"], part["capture"]) == (rank, capture) for part in parts):
            return "there is no such capture"
        if not span:
            return None if shown.get("rank", rank) == rank else "another rank"
        rows = self.get("steps", run=run["run"], rank=rank)["rows"]
        steps = [
            r for r in rows if [r["capture"], r["start_ns"], r["duration_ns"]] == [capture, *span]
        ]
        number = re.search(r"[Ss]tep (\d+)", shown.get("hover", ""))
        if not steps or (number and int(number[1]) not in [step["step"] for step in steps]):
            return "another step"
        return None if shown.get("kind", steps[0]["kind"]) == steps[0]["kind"] else "another kind"


def is_what_it_names(title, row, event, count):
    args = event["args"] or ""
    names = " ".join(filter(None, (event["name"], event["title"], event["op"], args)))
    is_work = event["kind"] in ("kernel", "collective", "copy", "memset")

    def has(text):
        """Tables shorten a name, and drop its numbers."""
        return all(word in letters(names) for word in re.findall(r"[a-z]{3,}", text.lower()))

    if title == "Operators":
        dims = json.loads(args or "{}").get("Input Dims")
        shapes = (row.get("input shapes") or "").removesuffix("…")
        is_shape = not dims or json.dumps(dims, separators=(",", ":")).startswith(shapes)
        # The ops of a graph or of a compiled program are given by their kernels.
        return is_work or (event["name"] == row["op"] and count >= row["calls"] and is_shape)
    if title == "Kernels":
        return is_work and has(row["kernel"].split("<")[0]) and count == row["calls"]
    if title == "Regions":
        return is_work or (has(row["region"]) and count == row["calls"])
    if title == "Modules":
        is_module = event["kind"] == "module" and count == row["calls"]
        return has(row["module"].split("/")[-1]) if is_module or not is_work else True
    if title == "Ops against the peaks":
        return count >= row["calls"] and (is_work or has(row["op"]))
    if title in ("Collectives", "Each group"):
        # One generic kernel does any operation, and a send is listed with its receive.
        operation = letters(row.get("operation") or "").replace("sendrecv", "")
        return ("collective" in event["kind"] or is_work) and operation in letters(names)
    if title.startswith("Each ") or title.endswith("take most time"):
        return has((row.get("kernel") or row.get("op") or row["name"]).split("<")[0])
    if title == "Result":
        return event["name"].startswith(row["name"].removesuffix("…"))
    if title.startswith("Alive at"):
        return is_work or event["name"] == row["made by"]
    return True
