"""`compare` on real runs, against what was planted in them or is known about them."""

import json
from itertools import pairwise

import pytest

import steplens
from tests.traces import kinds_of

PLANTED = {
    "slow_op": "aten::max_pool2d_with_indices",
    "slow_loader": "enumerate(DataLoader)",
    "ddp4_straggler": "waiting for rank 2 in all_reduce",
}


@pytest.fixture
def sets(shared, corpus):
    return shared / "corpus"


@pytest.fixture
def recorded(shared):
    folder = shared / "recorded"
    return lambda old, new: steplens.compare(folder / old, folder / new, fail_above="2%")


def test_identical_code_is_no_change(recorded):
    for pair in (("base_a", "base_b"), ("base_b", "base_a")):
        found = recorded(*pair)
        assert found.verdict in ("same", "unsure") and not found.failed
        assert found.low_ns < 0 < found.high_ns and "remainder" not in repr(found)


@pytest.mark.parametrize("name", PLANTED)
def test_the_planted_change_is_the_top_row(shared, recorded, name):
    sets = json.loads((shared / "recorded/truth.json").read_text())["sets"]
    old = sets[name]["compare_with"]
    found = recorded(old, name)
    assert (found.verdict, found.failed, found.rows["name"][0]) == ("slower", True, PLANTED[name])
    before, after = (sets[each]["ranks"]["0"]["step_ms"] for each in (old, name))
    assert found.delta_ns / 1e6 == pytest.approx((sum(after) - sum(before)) / 10, rel=0.05)


def test_a_noisy_machine_fails_no_gate(recorded):
    for pair in (("noisy_a", "noisy_b"), ("noisy_b", "noisy_a")):
        found = recorded(*pair)
        assert (found.verdict, found.reason, found.failed) == ("unsure", "machine", False)
        assert "machine is the likely cause" in repr(found)


def test_loader_workers(sets):
    folder = sets / "resnet50-dataloader-2021"
    found = steplens.compare(folder / "workers0", folder / "workers4")
    assert (found.verdict, found.rows["name"][0]) == ("faster", "enumerate(DataLoader)")
    assert ("loader_stall", "gone") in found.findings.select("kind", "change").rows()


@pytest.mark.parametrize("name", ["bert-small", "qwen-0.5b", "timesformer", "vit-classifier"])
def test_one_model_on_two_vendors_pairs_its_work(sets, name):
    found = steplens.compare(*(sets / f"pair-{name}" / f"{g}.json.gz" for g in ("h100", "mi300x")))
    assert (found.verdict, found.reason) == ("unsure", "few_steps")
    assert "other_workload" not in kinds_of(found.notes) and found.settings["name"][0] == "device"
    work = found.rows.filter(part="compute")
    lone = work.filter((work["old_work_ns"] == 0) | (work["new_work_ns"] == 0))
    assert lone["old_work_ns"].sum() + lone["new_work_ns"].sum() < 0.02 * work["old_work_ns"].sum()


def test_another_gpu_world_size_and_graphs(sets):
    folder = sets / "diff-a100-vs-v100"
    found = steplens.compare(folder / "control.json.gz", folder / "test.json.gz")
    assert found.verdict == "slower" and "other_workload" in kinds_of(found.notes)
    assert found.settings["name"].to_list() == ["device", "world_size"]
    assert found.rows.select("name", "change").row(0) == ("matmul kernels", "other_kernel")


def test_snapshots(sets):
    paths = [
        sets / f"memory-snapshots/medium_{n}_training_memory_snapshot.pickle" for n in (128, 256)
    ]
    old, new = (steplens.open(path).memory()["peak_bytes"][0] for path in paths)
    found = steplens.compare(*paths, fail_memory_above="10%")
    assert found.failed and found.delta_bytes == new - old == found.memory["delta_bytes"].sum()


def test_each_set_against_the_next_has_no_verdict_and_adds_up(sets, tmp_path):
    every = sorted(path for path in sets.iterdir() if path.is_dir() and path.name != "LICENSES")
    with pytest.warns(steplens.SteplensWarning):
        saved = [steplens.baseline(path, tmp_path / f"{path.name}.json") for path in every]
    assert max(path.stat().st_size for path in saved) < 1e6
    for old, new in pairwise(saved):
        found = steplens.compare(old, new)
        assert found.verdict == "unsure", (old.name, new.name)
        assert repr(found) and found.markdown()
        if len(found.rows):
            assert found.rows["delta_ns"].sum() + found.remainder_ns == found.delta_ns
            assert abs(found.remainder_ns) < 200
