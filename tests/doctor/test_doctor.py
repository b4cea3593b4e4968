"""The doctor's real processes. Faults are planted from outside, through `sitecustomize`."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from steplens.doctor.results import OPTIONAL_CHECKS
from tests.monitor.jobs import needs_jax, needs_torch, torchrun

PLANTED = """
import os, sys, time
if os.environ.get("RANK", "0") == "{rank}" and "doctor.worker" in " ".join(sys.orig_argv):
    import torch
    mm = torch.mm
    def planted(*args, **kwargs):
        {fault}
        return mm(*args, **kwargs)
    torch.mm = planted
"""


def doctor(folder, *flags, launcher=(sys.executable,), **variables):
    """Returns the exit status, the rows by check, and the process."""
    command = [*launcher, "-m", "steplens", "doctor", "--json", "--timeout=240", *flags]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return done.returncode, {row["check"]: row for row in json.loads(done.stdout)["rows"]}, done


def plant(folder, rank, fault):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(PLANTED.format(rank=rank, fault=fault))
    paths = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}


def statuses(rows, *names):
    return {name for name, row in rows.items() if row["status"] in names}


@needs_torch
def test_one_rank_passes_and_leaves_only_its_report(tmp_path):
    secrets = {"HF_TOKEN": "hunter2hunter2", "NCCL_ALGO": "Ring", "HOME": str(tmp_path)}
    status, rows, done = doctor(tmp_path, "-o", "report.json", "--device=cpu", **secrets)
    assert (status, statuses(rows, "skipped")) == (0, {"devices", "links", "graphs"}), done.stdout
    assert [path.name for path in tmp_path.iterdir() if path.name != ".cache"] == ["report.json"]
    report = (tmp_path / "report.json").read_text("utf-8")
    assert report == done.stdout and "hunter2" not in report and str(tmp_path) not in report
    assert json.loads(report)["settings"]["NCCL_ALGO"] == "Ring"


@needs_torch
@pytest.mark.slow
def test_three_ranks_under_torchrun_pass_but_for_the_slow_one(tmp_path):
    planted = plant(
        tmp_path, 1, "t = time.time(); mm(*args); time.sleep(0.01 + 5 * (time.time() - t))"
    )
    status, rows, done = doctor(tmp_path, "--device=cpu", launcher=torchrun(3), **planted)
    assert (status, statuses(rows, "failed", "skipped")) == (1, {"devices", "graphs"}), done.stdout
    assert 1 in rows["devices"]["ranks"] and "Slow: rank 1 (cpu on" in rows["devices"]["message"]
    assert "collectives" in rows["profiler"]["message"] and "3 links" in rows["links"]["message"]


@needs_jax
@pytest.mark.slow
def test_jax_with_two_devices(tmp_path):
    flags = ("--framework=jax", "--only=links,relayout,checkpoint,timing,profiler")
    status, rows, done = doctor(tmp_path, *flags, JAX_NUM_CPU_DEVICES="2")
    assert (status, statuses(rows, "skipped")) == (0, set()), done.stdout


@pytest.fixture
def with_torch(tmp_path, cli, monkeypatch):
    """Runs the doctor where importing PyTorch runs this code."""

    def run(code, *flags):
        (tmp_path / "torch.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setenv("COLUMNS", "200")
        return cli("doctor", "--folder", tmp_path, *flags)

    return run


def test_a_hang_ends_at_the_timeout(with_torch, monkeypatch):
    monkeypatch.setattr("steplens.doctor.commands._MIN_TIMEOUT_SECONDS", 0)
    done = with_torch("import time; time.sleep(600)", "--timeout=0.3")
    assert done.code == 1 and "failed  versions   It had not finished after 0.3 s" in done.out


def test_too_old_a_pytorch_is_told_the_range(with_torch):
    done = with_torch("__version__ = '2.1.2'")
    assert done.code == 1 and "PyTorch 2.1.2 is too old; steplens needs PyTorch 2.4" in done.out


def test_a_crash_is_reported_without_the_secret_that_it_printed(with_torch, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    done = with_torch("import os; print('with', os.environ['MY_TOKEN'], flush=True); os._exit(9)")
    assert done.code == 1 and "ended with status 9. Its last output: with ***." in done.out


def test_bad_usage_gets_one_line(cli, tmp_path, monkeypatch):
    assert "links" in cli("doctor", "--only", "lnks").refusal
    assert "from 1" in cli("doctor", "--ranks", "0").refusal
    assert "3 s or more" in cli("doctor", "--timeout", "nan").refusal
    (notes := tmp_path / "notes.json").write_text("{}")
    assert "not a doctor's report" in cli("doctor", "-o", notes, "--overwrite").refusal
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "drop --ranks" in cli("doctor", "--ranks", "2").refusal


@pytest.fixture(scope="module", params=["torch", "jax"])
def on_gpus(request, tmp_path_factory):
    """The doctor's rows for all of this machine's GPUs."""
    platforms = {"nvidia-smi": "cuda", "amd-smi": "rocm"}
    if not (platform := next((p for tool, p in platforms.items() if shutil.which(tool)), None)):
        pytest.skip("needs a GPU")
    module = pytest.importorskip(request.param)
    ranks = max(module.cuda.device_count(), 1) if request.param == "torch" else 1
    variables = {"JAX_PLATFORMS": platform, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    flags = (f"--framework={request.param}", f"--ranks={ranks}")
    return doctor(tmp_path_factory.mktemp("doctor"), *flags, **variables)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["versions", "ranks", *OPTIONAL_CHECKS])
def test_on_gpus(on_gpus, check):
    row = on_gpus[check]
    if row["status"] == "skipped":
        pytest.skip(row["message"])
    assert row["status"] == "ok", row
