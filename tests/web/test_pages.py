"""The pages in a real browser."""

import csv
import re

import steplens
from tests import traces
from tests.web.conftest import HOSTILE
from tests.web.serving import served, state


def visit_every_page(tab, run, old):
    page = tab.open(f"run={run}")
    texts = {}
    for number, name in enumerate(page.locator("nav a").all_text_contents()[:-2], start=1):
        if number < 10:
            page.keyboard.press(str(number))
        else:
            page.get_by_role("navigation").get_by_role("link", name=name).click()
        page.wait_for_selector(f"nav [aria-current=page]:text-is('{name}')")
        if name == "compare":
            tab.settled().get_by_label("Compare with").select_option(old)
            page.wait_for_selector("h1")
        texts[name.lower()] = tab.settled().inner_text("main")
        assert "cannot be shown" not in texts[name.lower()]
    return texts


def test_every_page_of_a_real_cpu_run(tab):
    texts = visit_every_page(tab, "demo", "gpu")
    assert "Typical step 66.8 ms" in texts["overview"] and "aten::mm" in texts["operators"]
    assert "Rank 2 is last" in texts["distributed"] and "no GPU kernels" in texts["kernels"]


def test_every_page_of_real_gpu_runs(shared, tab_on, cache):
    with served(shared / "corpus", cache) as base:
        tab = tab_on(base)
        texts = visit_every_page(
            tab, "pair-qwen-0.5b/mi300x.json.gz", "pair-qwen-0.5b/h100.json.gz"
        )
        assert "Roofline" in texts["kernels"] and "Peak 2.22 GB" in texts["memory"]
        assert "Qwen2DecoderLayer" in texts["operators"] and "attn_fwd" in texts["compare"]
        assert "by rank and step" in tab.open("run=dlrm-8rank&page=distributed").inner_text("main")
        tab.page.goto("about:blank")


def test_names_stay_text(tab):
    texts = visit_every_page(tab, "hostile", "gpu")
    assert all(HOSTILE in texts[name] for name in ("operators", "memory", "sql"))
    for name in ("operators", "kernels", "compare&old=gpu"):
        assert not tab.open(f"run=hostile&page={name}").query_selector("main img, svg a")


def test_a_table_sorts_filters_downloads_and_survives_a_reload(tab):
    page = tab.open("run=demo&page=operators")
    table = page.locator("section:has(h2:text-is('Operators'))")
    table.get_by_role("button", name="calls").click()
    page.keyboard.press("/")
    page.keyboard.type("ADD")
    for _ in range(2):
        rows = [row.split("\t") for row in table.locator("tbody tr").all_inner_texts()]
        calls = [int(row[1].replace(",", "")) for row in rows]
        assert len(rows) > 1 and all("add" in row[0].lower() for row in rows)
        assert calls == sorted(calls, reverse=True)
        page.reload()
        tab.settled()
    with page.expect_download() as download:
        table.get_by_role("link", name="CSV").click()
    assert download.value.path().read_text().startswith("name,kind,calls")


def test_a_table_with_no_route_has_a_safe_csv_too(tab):
    page = tab.open("run=hostile&page=memory")
    with page.expect_download() as download:
        page.locator("section:has-text('Alive at')").get_by_role("link", name="CSV").click()
    cells = [
        cell for row in csv.reader(download.value.path().read_text().splitlines()) for cell in row
    ]
    assert f"'{HOSTILE}" in cells and HOSTILE not in cells and "4000" in cells


def test_findings_and_rows_lead_to_the_timeline_and_back(tab):
    page = tab.open("run=demo")
    page.get_by_role("link", name="See it on the timeline").first.click()
    assert "DataLoader" in tab.settled().inner_text(".panel h2")
    view = state(page)
    assert view["event"].startswith("2:0:") and 100e6 < int(view["to"]) - int(view["from"]) < 250e6
    page.go_back()
    tab.settled().get_by_role("link", name="aten::mm").first.click()
    assert tab.settled().inner_text(".panel h2") == "aten::mm"
    page.get_by_label("Next (N)").click()
    page.wait_for_selector("[role=status]:has-text('2 of')")


def test_moving_selecting_and_marking_on_the_timeline(tab):
    page = tab.open("run=gpu&page=timeline&from=0&to=100000")
    box = page.locator("canvas").bounding_box()

    def x(us):
        return 210 + (box["width"] - 210) * us / 100

    # Under the ruler, the rank's heading and the steps lies the first stream.
    page.mouse.click(x(35), box["y"] + 24 + 24 + 23 + 9)
    page.wait_for_selector(".panel h2:text-is('ampere_sgemm_128x64_nn')")
    assert "20.0 µs" in page.inner_text(".panel") and "train.py(9)" in page.inner_text(".panel")
    page.keyboard.press("m")
    page.wait_for_selector(".panel h2:has-text('20.0 µs marked; a device is busy for 100%')")
    page.keyboard.press("f")
    assert [state(page)[key] for key in ("from", "to")] == ["23000", "47000"]
    page.keyboard.press("w")
    assert [state(page)[key] for key in ("from", "to")] == ["27000", "43000"]
    page.keyboard.press("c")
    page.mouse.click(60, box["y"] + 24 + 12)
    before = state(page)
    assert (before["toggled"], before["critical"]) == ("0", "1")
    page.reload()
    assert (
        state(tab.settled()) == before
        and page.get_attribute("[title^=Fade]", "aria-pressed") == "true"
    )
    page.keyboard.press("?")
    assert "Frame the selection" in page.inner_text("dialog")


def test_a_later_capture_is_one_click_away(tab_on, tmp_path, cache):
    for step, start in ((1, 0), (9, 5_000_000)):
        traces.write(tmp_path / f"rank0_step{step}.json", traces.training(start=start), rank=0)
    with served(tmp_path, cache) as base:
        tab = tab_on(base)
        page = tab.open("run=.&page=timeline&toggled=0,1")
        assert int(state(page)["to"]) < 1e6
        page.mouse.click(400, page.locator("canvas").bounding_box()["y"] + 24 + 24 + 12)
        assert 4.9e9 < int(state(page)["from"]) < 5e9
        page.goto("about:blank")


def test_a_rank_leads_to_the_timeline_and_narrows_nothing(tab):
    page = tab.open("run=demo&page=distributed")
    page.locator("section:has(h2:text-is('Ranks'))").get_by_role("link", name="3").click()
    view = state(tab.settled())
    assert "rank" not in view and view["page"] == "timeline"
    assert "Only one rank is chosen" in tab.open("run=demo&page=distributed&rank=1").inner_text(
        "main"
    )


def test_the_canvas_shows_a_kernel_where_it_ran(tab):
    canvas = tab.open("run=gpu&page=timeline&from=0&to=100000&theme=light").locator("canvas")
    pixel = """(canvas, us) => {
        const x = 210 + (canvas.width - 210) * us / 100;
        return [...canvas.getContext("2d").getImageData(x, 74, 1, 1).data];
    }"""
    (red, green, *_), idle = canvas.evaluate(pixel, 43), canvas.evaluate(pixel, 47)
    assert green > red + 40 and idle == [255] * 4


def test_the_memory_cursor(tab):
    assert "Alive at the peak: 6.00 kB" in tab.open("run=gpu&page=memory").inner_text("main")
    box = tab.page.locator(".nsewdrag").bounding_box()
    tab.page.mouse.move(box["x"] + box["width"] - 4, box["y"] + 100)
    tab.page.wait_for_selector(".hovertext")
    tab.page.mouse.click(box["x"] + box["width"] - 4, box["y"] + 100)
    tab.page.wait_for_selector("h2:has-text('Alive at 60.0 µs: 2.00 kB')")


def test_a_comparison_drills_down(tab):
    page = tab.open("run=pair/new&page=compare&old=pair/old")
    assert page.inner_text("h1").startswith("Slower: +3.00 ms")
    page.get_by_role("link", name="aten::mm").click()
    page.wait_for_selector("h2:text-is('Causes within aten::mm')")
    page.get_by_role("link", name="ampere_bf16").click()
    page.wait_for_selector(".panel h2:has-text('ampere_bf16')")


def test_sql_and_its_errors(tab):
    page = tab.open("run=gpu&page=sql")
    for query, shown in (
        ("select nothing", ".reason:has-text('nothing')"),
        ("select 6 * 7 as answer", "th button:text-is('answer')"),
    ):
        page.get_by_label("Query").fill(query)
        page.get_by_label("Query").press("Control+Enter")
        page.wait_for_selector(shown)
    assert page.inner_text("td") == "42"


def test_themes(tab):
    page = tab.open("run=gpu&theme=light")
    colour = "body => getComputedStyle(body).backgroundColor"
    light = page.locator("body").evaluate(colour)
    page.keyboard.press("t")
    assert (
        tab.settled().locator("body").evaluate(colour) != light and state(page)["theme"] == "dark"
    )


def test_a_broken_run_fails_alone(tab):
    assert "rank0.json.gz" in tab.open("run=broken").inner_text("main")
    assert re.search("400", tab.problems.pop())
    assert "Typical step" in tab.open("run=gpu").inner_text("h1")


def test_an_empty_folder_behind_a_prefix_fills(tab_on, tmp_path, cache):
    with served(tmp_path, cache, "--prefix", "/user/me") as base:
        tab = tab_on(base)
        assert "No runs in" in tab.open("").inner_text("main")
        traces.write(tmp_path / "late/rank0.json", traces.training())
        tab.page.get_by_role("link", name="late").click()
        tab.page.wait_for_selector(".figure[data-drawn]")
        tab.page.goto("about:blank")


def test_a_notebook_gets_the_same_figures(logs, api):
    shown = api("pages/overview", run="demo").json()["blocks"][1]["figure"]["data"]
    drawn = steplens.open(logs / "demo").summary().figure().data
    assert [list(trace.x) for trace in drawn] == [trace["x"] for trace in shown]
    (trace,) = steplens.compare(logs / "pair/old", logs / "pair/new").figure().data
    assert trace.type == "waterfall" and trace.x[1] == 3
