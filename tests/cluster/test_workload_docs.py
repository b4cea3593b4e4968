"""Runs the examples of workloads in docs/clusters.md."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from steplens.cluster import Cluster, Hardware, Workload
from tests import machine
from tests.cluster.models import SMALL
from tests.cluster.test_calibration import STORED
from tests.cluster.test_docs import WORKLOADS
from tests.cluster.test_surface import CALLS, FLAGS, SIGNATURES


def test_examples(cli, tmp_path, monkeypatch):
    for framework in ("torch", "jax"):
        pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(SMALL))
    machine.write_job(tmp_path / "traces", [machine.repeated(lambda rank: rank.op(1000))])
    exec("\n".join(re.findall(r"```python\n(.*?)```", WORKLOADS, re.DOTALL)), examples := {})
    shutil.copy(STORED, "machine.toml")
    answers = {
        line.split()[0]: cli(*shlex.split(line), "--json").json
        for line in re.findall("^steplens (.*)", WORKLOADS, re.MULTILINE)
    }
    assert " ".join(answers["calibrate"]) == "version rows output samples notes"
    sheet = Hardware.of("machine.toml").device
    assert sheet.fp32_tflops == answers["calibrate"]["rows"][0]["fp32_tflops"]
    kernels = {curve.kernel for curve in sheet.measured.curves}
    assert {"matmul", "convolution_backward", "attention", "add", "embedding"} <= kernels
    linear = Workload.from_torch(examples["build"])
    assert Cluster("machine.toml").measure_costs(linear).modelled_share == 1


def test_every_field_and_flag_is_described():
    records = ("Costs", "LiveTensor", "Op", "OpCost", "PeakMemory", "Tensor")
    words = [f"`{field}`" for name in records for field in SIGNATURES[name].split()]
    words += [f"{method}(" for calls in CALLS.values() for method in calls]
    words += [f"--{flag}" for flag in FLAGS["calibrate"].split()]
    assert [word for word in words if word not in WORKLOADS] == []
