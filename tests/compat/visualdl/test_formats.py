"""Runs that VisualDL cannot read answer through our kinds and phases."""

import pytest

import steplens
from steplens.compat.visualdl.api import ROUTES
from tests import formats, traces
from tests.compat.visualdl.client import Client, cells, client_of

EVERY = formats.TIMELINES | formats.DUMPS


@pytest.mark.parametrize("name", EVERY)
def test_every_route_answers(tmp_path, name):
    ask = client_of(tmp_path, EVERY[name](), "job")
    ask.defaults |= {"topk": 0, "step": "All", "op_name": "aten::mm", "phase_name": "ProfileStep"}
    for key in ("run", "worker", "span"):
        ask.defaults |= {f"{side}_{key}": ask.defaults[key] for side in ("base", "exp")}
    for route in ROUTES:
        for device in ("cpu", "Place(gpu:0)"):
            ask(route, device_type=device, group_by="attributes")
    assert ask("trace")["traceEvents"]
    assert not any(ask("comparison/phase_diff_inner")["cpu"])
    assert ("GPU Kernel" in ask("views")) == (name in formats.TIMELINES)


@pytest.mark.parametrize("name", formats.TIMELINES)
def test_the_same_job_gives_the_same_figures(tmp_path, name):
    ask = client_of(tmp_path, EVERY[name](), "job")
    stages = cells(ask("overview/model_perspective")["cpu"], "name", "total_time")
    assert stages[:2] == [("ProfileStep", 300), ("Dataloader", 60)]
    assert ask("overview/environment")["GPU"]["utilization"] == 40
    assert cells(ask("kernel/pie", topk=0)["events"], "calls", "total_time") == [(3, 60)] * 2
    assert cells(ask("operator/pie", topk=1)["gpu"], "calls", "total_time") == [(3, 60)]
    assert ask("distributed/histogram", step=2)["data"] == [[100], [20], [20], [0], [60]]


def test_pytorch_has_stages_shapes_and_stacks(tmp_path):
    ask = client_of(tmp_path, traces.text(traces.training()), "host_1.1700000000123.pt.trace.json")
    assert ask.defaults["worker"] == "host_1"
    chart = ask("overview/model_perspective_perstep", device_type="gpu")
    assert chart["order"] == ["Dataloader", "Forward", "Backward", "Optimization", "Other"]
    assert [row[0] for row in chart["data"]] == [0, 20, 35, 4, 0]
    chart = ask("overview/model_perspective_perstep", device_type="cpu")
    assert [row[0] for row in chart["data"]] == [20, 6, 12, 8, 54]
    (row,) = ask("operator/stack_table", op_name="aten::mm", group_by="op_name_input_shape")["data"]
    assert row["input_shape"] == ["0:[[8, 4]]", "1:[[4, 2]]"]
    assert row["call_stack"] == ["train.py(9): loop", "nn.Module: Net_0", "nn.Module: Linear_0"]


def test_pytorch_memory_has_a_running_peak(tmp_path):
    events = [traces.op("aten::empty", 0, 10), traces.allocation(1, 16, 2048, 2048)]
    ask = client_of(tmp_path, traces.text([*events, traces.allocation(20, 16, -2048, 0)]), "t.json")
    curve = ask("memory/curve", device_type="Place(gpu:0)")
    assert curve["Allocated"] == [[1, 2, "aten::empty"], [20, 0, "(no event)"]]
    assert [size for _, size, _ in curve["PeakAllocated"]] == [2, 2]


def test_a_step_lasts_until_its_kernels_end(tmp_path):
    events = [traces.step(1, 0, 10), traces.op("aten::broadcast_to", 1, 5), traces.launch(1, 2)]
    ask = client_of(tmp_path, traces.text([*events, traces.kernel("k", 5, 45, 1)]), "t.json")
    usage = ask("overview/environment")["GPU"]
    assert cells([usage], "utilization", "sm_efficiency", "achieved_occupancy") == [
        (90, None, None)
    ]
    assert ask("distributed/histogram", step="All")["data"] == [[50], [0], [45], [0], [5]]


def test_tensor_cores_are_told_by_our_own_rules(tmp_path):
    events = [traces.kernel("nvjet_tst_128x256_64x4_2x1_v_bz_TNT", 0, 3), traces.kernel("k", 5, 1)]
    ask = client_of(tmp_path, traces.text(events), "t.json")
    assert ask("overview/environment")["GPU"]["tensor_core_percentage"] == 75


def test_hosts_that_communicate_are_distributed(tmp_path):
    events = [traces.step(1, 0, 100), traces.op("aten::mm", 10, 30)]
    events.append(traces.annotation("gloo:all_reduce", 30, 20, tid=2))
    ask = client_of(tmp_path, traces.text(events), "t.json")
    assert ask("distributed/histogram", step=1)["data"] == [[100], [20], [30], [10], [60]]


def test_ranks_whose_files_are_named_alike_are_told_apart(tmp_path):
    for rank in range(2):
        file = tmp_path / f"node{rank}" / "trace.json"
        traces.write(file, traces.training(), rank=rank, baseTimeNanoseconds=formats.EPOCH_NS)
    assert Client(tmp_path)("workers", run=str(tmp_path), view="Overview") == ["rank0", "rank1"]


def test_a_saved_run_keeps_its_span_and_load(tmp_path):
    events = [formats.paddle_event("relu", "Operator", 0, 8)]
    text = formats.paddle_text(events, span_indx="3", ExtraInfo={"Process Cpu Utilization": "0.25"})
    (tmp_path / "w_time_1.paddle_trace.json").write_bytes(text)
    saved = steplens.open(tmp_path).export(tmp_path / "out" / "saved")
    ask = Client(tmp_path / "out", run=str(saved), worker="w", span=3)
    assert ask("overview/environment")["CPU"]["process_utilization"] == 25
    assert "relu" in {event["name"] for event in ask("trace")["traceEvents"]}
