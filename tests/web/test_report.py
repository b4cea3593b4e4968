"""The report works from its one file, has the server's timeline, and stays small."""

import random

import pytest

import steplens
from steplens.api.timeline import RunTimeline
from steplens.web import report
from steplens.web.excerpts import choose_excerpts
from tests import traces
from tests.machine import Rank, repeated, repeated_on, write_job
from tests.web.conftest import HOSTILE
from tests.web.reports import assert_same_as_server, drawn, offline_source, report_data
from tests.web.serving import SETTLED


@pytest.fixture
def write_report(cli, tmp_path):
    def written(*arguments):
        assert cli("report", *arguments, "-o", tmp_path / "report.html", "--overwrite").code == 0
        return tmp_path / "report.html"

    return written


@pytest.fixture
def open_report(write_report, tab_on):
    def opened(*arguments, address=""):
        tab = tab_on(write_report(*arguments).as_uri())
        tab.open(address)
        return tab

    return opened


@pytest.fixture
def uneven(tmp_path):
    """Steps 5 to 10. Step 7 alone runs `rare`, for 9 ms, and step 9 alone waits for its loader."""
    rank = Rank()
    for number, length in enumerate([1000, 1100, 1000, 1020, 1000, 980], start=5):
        with rank.step():
            rank.load(4000 if number == 9 else 10)
            rank.op(length)
            if number == 7:
                rank.op(9000, "rare")
            rank.sync()
    return write_job(tmp_path / "uneven", [rank])


def captions(path):
    return [(each["title"], each["detail"].split(",")[0]) for each in report_data(path)["excerpts"]]


@pytest.mark.parametrize("runs", [["hostile"], ["pair/old", "pair/new"]])
def test_a_report_needs_nothing_else(logs, open_report, runs):
    tab = open_report(*(logs / run for run in runs))
    page = tab.page
    assert page.inner_text("h1").startswith("Slower" if len(runs) > 1 else "Typical step")
    assert page.query_selector(".figure[data-drawn]")
    names = page.locator("nav a").all_text_contents()
    assert "timeline" in names
    for name in names:
        page.locator("nav a", has_text=name).click()
        page.wait_for_selector(f"nav [aria-current=page]:text-is('{name}')")
        page.wait_for_selector(SETTLED)
        assert not page.query_selector("main a:not([download], [href^='#']), main img")


def test_the_timeline_has_the_typical_and_the_worst_step(uneven, write_report, open_report):
    assert captions(write_report(uneven))[:2] == [
        ("Typical step", "step 8"),
        ("Worst step", "step 7"),
    ]
    assert captions(write_report(uneven, "--steps", "5-6,10"))[1] == ("Worst step", "step 6")
    tab = open_report(uneven, address="page=timeline")
    page = tab.page
    search = page.get_by_label("Search the timeline")
    search.fill("rare")
    search.press("Enter")
    page.get_by_text("Nothing has that name").wait_for()
    page.get_by_role("button", name="Worst step").click()
    tab.settled()
    search.fill("gemm")
    search.press("Shift+Enter")
    page.wait_for_selector(".panel:has-text('9.00 ms'):has-text('rare')")
    search.press("Escape")
    page.keyboard.press("m")
    page.wait_for_selector(".panel:has-text('busy for 100%')")
    page.reload()
    page.wait_for_selector(".panel:has-text('9.00 ms')")


def test_the_device_is_not_left_empty_while_the_host_starts_the_step(tmp_path):
    def program(rank):
        rank.load(300)
        rank.op(1000)

    run = steplens.open(write_job(tmp_path, [repeated(program, steps=6)]))
    excerpt = choose_excerpts(RunTimeline(run._dataset).runs[0].index, [])[0]
    query = f"select min(start_ns) from events where kind = 'loader' and step = {excerpt.step}"
    step = run.steps().filter(step=excerpt.step).row(0, named=True)
    earliest_ns = step["start_ns"] - step["duration_ns"]
    assert excerpt.start_ns <= max(run.sql(query).item(), earliest_ns) < step["start_ns"]


def test_each_link_leads_to_what_it_names(uneven, open_report):
    tab = open_report(uneven)
    page = tab.page
    page.locator(".finding", has_text="data loader").get_by_role("link").click()
    tab.settled()
    page.wait_for_selector(".panel h2:has-text('DataLoader')")
    assert "step 9" in page.inner_text(".excerpts [aria-pressed=true]")
    tab.open("page=operators").get_by_role("link", name="rare", exact=True).first.click()
    page.wait_for_selector(".panel h2:text-is('rare')")
    page.get_by_role("button", name="Critical path").click()
    page.get_by_text("Traced in step 7").wait_for()


def test_a_comparison_has_the_steps_of_each_run_that_has_events(logs, tmp_path, write_report):
    old, new = logs / "pair/old", logs / "pair/new"
    assert {title.split(",")[0] for title, _ in captions(write_report(old, new))} == {"Old", "New"}
    baseline = steplens.baseline(old, tmp_path / "old.json")
    assert {title.split(",")[0] for title, _ in captions(write_report(baseline, new))} == {"New"}


@pytest.mark.parametrize("run", ["hostile", "demo"])
def test_the_timeline_answers_as_the_servers_does(logs, write_report, browser, run):
    page = browser.new_page()
    ask = offline_source(page, report_data(write_report(logs / run))["excerpts"][0])
    assert assert_same_as_server(ask, RunTimeline(steplens.open(logs / run)._dataset), 2) > 3
    assert bool(ask("search", text=HOSTILE)["count"]) == (run == "hostile")
    page.close()


def test_of_many_ranks_it_names_those_left_out(tmp_path, write_report):
    ranks = repeated_on(20, lambda ranks: [r.op(500 if r.number == 18 else 100) for r in ranks], 1)
    excerpts = report_data(write_report(write_job(tmp_path / "many", ranks)))["excerpts"]
    assert "of rank 18" in excerpts[0]["detail"]
    assert excerpts[0]["remarks"] == ["Ranks 15-17,19 left out."]


def test_what_does_not_fit_is_merged_and_said(tmp_path, write_report, browser, monkeypatch):
    """The limit is lowered for a small trace. `benchmarks/report_size.py` has large ones."""
    noise = random.Random(0)
    events = [traces.step(1, 0, 100_000), traces.kernel("long", 60_000, 30_000)]
    for start in range(0, 60_000, 10):
        events += [traces.kernel(f"{noise.getrandbits(256):x}", start, 4)]
    path = traces.write(tmp_path / "dense.json", events)
    limit = write_report(path).stat().st_size - 350_000
    monkeypatch.setattr(report, "MAX_BYTES", limit)
    written = write_report(path)
    assert written.stat().st_size < limit
    excerpt = report_data(written)["excerpts"][0]
    assert "short events merged" in excerpt["remarks"][0]
    page = browser.new_page()
    ask = offline_source(page, excerpt)
    (lane,) = drawn(ask("slices", lanes="0:1:0-0", start=0, end=100_000_000, width=100))
    assert lane["count"].sum() == 6001 and lane["count"][-1] == 1
    assert lane["busy"][:-1].mean() / 255 == pytest.approx(0.4, abs=0.02)
    assert ask("totals", parts="0", start=70_000_000, end=80_000_000)["busy_ns"] == 10_000_000
    with pytest.raises(Exception, match="merged here"):
        ask("totals", parts="0", start=0, end=80_000_000)
    page.close()


def test_a_report_keeps_to_the_chosen_ranks_and_steps(logs, write_report):
    path = write_report(logs / "demo", "--rank", "1-3", "--steps", "4-5")
    assert "3 ranks, CPU, 2 steps" in path.read_text("utf-8")
    assert all(detail[:6] in ("step 4", "step 5") for _, detail in captions(path))


def test_a_report_replaces_only_a_report(cli, logs, tmp_path):
    path = tmp_path / "r.html"
    path.write_text("mine")
    assert "not a report" in cli("report", logs / "gpu", "-o", path, "--overwrite").refusal
    path.unlink()
    assert cli("report", logs / "gpu", "-o", path).code == 0
    assert "--overwrite" in cli("report", logs / "gpu", "-o", path).refusal
    assert cli("report", logs / "gpu", "-o", path, "--overwrite").code == 0
