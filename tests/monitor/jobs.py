"""Real jobs. A test can slow a rank of `TRAINING` down, or hang it, by making a file."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import pytest

from steplens.monitor.job import read_job
from tests.servers import eventually, free_port

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="needs jax")

# It knows nothing of steplens. Sleeping sets its pace, so a busy machine hardly changes that.
TRAINING = """
import os, time, torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo")
rank = dist.get_rank()

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.06 + 0.15 * os.path.exists(f"slow{rank}"))
        while os.path.exists(f"hang{rank}"): time.sleep(0.05)  # HANG
        return torch.ones(4, 64)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for batch in torch.utils.data.DataLoader(Data(), batch_size=None):
    model(batch).sum().backward()
    optimizer.step()
"""
QUICK = {"interval_seconds": 0.2, "patience_seconds": 2, "hang_seconds": 4, "slowdown": 0.6}


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def status(folder, rank):
    return json.loads((folder / ".live" / f"rank{rank}.status").read_text())


def seen(folder, holds):
    """The job as soon as this is true of it."""

    def find():
        job = any((folder / ".live").glob("*.status")) and read_job(folder)
        return job and holds(job) and job

    return eventually(find)


def torchrun(ranks=4):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]


@contextmanager
def running(folder, script, command):
    """Its output goes to `out.txt`."""
    (folder / "train.py").write_text(script)
    own = {"GLOO_SOCKET_IFNAME": "lo", "STEPLENS_CACHE": str(folder / ".cache"), "COLUMNS": "200"}
    with (
        (folder / "out.txt").open("w") as out,
        subprocess.Popen(
            [*command, "train.py"], cwd=folder, env=os.environ | own, stdout=out, stderr=out
        ) as job,
    ):
        try:
            yield job
        finally:
            job.terminate()
            with suppress(subprocess.TimeoutExpired):
                job.wait(40)
            job.kill()


def launcher(**settings):
    return [sys.executable, "-m", "steplens", "monitor", *flags(**QUICK | settings), "--"]


def logged(folder, rank=0):
    lines = map(json.loads, (folder / f"rank{rank}.monitor.jsonl").read_text().split("\n")[:-1])
    return [line for line in lines if "phases" in line]


def script(folder, text, *command, **how):
    (folder / "job.py").write_text(text)
    command = [*command, sys.executable, "job.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200, **how)
