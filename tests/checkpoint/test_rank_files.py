"""A `torch.save` file for each rank, as scripts/make_rank_file_fixtures.py had PyTorch write."""

import json
import shutil
import zipfile

import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from tests.checkpoint.samples import HERE, flip, numbered, unpack

ARCHIVES = sorted((HERE / "rank_files").glob("*.tar.xz"))
UP = "layers.1.up.weight"


@pytest.fixture
def saved(tmp_path):
    return unpack(HERE / "rank_files" / "torch-2.13.tar.xz", tmp_path / "saved")


def expected_in(folder):
    stated = json.loads((folder / "expected.json").read_text())
    return {name: np.array(values, np.float32) for name, values in stated.items()}


def model_file(rank):
    return f"model_world_size_4_rank_{rank}.pt"


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_every_job_reads_as_the_unsharded_model(archive, tmp_path):
    expected = expected_in(unpack(archive, tmp_path))
    jobs = sorted(tmp_path.glob("*sdp*"))
    assert len(jobs) >= 4
    for job in jobs:
        opened = checkpoint.open(job)
        assert (opened.format, opened.ranks) == ("torch", 4) and checkpoint.verify(job).ok
        for name, array in expected.items():
            np.testing.assert_allclose(opened.read(name), array, 1e-4, 1e-6, err_msg=str(job))
        assert opened.read("extra_state.lr_scheduler.last_epoch") == 1
        assert opened.entries["extra_state.rng.random.rank3"].per_rank


def test_a_strided_shard_of_several_ranges_in_files_of_another_name(saved):
    assert np.array_equal(checkpoint.open(saved / "strided").read("w"), numbered(2, 24))


def test_it_converts_and_loads_with_names_for_the_optimizers_state(saved, cli, tmp_path):
    flags = ["--format=dcp", "--ranks=3", "--rank-state=drop", "--no-sync"]
    assert cli("checkpoint", "convert", saved / "fsdp2-tp", tmp_path / "out", *flags).code == 0
    assert checkpoint.diff(saved / "fsdp2-tp", tmp_path / "out", drop="extra_state").same
    names = checkpoint.open(tmp_path / "out").read("optimizer.param_groups.0.params")
    assert names[:2] == ["embed.weight", "layers.0.up.weight"] and "head.weight" not in names


def test_state_that_no_order_of_the_parameters_fits_keeps_its_numbers(saved):
    for path in (saved / "strided").iterdir():
        path.rename(saved / "fsdp1" / model_file(int(path.stem[-1])))
    opened = checkpoint.open(saved / "fsdp1")
    assert opened.entries["optimizer.state.1.exp_avg.rank3"].per_rank
    assert [note.kind for note in opened.notes] == ["unnamed_state"]


def test_one_ranks_file_stands_for_its_series_and_replicas_are_read_once(saved):
    opened = checkpoint.open(saved / "hsdp2" / model_file(2))
    assert set(opened) == {name for name in expected_in(saved) if not name.startswith("optimizer")}
    assert opened.entries[UP].pieces == 2


@pytest.mark.parametrize("job", ["fsdp2", "fsdp1-no-mesh"])
def test_a_lost_file_is_named_with_its_part(saved, cli, tmp_path, job):
    (saved / job / model_file(1)).unlink()
    problems = {p.name: p.message for p in checkpoint.verify(saved / job).problems}
    assert f"{model_file(1)} is missing" in problems[UP] and "[3:6, 0:3]" in problems[UP]
    flags = ["--format=dcp", "--rank-state=drop"]
    assert (
        model_file(1) in cli("checkpoint", "convert", saved / job, tmp_path / "o", *flags).refusal
    )
    found = checkpoint.open(saved / job).read(UP, np.s_[6:])
    np.testing.assert_allclose(found, expected_in(saved)[UP][6:], 1e-4)


def test_a_replica_stands_in_for_a_lost_file_and_a_changed_byte_shows(saved):
    (saved / "hsdp2" / model_file(0)).write_bytes(b"")
    whole = checkpoint.open(saved / "hsdp2").read(UP)
    np.testing.assert_allclose(whole, expected_in(saved)[UP], 1e-4)
    flip(saved / "hsdp2" / model_file(2), whole[:5])
    with pytest.raises(CheckpointError, match="fails its checksum"):
        checkpoint.open(saved / "hsdp2").read(UP)


def test_replicas_that_differ_have_no_one_value(saved):
    # Ranks 0 and 2 hold the same half.
    path = saved / "hsdp2" / model_file(2)
    increment(path, checkpoint.open(path).read(UP)[:5])
    with pytest.raises(CheckpointError, match=f"differ in 15 elements.*{UP}"):
        checkpoint.open(saved / "hsdp2").read(UP)


def increment(path, array):
    """Adds 1 to these values, under a valid checksum."""
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in members.items():
            new.writestr(name, data.replace(array.tobytes(), (array + 1).tobytes()))


def test_files_of_two_saves_and_folders_above_a_model(saved, cli, tmp_path):
    step = tmp_path / "run" / "global_step_40"
    actor = shutil.copytree(saved / "fsdp2", step / "actor")
    (step / "data.pt").write_bytes(b"")
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("40")
    assert str(actor) in cli("checkpoint", "list", tmp_path / "run").refusal
    shutil.copy(actor / model_file(0), actor / "model_world_size_8_rank_0.pt")
    assert "several saves" in cli("checkpoint", "list", actor).refusal
    assert UP in checkpoint.open(actor / model_file(0))
