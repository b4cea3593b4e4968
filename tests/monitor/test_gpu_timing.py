"""`steplens monitor` on a real GPU, with loops that never wait for it. The doctor has the rest."""

import os
import shutil
import sys

import pytest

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
# The host launches the timed steps at once, and then waits.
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
LOOPS = pytest.mark.parametrize("loop", [TORCH, JAX], ids=["torch", "jax"])


def run(folder, text, *command):
    environment = os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    launcher = (sys.executable, "-m", "steplens", *command, "-o", "out", "--")
    done = script(folder, text, *launcher, env=environment)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "could not" not in done.stderr
    return done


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
