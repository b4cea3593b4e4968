"""What the pages of serving, experts, the drill-down, plans and checkpoints say."""

import json

import numpy as np
import pytest

from steplens import checkpoint
from steplens.web.pages import sections
from steplens.web.pages.wording import reword
from tests.traces import US
from tests.web import runs
from tests.web.crawl import OWN_FLAG, Crawl

SMALL = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 1000}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 8}


@pytest.fixture(scope="module")
def site(zoo):
    return Crawl(zoo)


def page(site, name, **state):
    """The page's blocks by title, or else by type."""
    return {b.get("title") or b["type"]: b for b in site.blocks({"page": name, **state})}


def column(table, title):
    at = [each["title"] for each in table["columns"]].index(title)
    return [row["keys"][at] for row in table["rows"]]


def times(table):
    return dict(zip((r["keys"][0] for r in table["rows"]), column(table, "per step"), strict=True))


def test_a_run_has_only_the_pages_that_apply(site):
    tabs = {run: set(site.get("pages/tabs", run=run)["tabs"]) for run in ("moe", "server", "jax")}
    assert (tabs["moe"] - tabs["jax"], tabs["server"] - tabs["jax"]) == ({"experts"}, {"serving"})


def test_the_drill_down_from_a_step_to_a_kernel(site):
    whole = page(site, "breakdown", run="moe")
    assert sum(column(whole["By category"], "of step")) == pytest.approx(1)
    # The mean rank's experts take (2,800 + 3 * 400) / 4 in each of two layers.
    assert times(whole["By category"])["expert matmul"] == 2000 * US
    layer = page(site, "breakdown", run="moe", region="ProfilerStep > layer")
    assert times(layer["By region"]) == {"attention": 2000 * US, "moe": 2000 * US}
    narrowed = page(site, "breakdown", run="moe", region="ProfilerStep > layer", op="experts")
    assert times(narrowed["Each kernel"]) == {runs.EXPERTS: 2000 * US}
    assert column(narrowed["Each kernel"], "calls") == [2]
    assert [item["text"] for item in narrowed["trail"]["items"]][-2:] == ["layer", "experts"]


def test_a_region_that_holds_all_others_is_passed_through(site):
    assert "ProfilerStep > layer" in times(page(site, "breakdown", run="moe")["By region"])


def test_what_if_takes_a_category_as_the_page_names_it(site):
    blocks = site.blocks({"page": "findings", "run": "moe", "what_if": "expert matmul"})
    assert any(block.get("text", "").startswith("If expert_matmul were free") for block in blocks)


def test_kinds_of_step_are_taken_apart_one_at_a_time(site):
    sums = {
        kind: sum(times(page(site, "breakdown", run="server", kind=kind)["Each kernel"]).values())
        for kind in ("prefill", "decode")
    }
    assert sums == {"prefill": 5000 * US, "decode": 2020 * US}


def test_experts_by_rank(site):
    shown = page(site, "experts", run="moe")
    assert column(shown["Experts by rank"], "experts, per step") == [8e5, 8e5, 56e5, 8e5]
    assert "rank 2 compute for 5.60 ms a step, 2.80× the mean" in shown["headline"]["text"]
    rounds = shown["Time in experts by rank and round"]["figure"]["data"][0]["z"]
    assert rounds == [[0.4, 0.4], [0.4, 0.4], [2.8, 2.8], [0.4, 0.4]]


def test_serving_along_time_and_against_the_batch(site):
    shown = page(site, "serving", run="server")
    along = {t["name"]: t for t in shown["Prefill and decode along time"]["figure"]["data"]}
    assert len(along["Decode"]["x"]) == 7 and max(along["Prefill"]["x"]) < min(along["Decode"]["x"])
    sizes = {t["name"]: t for t in shown["Step time against batch size"]["figure"]["data"]}
    assert sizes["Prefill"]["x"] == [300] and sizes["Prefill"]["y"] == [pytest.approx(5, abs=0.2)]


def test_a_prediction_has_its_range_and_a_curve(site, cli, zoo):
    shown = page(site, "predict", run="moe", on="16 H100s")
    told = cli("predict", zoo / "moe", "--on", "16xh100", "--json").json
    ends = shown["The step and its range"]["figure"]["data"][1]["x"]
    assert ends == [told["low_ns"] / 1e6, told["high_ns"] / 1e6]
    curve = shown["Step time against the count of devices"]["figure"]["data"][-1]
    assert curve["x"][:3] == [4, 8, 16] and curve["y"][2] == told["step_ns"] / 1e6
    alone = page(site, "predict", run="server", on="h100", source="a100")
    assert "record on two or more" in alone["empty"]["lines"][0]


@pytest.mark.parametrize(
    ("goal", "typed", "flags"),
    [
        ("tune", {"method": "qlora", "lora_rank": "8", "chunked_loss": "true"}, ["--chunked-loss"]),
        ("serve", {"input_len": "100", "output_len": "50", "kv_precision": "fp8"}, ["--serve"]),
        (
            "train",
            {"tokens": "1B", "budget": "50", "price_per_hour": "2", "tp": "1", "pp": "1"},
            [],
        ),
    ],
)
def test_each_plan_is_the_commands(site, cli, tmp_path, goal, typed, flags):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    shown = page(site, "plan", goal=goal, config=json.dumps(SMALL), on="2xh100", **typed)
    flags = flags + [f"--{k.replace('_', '-')}={v}" for k, v in typed.items() if v != "true"]
    told = " ".join(cli("plan", tmp_path, "--on", "2xh100", *flags).out.split())
    headline = shown["headline"]
    assert all(line in told for line in (headline["text"], headline["lines"][1]))
    assert not any(OWN_FLAG.search(note["text"]) for note in headline["notes"])


@pytest.mark.parametrize(
    ("typed", "field", "words"),
    [
        ({"seq_len": "4k"}, "seq_len", "not a whole number"),
        ({"seq_len": "1,5"}, "seq_len", "not a whole number"),
        ({"seq_len": "-1"}, "seq_len", "-1"),
        ({"on": "h1000"}, "on", "no device is called"),
        ({"budget": "5"}, "budget", "“Tokens to train on” box"),
        ({"tokens": "lots"}, "tokens", "such as 300B"),
        ({"config": "[]"}, "config", "not a JSON object"),
    ],
)
def test_a_refusal_stands_beside_its_field(site, typed, field, words):
    form = page(site, "plan", **typed)["A model and a cluster"]
    fields = {each["name"]: each for group in form["groups"] for each in group["fields"]}
    assert {name for name, each in fields.items() if each["error"]} == {field}
    assert words in fields[field]["error"] and fields[field]["value"] == typed[field]


def test_a_checkpoints_contents(tmp_path):
    layers = {f"layers.{at}.{name}": np.zeros((4, 8), "f4") for at in range(3) for name in "ab"}
    checkpoint.save(tmp_path / "logs/step1", {"model": layers | {"head": np.zeros(8, "f2")}})
    checkpoint.save(tmp_path / "outside", {"secret": np.zeros(1)})
    (tmp_path / "logs/linked").symlink_to(tmp_path / "outside")
    site = Crawl(tmp_path / "logs")
    site.library.follow_links = False
    assert column(page(site, "checkpoint_list")["Checkpoints"], "checkpoint") == ["step1"]
    parts = page(site, "checkpoints")["Parts"]
    assert [row["keys"][:3] for row in parts["rows"]] == [
        ["model.head", 1, 16],
        ["model.layers.", 6, 768],
    ]
    inner = page(site, "checkpoints", prefix="model.layers.1.")
    assert column(inner["Entries"], "name") == ["model.layers.1.a", "model.layers.1.b"]
    for name in ("linked", "../outside", str(tmp_path / "outside")):
        assert "no checkpoint" in page(site, "checkpoints", checkpoint=name)["empty"]["lines"][0]


def test_a_large_runs_sections_come_later_and_are_the_same(site, monkeypatch):
    names = ("overview", "findings", "operators", "kernels")

    def shown():
        return [
            [b.get("rows") or b.get("items") for b in page(site, n, run="moe").values()]
            for n in names
        ]

    at_once = shown()
    monkeypatch.setattr(sections, "_MAX_ENTRIES_AT_ONCE", 0)
    first = site.get("pages/findings", run="moe")["blocks"][0]
    assert first["type"] == "later" and first["items"][0]["text"].startswith("Rank 2's experts")
    assert shown() == at_once


@pytest.mark.parametrize(
    ("text", "worded"),
    [
        ("choose others with --steps", "choose others with the “Steps” box"),
        ("see idle, path and ranks", "see the Findings page and the Distributed page"),
        ("; run diagnose for findings", "; see the Findings page for findings"),
        ("record with --shapes (record_shapes=True)", "record with record_shapes=True"),
        ("Pass --async-scheduling, or --device-id.", "Pass --async-scheduling, or --device-id."),
        (
            "--device 2 is assumed; pass --source",
            "2 in the “Peaks of” box is assumed; use the “Recorded on” box",
        ),
        ("see that tracing is started", "see that tracing is started"),
    ],
)
def test_only_our_own_flags_and_commands_are_reworded(text, worded):
    assert reword(text) == worded
