"""In a real browser: the address holds a view's state, links land, and a cut says so."""

import csv
import json

import pytest

from tests.web import runs
from tests.web.serving import served, state

# The ruler, a rank's heading and its steps lie above the first stream.
FIRST_STREAM_Y = 24 + 24 + 23
COUNT_PIXELS = """(canvas, name) => {
    const probe = canvas.parentElement.appendChild(document.createElement("i"));
    probe.style.color = `var(--${name})`;
    const wanted = getComputedStyle(probe).color.match(/\\d+/g).map(Number);
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let at = 0; at < data.length; at += 4)
        count += wanted.every((value, channel) => value === data[at + channel]);
    return count;
}"""


@pytest.fixture(scope="module")
def address(zoo, tmp_path_factory):
    with served(zoo, tmp_path_factory.mktemp("cache")) as address:
        yield address


@pytest.fixture
def tab(tab_on, address):
    return tab_on(address)


def section(page, title):
    return page.locator(f"section:has(h2:text-is('{title}'))")


def reloaded(tab):
    state(tab.page)
    tab.page.reload()
    return tab.settled()


def downloaded(page, link):
    with page.expect_download() as download:
        link.click()
    return download.value


def test_the_timeline_keeps_its_totals_its_selection_and_its_place_in_a_search(tab):
    page = tab.open("run=many&page=timeline&range=0:600000")
    page.get_by_label("Filter").fill("op_xxxxx")
    page.get_by_label("Search the timeline").fill("op_")
    for hit in (1, 2, 3):
        page.get_by_label("Search the timeline").press("Enter")
        page.wait_for_selector(f".details h2:text-is('op_{'x' * hit}')")
    before = page.inner_text("main")
    assert "3 of 150" in before and "146 of 150 rows match" in before
    assert reloaded(tab).inner_text("main") == before
    page.keyboard.press("n")
    page.wait_for_selector(".details h2:text-is('op_xxxx')")
    table = downloaded(page, page.get_by_role("link", name="CSV")).path().read_text()
    heading, *rows = csv.reader(table.splitlines())
    assert heading == ["name", "kind", "calls", "total_ns"] and len(rows) == runs.MANY_NAMES


def test_captures_an_hour_apart_open_on_the_first(tab):
    view = state(tab.open("run=apart&page=timeline"))
    assert int(view["from"]) <= 0 and 300_000 <= int(view["to"]) < 320_000


def test_rows_open_their_own_op_shape_and_collective(tab):
    page = tab.open("run=jax&page=operators")
    section(page, "Operators").get_by_role("link", name="dot_general").click()
    assert "jit(step)/dot_general" in tab.settled().inner_text(".details")
    page = tab.open("run=moe&page=operators&by=shape")
    page.locator("tr:has-text('[4096,64]')").get_by_role("link").click()
    assert "[[4096,64],[64,64]]" in tab.settled().inner_text(".details")
    page = tab.open("run=moe&page=distributed")
    page.get_by_role("link", name="all_to_all").click()
    assert "all_to_allv" in tab.settled().inner_text(".details")
    assert page.inner_text("[role=status]") == "1 of 64"


def test_a_finding_opens_its_evidence_and_then_the_critical_path(tab):
    page = tab.open("run=moe&theme=light")
    page.get_by_role("link", name="See it on the timeline").first.click()
    view = state(tab.settled())
    assert "Rank 2's experts" in page.inner_text(".chip") and view["event"].startswith("2:0:")
    assert page.inner_text(".details h2") == runs.EXPERTS
    assert int(view["to"]) - int(view["from"]) == 5 * 2_800_000
    canvas = page.locator("canvas")
    assert canvas.evaluate(COUNT_PIXELS, "bad") > 100 > canvas.evaluate(COUNT_PIXELS, "path")
    page.get_by_role("button", name="Critical path").click()
    page.wait_for_selector("text=Traced in steps 5-8")
    assert tab.settled().locator("canvas").evaluate(COUNT_PIXELS, "path") > 100


def test_two_runs_stand_one_above_the_other(tab_on, base):
    tab = tab_on(base)
    page = tab.open("run=pair/new&page=compare&old=pair/old")
    page.get_by_role("link", name="Show the two timelines").click()
    first = tab.settled().inner_text(".aligned")
    page.get_by_label("Both: previous step").click()
    assert first != (second := tab.settled().inner_text(".aligned"))
    assert reloaded(tab).inner_text(".aligned") == second
    page.mouse.click(700, page.locator("canvas").bounding_box()["y"] + FIRST_STREAM_Y - 12)
    page.wait_for_selector(".totals th:has-text('old time')")


def test_a_device_starts_at_its_own_peak(tab):
    page = tab.open("run=devices&page=memory&at=70000")
    page.get_by_role("button", name="device 1").click()
    assert "Alive at the peak: 1.00 kB" in tab.settled().inner_text("main")


def test_a_query_outlives_its_run_and_its_filter_does_not_outlive_the_query(tab):
    page = tab.open("run=many&page=sql")
    page.get_by_label("Filter").fill("nothing has this")
    page.get_by_role("button", name="calls").click()
    page.get_by_label("Query").fill("select * from range(1000000)")
    page.get_by_role("button", name="Run").click()
    page.wait_for_selector("text=the first 2,000 of over 100,000 rows")
    assert page.inner_text("td") == "0" and not page.input_value("[type=search]")
    page.get_by_label("Query").fill("select 'unsent'")
    page.get_by_label("Run", exact=True).select_option("moe")
    assert tab.settled().get_by_label("Query").input_value() == "select 'unsent'"
    assert state(page)["query"] == "select * from range(1000000)"


def test_a_comparisons_filter_stays_with_its_table(tab_on, base):
    tab = tab_on(base)
    page = tab.open("run=pair/new&page=compare&old=pair/old&find4=nothing&sort4=1")
    assert "0 of" in section(page, "All causes").inner_text()
    page.get_by_role("button", name="Kernel", exact=True).click()
    assert section(tab.settled(), "All causes").locator("tbody tr").count() > 0


def test_a_figure_keeps_its_zoom(tab):
    page = tab.open("run=server&page=serving")
    box = page.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 120, steps=3)
    page.mouse.up()
    ends = "figure => figure.layout.xaxis.range"
    before = page.locator(".figure").first.evaluate(ends)
    assert before[0] > 3
    assert reloaded(tab).locator(".figure").first.evaluate(ends) == pytest.approx(before)


def test_a_mistyped_value_stays_with_its_reason(tab):
    page = tab.open("run=moe&page=predict&on=h200")
    page.get_by_label("Link, GB/s").fill("4OO")
    page.get_by_role("button", name="Predict", exact=True).click()
    assert "not a number" in page.inner_text("label:has([aria-invalid=true])")
    assert [page.input_value(f"[name={n}]") for n in ("on", "link_gb_s")] == ["h200", "4OO"]
    page.get_by_label("Ranks").fill("9")
    page.get_by_label("Ranks").press("Enter")
    page.wait_for_selector("#refusal:has-text('no rank 9; choose from 0-3')")
    assert page.input_value("[name=on]") == "h200" and "rank" not in state(page)
    assert "400" in tab.problems.pop()


def test_a_note_offers_the_control_that_it_names(tab):
    page = tab.open("run=unknown&page=kernels")
    roofline = section(page, "Roofline")
    assert "Best seen here" in roofline.inner_text() and "--" not in page.inner_text("main")
    ticks = roofline.locator(".xtick text").all_text_contents()
    values = [float(tick.replace(",", "")) for tick in ticks]
    assert len(values) > 2 and values == sorted(values)
    roofline.get_by_role("button", name="Peaks of").click()
    page.locator(":focus").select_option("H100-SXM")
    page.wait_for_selector(".legendtext:has-text('Peak 989 TFLOP/s')")
    page.get_by_label("Step marker").fill("attention")
    page.get_by_label("Step marker").press("Enter")
    page.wait_for_url("**step_marker=attention*")
    page.keyboard.press("Escape")
    page.keyboard.press("1")
    page.wait_for_selector("main :text('8 steps')")


def test_the_header_at_1280_pixels_and_its_report(tab):
    tab.page.set_viewport_size({"width": 1280, "height": 720})
    page = tab.open(f"run={runs.LONG_NAME}")
    room = """menu => {
        const pen = document.createElement("canvas").getContext("2d");
        pen.font = getComputedStyle(menu).font;
        return menu.clientWidth - pen.measureText(menu.value).width;
    }"""
    assert page.locator("#run").evaluate(room) > 20
    assert page.locator("header").bounding_box()["height"] < 90
    report = downloaded(page, page.get_by_role("button", name="Save report"))
    assert report.suggested_filename.endswith("try2-report.html")
    assert "Typical step 100" in report.path().read_text("utf-8")


def test_the_batch_is_asked_for_in_sequences(tab):
    page = tab.open("page=plan&goal=tune&on=8xh100&seq_len=512&global_batch=16")
    assert page.get_by_label("Sequences in a step").input_value() == "16"
    assert "16 × 512 tokens a step" in page.inner_text("main")
    page.get_by_label("config.json").fill("[]")
    page.get_by_role("button", name="Plan", exact=True).click()
    for name in ("runs", "plan"):
        tab.settled().get_by_role("navigation").get_by_role("link", name=name).click()
    assert tab.settled().get_by_label("config.json").input_value() == "[]"


@pytest.mark.parametrize(
    ("link", "selector"),
    [
        ("run=jax&page=timeline&search=jit(step)/dot_general", ".details:has-text('dot_general')"),
        ("run=moe&page=timeline&event=2:0:0&critical=1", ".details h2"),
        ("run=moe&page=operators&by=shape&find1=4096&sort1=-2", "text=1 of"),
        (
            "page=plan&on=8xh100&precision=bf16&software=megatron&tp=2&pp=1&zero=1&micro_batch=1",
            "h1:has-text('dp=4 tp=2 pp=1')",
        ),
    ],
)
def test_links_of_the_first_release_still_open(tab, link, selector):
    assert tab.open(link).query_selector(selector)


def test_a_damaged_link_says_so(tab):
    page = tab.open(f"run=moe&page=timeline&of={json.dumps({'op': 'aten::mm'})[:-4]}")
    assert "damaged or cut short" in page.inner_text(".panel")
    tab.problems.clear()
