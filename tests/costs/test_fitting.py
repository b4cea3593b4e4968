import csv

import numpy as np
import pytest

from benchmarks import predict_rows
from scripts.fit import Fitter
from scripts.fit_solver import PRIORS, RowGroup, bounded_prior, solve
from steplens.costs.constants import fitted_constants

SHAPE = "arch,layers,hidden,heads,kv_heads,ffn,gated_mlp,vocab,tied_embeddings,params"
STEP = f"dataset,device,{SHAPE},seq_len,global_batch,micro_batch,dtype,attention,recompute,timed"
RUN = "gpt,4,1024,8,8,4096,0,1000,1,51355648,1024,8,2,fp16,flash,none,step"
TABLES = {
    "devices.csv": "device,fp16_tflops,best_bf16_gemm_tflops,mem_bw_gb_s\nNew,100,,1000",
    "ops.csv": "dataset,device,op,dtype,batch,m,n,k,latency_us\n"
    "mine,New,gemm,fp16,1,8192,8192,8192,{0}\nmine,H100-SXM,gemm,fp16,1,8192,8192,8192,1400",
    "collectives.csv": "dataset,device,kind,ranks,nodes,size_bytes,latency_us\n"
    "mine,New,all_reduce,4,1,1000000,{0}",
    "models.csv": f"{STEP},step_ms,peak_mem_gib\nmine,New,{RUN},{{0}},{{0}}",
    "distributed.csv": f"{STEP},gpus,dp,step_ms,peak_mem_gib\nmine,H100-SXM,{RUN},2,2,20,2",
}


def folder_with(path, measured):
    path.mkdir()
    for name, text in TABLES.items():
        (path / name).write_text(text.format(measured))
    return path


def test_rows_are_answered_without_their_measurements(tmp_path):
    answers = []
    for measured in ("", "7"):
        predict_rows.main(folder_with(tmp_path / f"in{measured}", measured), tmp_path / "out")
        rows = [row for n in list(TABLES)[1:] for row in predict_rows.read(tmp_path / "out" / n)]
        answers.append([{k: v for k, v in row.items() if "predicted" in k} for row in rows])
    assert answers[0] == answers[1] and not any(row["predicted_note"] for row in answers[0])
    assert 1 < float(answers[0][0]["predicted_latency_us"]) / (2 * 8192**3 / 100e6) < 1.5


def test_the_solver_finds_a_known_line_despite_outliers():
    x = np.arange(1.0, 201)
    measured = (3 + 0.5 * x) * np.where(x % 10, 1, 8)
    group = RowGroup([], measured, lambda c: c["start"] + c["slope"] * x, "line")
    found = solve([group], {"start": (1, 2, 9), "slope": (0.1, 1, 9)}, {})
    assert found == pytest.approx({"start": 3, "slope": 0.5}, rel=0.02)


def test_the_solver_stops_at_a_bound_and_drops_a_factor_that_hardly_matters():
    def group(name, measured):
        return RowGroup([], np.full(99, measured), lambda c: c["time"] * c.factor(name), name)

    assert solve([group("family/a/time", 9.0)], {"time": (1, 2, 3)}, {}) == pytest.approx(
        {"time": 3, "family/a/time": PRIORS["factors"]["family"][-1]}
    )
    groups = [group("family/near/time", 2.04), group("family/far/time", 2.4)]
    found = solve(groups, {}, {"time": 2})
    assert found == pytest.approx({"time": 2, "family/far/time": 1.2}, rel=0.01)


def test_every_shipped_constant_is_within_its_stated_bounds():
    priors = {
        name: prior
        for section, own in PRIORS.items()
        for name, prior in own.items()
        if section not in ("factors", "assumed")
    }
    for name, value in fitted_constants().values.items():
        if name in PRIORS["assumed"]:
            assert value == PRIORS["assumed"][name], name
        else:
            least, _, most = bounded_prior(name, priors)
            assert least <= value <= most, name


def test_a_left_out_device_has_no_say_in_its_predictions(tmp_path):
    predicted = []
    for measured in (10, 1000):
        fitter = Fitter(folder_with(tmp_path / str(measured), measured))
        scores = fitter.left_out(lambda row: "New" if row["device"] == "New" else None)
        predicted.append([measured / score.ratio for score in scores])
    assert len(predicted[0]) == 4 and predicted[0] == pytest.approx(predicted[1])


@pytest.mark.parametrize(
    ("table", "measured", "max_error"),
    [
        ("ops.csv", "latency_us", 0.13),
        ("collectives.csv", "latency_us", 0.25),
        ("models.csv", "step_ms", 0.1),
        ("distributed.csv", "step_ms", 0.1),
        ("distributed.csv", "peak_mem_gib", 0.13),
        ("finetuning.csv", "peak_mem_gib", 0.08),
        ("finetuning.csv", "step_ms", 0.25),
        ("training.csv", "step_ms", 0.1),
        ("serving.csv", "output_tokens_per_s", 0.2),
    ],
)
def test_the_shipped_constants_still_match_the_rows_they_were_fitted_to(
    shared, table, measured, max_error
):
    devices = predict_rows.Devices(shared / "measured")
    predict = predict_rows.TABLES[table][0]
    with (shared / "measured" / table).open() as file:
        rows = [row for row in csv.DictReader(file) if row[measured]]
    rows = [row for row in rows if (row["dataset"], measured) != ("ultrascale", "step_ms")]
    errors = [
        abs(predict(row, devices)[f"predicted_{measured}"] / float(row[measured]) - 1)
        for row in rows[:: len(rows) // 150 + 1]
    ]
    assert np.mean(errors) < max_error


def test_a_relative_of_a_known_device_keeps_what_its_own_sheet_says(tmp_path):
    sheet = "device,bf16_tflops,sms,link,note\nH200-PCIe,835,120,PCIe,600 W"
    (tmp_path / "devices.csv").write_text(sheet)
    found = predict_rows.Devices(tmp_path)["H200-PCIe"]
    stated = found.bf16_tflops, found.multiprocessors, found.link, found.power_w
    assert stated == (835, 120, "pcie", 600) and found.family == "hopper"
