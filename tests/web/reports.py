"""Reads a report's data, and checks its timeline against the server's, in a browser."""

import base64
import json
import re

import numpy as np

from steplens.api import timeline as routes
from steplens.views.scripts import bundle
from steplens.views.serialization import to_json
from steplens.views.slices import SLICE

_LOAD = """async ([script, packed]) => {
  const url = URL.createObjectURL(new Blob([script], {type: "text/javascript"}));
  window.source = await (await import(url)).embeddedSource(packed);
}"""


def report_data(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])


def offline_source(page, excerpt):
    page.evaluate(_LOAD, [bundle("embedded"), excerpt["packed"]])
    return lambda route, **asked: page.evaluate("([r, p]) => source(r, p)", [route, asked])


def drawn(reply):
    return [np.frombuffer(base64.b64decode(lane["slices"]), SLICE) for lane in reply["lanes"]]


def assert_same_as_server(ask, timeline, events_per_track=4):
    """Compares the slices, some events' details, and the totals. Returns how many events it saw."""
    places = [(p["rank"], p["capture"]) for p in routes.layout(timeline)["parts"]]
    seen = 0
    for part, capture in enumerate(ask("layout")["parts"]):
        own = places.index((capture["rank"], capture["capture"]))
        span = {"start": capture["start_ns"], "end": capture["end_ns"]}
        names = [track["name"] for track in routes.tracks(timeline, own)["tracks"]]
        for number, track in enumerate(ask("tracks", part=part)["tracks"]):
            if not track["lanes"] or names.count(track["name"]) > 1:
                continue
            lanes = f"0-{min(track['lanes'], 8) - 1}"
            found = drawn(ask("slices", lanes=f"{part}:{number}:{lanes}", width=1000, **span))
            lanes = f"{own}:{names.index(track['name'])}:{lanes}"
            expected = drawn(routes.slices(timeline, lanes, width=1000, **span))
            for lane, other in zip(found, expected, strict=True):
                assert lane["count"].sum() == other["count"].sum()
                # The two may round the edge of a bucket differently.
                assert np.isin(lane["row"], other["row"]).sum() >= 0.95 * len(lane) - 2
                wide = [each[each["x1"] - each["x0"] > 5].tolist() for each in (lane, other)]
                assert wide[0] == wide[1]
            rows = np.concatenate(found)["row"].tolist() if track["kind"] != "steps" else []
            for row in rows[:: len(rows) // events_per_track + 1]:
                _assert_same_event(
                    ask("event", part=part, event=row), routes.event(timeline, own, row)
                )
                seen += 1
        totals = ask("totals", parts=str(part), **span)
        expected = routes.totals(timeline, parts=str(own), **span)
        assert totals["busy_ns"] == expected["busy_ns"]
        assert totals["total"] == expected["total"] and _totals(totals) == _totals(expected)
    return seen


def _totals(reply):
    """Where the list is cut, either of two equal rows may be the last."""
    rows = [(row["total_ns"], row["name"], row["kind"], row["calls"]) for row in reply["rows"]]
    return sorted(row for row in rows if reply["total"] == len(rows) or row[0] > rows[-1][0])


def _assert_same_event(found, expected):
    expected = json.loads(to_json(expected))
    for field in (
        "name",
        "kind",
        "start_ns",
        "duration_ns",
        "step",
        "phase",
        "op",
        "args",
        "stack",
    ):
        assert found[field] == expected[field], (field, found[field], expected[field])
    ends = [{(a["event"], b["event"]) for a, b in each["arrows"]} for each in (found, expected)]
    # An arrow may lead out of the excerpt, unless it is the launch of work inside the step.
    assert ends[0] <= ends[1] or expected["hidden_arrows"]
