"""`record` and `monitor` on a real GPU, against the wall clock of loops that never wait for it."""

import os
import shutil
import sys

import pytest

import steplens
from steplens.monitor.job import read_job
from tests.monitor.jobs import logged, script

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::steplens.SteplensWarning"),
]

TORCH = """
import torch
model = torch.nn.Linear(8192, 8192, device="cuda")
batch = torch.ones(8192, 8192, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0)
def step():
    model(batch).sum().backward()
    optimizer.step()
wait = torch.cuda.synchronize
"""
JAX = """
import jax, jax.numpy as jnp
def update(w):
    for _ in range(12):
        w = jnp.tanh(w @ w)
    return w
update = jax.jit(update, donate_argnums=0)
w = jnp.ones((8192, 8192))
def step():
    global w
    w = update(w)
def wait():
    w.block_until_ready()
"""
# The truth is of steps after any recording. The host launches them at once, and then waits.
TIMED = """
import time
for _ in range(20):
    step()
wait()
start = time.perf_counter_ns()
for _ in range(25):
    step()
wait()
print((time.perf_counter_ns() - start) // 25)
step()
"""
GRAPHS = """
import time
x = torch.ones(8, device="cuda")
for _ in range(3):
    for _ in range(20):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        y = x + 1
        time.sleep(1)
        y = y + 1
        graph.capture_end()
    graph.replay()
    print(y[0].item())
"""
LOOPS = pytest.mark.parametrize("loop", [TORCH, JAX], ids=["torch", "jax"])


def run(folder, text, *command):
    environment = os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    launcher = (sys.executable, "-m", "steplens", *command, "-o", "out", "--")
    done = script(folder, text, *launcher, env=environment)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "could not" not in done.stderr
    return done


@LOOPS
def test_record_times_the_work(tmp_path, loop):
    truth_ns = int(run(tmp_path, loop + TIMED, "record").stdout.split()[0])
    recording = steplens.open(tmp_path / "out")
    steps = recording.steps()
    assert steps["complete"].to_list() == [True] * 5
    assert steps["duration_ns"].to_list() == pytest.approx([truth_ns] * 5, rel=0.25)
    assert steps["compute_ns"].to_list() == pytest.approx([truth_ns] * 5, rel=0.25)
    facts = recording.table("captures")["metadata"].str
    for name in ("unprofiled_step_ns", "profiled_step_ns"):
        assert int(facts.json_path_match(f"$.{name}")[0]) == pytest.approx(truth_ns, rel=0.25)


@LOOPS
def test_the_monitor_times_the_work_and_sees_no_hang(tmp_path, loop):
    flags = ("--captures=0", "--interval-seconds=0.05", "--hang-seconds=0.4")
    truth_ns = int(run(tmp_path, loop + TIMED, "monitor", *flags).stdout.split()[0])
    job = read_job(tmp_path / "out")
    lengths = [sum(ns for _, ns in line["phases"]) for line in logged(tmp_path / "out")]
    print([round(ns / 1e6, 1) for ns in lengths])
    assert job.step_ns == pytest.approx(truth_ns, rel=0.05)
    assert lengths[-20:-2] == pytest.approx([truth_ns] * 18, rel=0.25)
    assert not [incident for incident in job.incidents if incident.step > 20]


def test_events_are_read_while_a_graph_is_captured(tmp_path):
    done = run(tmp_path, TORCH + GRAPHS, "monitor", "--captures=0")
    assert done.stdout.split()[:3] == ["3.0"] * 3
