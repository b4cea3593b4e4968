"""Fresh recordings against PyTorch's own tables."""

import subprocess
import sys
from inspect import signature
from pathlib import Path

import pytest

import steplens
from tests.traces import by_name

torch = pytest.importorskip("torch")


def record(path, device):
    layers = [torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
        record_shapes=True,
        with_stack=True,
        profile_memory=True,
    ) as profiler:
        for batch in torch.utils.data.DataLoader(torch.randn(160, 64), batch_size=32):
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
            profiler.step()
    return {row.key: row for row in profiler.key_averages() if row.key.startswith("aten::")}


def test_host_times_equal_key_averages(tmp_path):
    table = record(tmp_path / "t.json", "cpu")
    run = steplens.open(tmp_path / "t.json")
    ops = {row["name"]: row for row in run.ops().to_dicts()}
    for name in ("aten::linear", "aten::addmm", "aten::mm", "aten::relu", "aten::add_"):
        assert ops[name]["calls"] == table[name].count
        assert ops[name]["host_ns"] / 1e3 == pytest.approx(table[name].cpu_time_total, abs=0.1)
        assert ops[name]["self_host_ns"] / 1e3 == pytest.approx(
            table[name].self_cpu_time_total, abs=0.1
        )
    assert run.steps()["step"].to_list() == [2, 3, 4]
    assert (
        min(
            run.steps().select("input_ns", "forward_ns", "backward_ns", "optimizer_ns").min().row(0)
        )
        > 0
    )
    modules = run.modules()
    assert by_name(modules, "calls")["Sequential_0/Linear_1"] == 3
    assert modules["backward_host_ns"].min() > 0
    assert len(run.table("allocations")) > 0


def test_the_python_exporter_gives_the_same_memory_and_self_times(tmp_path):
    if "use_python_export" not in signature(torch.profiler.profile.export_chrome_trace).parameters:
        pytest.skip("this PyTorch has no Python exporter")
    with torch.profiler.profile(profile_memory=True) as profiler:
        kept = [torch.ones(256 * size) + 1 for size in (1, 2, 3)]
        del kept
    profiler.export_chrome_trace(str(tmp_path / "python.json"), use_python_export=True)
    profiler.export_chrome_trace(str(tmp_path / "kineto.json"))
    python, kineto = (steplens.open(tmp_path / f"{name}.json") for name in ("python", "kineto"))
    assert {1024, 2048, 3072, -3072} <= set(python.table("allocations")["bytes"])
    columns = ["device", "address", "bytes", "allocated_bytes"]
    assert python.table("allocations")[columns].equals(kineto.table("allocations")[columns])
    assert by_name(python.ops(), "self_host_ns") == by_name(kineto.ops(), "self_host_ns")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_device_times_equal_key_averages(tmp_path):
    table = record(tmp_path / "t.json", "cuda")
    ours = by_name(steplens.open(tmp_path / "t.json").ops(), "self_device_ns")
    for name in ("aten::addmm", "aten::mm"):
        assert ours[name] / 1e3 == pytest.approx(table[name].self_device_time_total, abs=0.1)


@pytest.mark.slow
def test_the_demo_can_be_recorded_again(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "record_demo.py"
    subprocess.run([sys.executable, script, tmp_path], check=True, capture_output=True)
    ranks = steplens.open(tmp_path).summary().ranks
    assert ranks["steps"].to_list() == [4] * 4
    assert ranks["mean_input_wait_ns"][2] > 30e6
