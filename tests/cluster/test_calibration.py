import json
from pathlib import Path

import pytest

from steplens.cluster import Cluster, Hardware, Workload
from steplens.core.versions import loads_toml
from steplens.devices.hardware import device_to_toml
from tests import machine, traces
from tests.cluster.models import SMALL

STORED = Path(__file__).parents[1] / "stored" / "device-v1.toml"


def test_the_stored_sample_opens_everywhere(cli, tmp_path):
    assert loads_toml(device_to_toml(Hardware.of(STORED).device)) == loads_toml(STORED.read_text())
    rows = cli("roofline", traces.DEMO, "--device", STORED, "--json").json["rows"]
    assert {row["peak_tflops"] for row in rows if row["name"] == "aten::mm"} == {0.1}
    job = machine.write_job(tmp_path / "job", [machine.repeated(lambda rank: rank.op(100))])
    slower = cli("predict", job, "--on", STORED, "--json").json
    assert slower["step_ns"] > slower["measured_step_ns"]
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    assert cli("plan", tmp_path, "--on", f"1x{STORED}", "--json").json["rows"]


def test_a_kernel_takes_its_measured_time_and_fresh_pages_more():
    from tests.cluster.steps import torch

    def build(device):
        square = torch.ones(512, 512)
        large = torch.ones(2**24)
        return lambda: (square @ square, large.add_(large), large + large)

    product, in_place, fresh = Cluster(STORED).measure_costs(Workload.from_torch(build)).ops
    assert product.time_ns == pytest.approx(3_000_000, rel=0.02)
    assert in_place.time_ns == pytest.approx(1_900_000 * 3 * 2**26 / 37748736, rel=0.03)
    assert fresh.time_ns - in_place.time_ns == pytest.approx(2**26 / 2, abs=2)


def test_calibrate_replaces_nothing_unasked(cli, tmp_path):
    path = tmp_path / "machine.toml"
    path.write_text("mine = 1")
    assert "not a calibration" in cli("calibrate", "-o", path, "--overwrite").refusal
    path.write_text(STORED.read_text())
    assert "--overwrite" in cli("calibrate", "-o", path).refusal


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", "$.version"),
        ("op_ns = 1000", "op_ns = nan", "op_ns"),
        ("[5000, 0, 12288, 12288]", "[0, 0, 12288, 12288]", "samples of add"),
        ("[5000, 0, 12288, 12288]", "[5000, 0, 12288, 12288, 1]", "samples of add"),
        ("threads", "thread", "thread"),
    ],
)
def test_a_bad_spec_names_the_field(cli, tmp_path, old, new, words):
    (path := tmp_path / "bad.toml").write_text(STORED.read_text().replace(old, new))
    assert words in cli("devices", path).refusal


def test_a_family_is_read_in_any_case(tmp_path):
    (path := tmp_path / "cpu.toml").write_text(STORED.read_text().replace('"cpu"', '"CPU"'))
    assert [each.name for each in Cluster(path).list_devices()] == ["cpu:0"]


def test_devices_lists_this_machine(cli):
    here = Cluster().list_devices()[0]
    assert cli("devices", "--json").json["machine"][0]["cores"] == here.cores
    assert "cpu:0" in cli("devices").out and "cpu:0" not in cli("devices", "h100").out


def test_the_cost_of_new_pages_is_timed_on_pages_that_are_new():
    pytest.importorskip("torch")
    resource = pytest.importorskip("resource")
    from steplens.cluster._pytorch.benchmark import _page_ns_per_mb

    # Freed, these leave the heap a hole that is larger than what is timed.
    *blocks, _last = [bytearray(100_000) for _ in range(1000)]
    del blocks
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    _page_ns_per_mb()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before >= 2**26 // 2**21
