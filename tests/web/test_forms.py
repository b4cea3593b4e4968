"""The pages for predictions and plans, in a real browser."""

import json

from steplens.cluster import Training, Transformer, plan
from steplens.core.units import format_time
from tests.web.conftest import HOSTILE

SMALL = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257}


def submit(tab, shown, **fields):
    for name, value in fields.items():
        tab.page.locator(f"[name={name}]").fill(value)
    tab.page.locator("[type=submit]").click()
    tab.page.wait_for_selector(shown)
    return tab.settled().inner_text("main")


def test_a_prediction_follows_its_form_and_survives_a_reload(tab, cli, logs):
    tab.open("run=pair/old&page=predict")
    assert HOSTILE[:9] in submit(tab, ".reason", on=HOSTILE) and not tab.page.query_selector("img")
    told = cli("predict", logs / "pair/old", "--on", "h200").out.splitlines()[0]
    assert told in submit(tab, "h1", on="h200")
    tab.page.reload()
    assert told in tab.settled().inner_text("main")
    assert "Nothing to predict" in tab.open("run=demo&page=predict&on=h200").inner_text("main")


def test_a_plan_needs_no_run(tab):
    tab.open("page=plan&on=8xh100&tp=1&pp=1")
    assert "is not JSON" in submit(tab, ".reason", config="/etc/config.json")
    fields = {"on": "4xa100", "seq_len": "512", "global_batch": "64"}
    text = submit(tab, "h1", config=json.dumps(SMALL), **fields)
    training = Training(seq_len=512, global_batch=64)
    best = plan("4xa100", Transformer.from_config(SMALL), training, tp=1, pp=1).best
    assert f"an estimated {format_time(best.step_ns)} a step" in text and 'Mesh("' in text


def test_no_request_reads_or_writes_a_file(api, tmp_path):
    (tmp_path / "c.toml").write_text('device = "h200"\nnodes = 1')
    blocks = api("pages/plan", on=tmp_path / "c.toml").json()["blocks"]
    assert "no device is called" in blocks[-1]["groups"][1]["fields"][0]["error"]
    refused = api("predict", run="pair/old", on="h200", output=tmp_path / "out")
    assert refused.status_code == 400 and not (tmp_path / "out").exists()
