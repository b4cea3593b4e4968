"""On a CPU, an op that is blocked on a collective is waiting, not computing."""

import subprocess
import sys

import pytest

import steplens
from tests import gloo
from tests.traces import US, annotation, op, step, write

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
GLOO = annotation("gloo:all_reduce", 20, 58, tid=2)
NODE = "autograd::engine::evaluate_function: AddmmBackward0"


@pytest.mark.parametrize(
    ("events", "compute", "exposed"),
    [
        ([op("aten::relu", 10, 80), op("_c10d_functional::wait_tensor", 15, 65)], 15, 58),
        ([op("c10d::allreduce_", 10, 70)], 12, 58),
        ([op("CopyToRegion", 10, 70), op("c10d::allreduce_", 12, 4)], 12, 58),
        ([op("vllm::all_reduce", 10, 70), op("c10d::allreduce_", 12, 4)], 12, 58),
        ([op(NODE, 10, 80), annotation("FSDP::all_gather", 15, 65), op("aten::mm", 80, 9)], 22, 58),
        ([op("Layer", 10, 70), op("aten::mm", 20, 20)], 32, 38),
        # These work while the collective runs.
        ([op("aten::mm", 10, 70)], 70, 0),
        ([op("mylib::kernel", 10, 70)], 70, 0),
        ([op("CompiledFunctionBackward", 10, 70)], 70, 0),
        ([op("NumpyFunction", 10, 180)], 180, 0),
        ([op("c10d::allreduce_", 10, 70), op("aten::mm", 30, 10, tid=3)], 22, 48),
    ],
)
def test_compute_and_exposed_communication(tmp_path, events, compute, exposed):
    run = steplens.open(write(tmp_path / "trace.json", [step(1, 0, 200), GLOO, *events]))
    parts = run.steps().select("compute_ns", "exposed_comm_ns")
    assert parts.rows() == [(compute * US, exposed * US)]


JOB = """
import sys, time, torch, torch.distributed as dist
import torch.distributed._functional_collectives as functional

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)

class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(y := x.clone())
        return y

def reduce_functionally(x):
    return functional.all_reduce(x, "sum", dist.group.WORLD).relu()

ways = (Reduce.apply, reduce_functionally)
for way in ways:
    way(torch.ones(8))
with torch.profiler.profile() as profile:
    for number, way in enumerate(ways):
        dist.barrier()
        with torch.profiler.record_function(f"ProfilerStep#{number}"):
            time.sleep(0.5 * rank)
            way(torch.ones(8))
profile.export_chrome_trace(f"{folder}/rank{rank}.json")
"""


def test_a_real_rank_waits_for_one_that_sleeps(tmp_path):
    pytest.importorskip("torch")
    commands = [[sys.executable, "-c", JOB + gloo.EXIT, str(rank), tmp_path] for rank in range(2)]
    ranks = [subprocess.Popen(command) for command in commands]
    try:
        assert [each.wait(120) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    steps = steplens.open(tmp_path / "rank0.json").steps()
    assert len(steps) == 2
    assert (steps["exposed_comm_ns"] > 0.8 * steps["duration_ns"]).all()
