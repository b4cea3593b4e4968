"""Files keep the names that libraries look for, and no verdict covers what was not read."""

import json
import shutil
from fractions import Fraction

import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from tests.checkpoint.samples import numbered, write_safetensors

ARRAYS = {"a.0.w": numbered(4), "a.1.w": numbered(4)}


def files_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("stem", "index"),
    [
        ("adapter_model", "adapter_model.safetensors.index.json"),
        ("diffusion_pytorch_model", "diffusion_pytorch_model.safetensors.index.json"),
        ("diffusion_pytorch_model.fp16", "diffusion_pytorch_model.safetensors.index.fp16.json"),
    ],
)
def test_files_keep_their_names_whole_and_sharded(tmp_path, stem, index):
    write_safetensors(tmp_path / "in" / f"{stem}.safetensors", ARRAYS)
    checkpoint.convert(tmp_path / "in", tmp_path / "cut", max_file_size=16)
    shards = [f"{stem}-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert files_in(tmp_path / "cut") == sorted([*shards, index])
    assert list(json.loads((tmp_path / "cut" / index).read_text())["weight_map"].values()) == shards
    checkpoint.convert(tmp_path / "cut", tmp_path / "whole")
    assert files_in(tmp_path / "whole") == [f"{stem}.safetensors"]


@pytest.mark.parametrize(
    ("config", "text", "name"),
    [
        ("adapter_config.json", "{}", "adapter_model"),
        ("config.json", '{"_diffusers_version": "0.30.0"}', "diffusion_pytorch_model"),
        ("config.json", "{}", "model"),
    ],
)
def test_the_name_comes_back_from_another_format(tmp_path, config, text, name):
    checkpoint.save(tmp_path / "dcp", ARRAYS)
    (tmp_path / "dcp" / config).write_text(text)
    checkpoint.convert(tmp_path / "dcp", tmp_path / "out", "safetensors")
    assert files_in(tmp_path / "out") == sorted([config, f"{name}.safetensors"])


@pytest.mark.parametrize("text", ["b$1.x", "b${1}.x", "b$<n>.x", r"b\1.x"])
def test_a_group_in_a_renaming_is_understood(tmp_path, cli, text):
    source = write_safetensors(tmp_path / "a.safetensors", ARRAYS)
    command = ("checkpoint", "convert", source, tmp_path / "out", "--dry-run", "--rename")
    rows = cli(*command, rf"a\.(?P<n>\d)\.w={text}", "--json").json["rows"]
    assert [row["name"] for row in rows] == ["b0.x", "b1.x"]
    assert "is no renaming" in cli(*command, r"a\.(\d)=$2").refusal


def test_a_pickled_partial_sum_is_not_called_sound_or_equal(tmp_path, cli):
    torch = pytest.importorskip("torch")
    from torch.distributed.device_mesh import DeviceMesh

    from steplens.core.torch_compat import DTensor, Partial

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        tensor = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0]), [Partial()])
        torch.save({"w": tensor, "step": 1}, tmp_path / "a.pt")
    finally:
        torch.distributed.destroy_process_group()
    for command in (["verify"], ["diff", tmp_path / "a.pt"]):
        done = cli("checkpoint", *command, tmp_path / "a.pt")
        assert done.code == 3 and done.out.startswith("Not confirmed")
    found = checkpoint.verify(tmp_path / "a.pt")
    assert not found.ok and [each.name for each in found.unchecked] == ["w"]


def test_a_fault_outranks_what_was_not_read(tmp_path, cli):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.tensor([torch.nan]), "odd": Fraction(1, 3)}, tmp_path / "a.pt")
    torch.save({"w": torch.tensor([1.0]), "odd": Fraction(1, 3)}, tmp_path / "b.pt")
    assert cli("checkpoint", "verify", tmp_path / "a.pt").code == 1
    assert cli("checkpoint", "diff", tmp_path / "a.pt", tmp_path / "b.pt").code == 1


def test_a_megatron_folder_without_its_weights(tmp_path, cli):
    torch = pytest.importorskip("torch")
    (folder := tmp_path / "iter_0000100").mkdir()
    torch.save({"iteration": 100}, folder / "common.pt")
    done = cli("checkpoint", "verify", folder)
    assert done.code == 1 and ".metadata is missing" in "".join(done.out.splitlines())
    with pytest.raises(CheckpointError, match="is not whole"):
        checkpoint.convert(folder, tmp_path / "out", "dcp")
    assert not checkpoint.diff(folder, folder).same
    assert checkpoint.verify(folder / "common.pt").ok


def test_state_beside_the_weights_counts_and_code_does_not(model, cli, tmp_path):
    folder = model.parent
    (folder / "figures").mkdir()
    for name in ("config.json", "modeling.py", "figures/loss.png"):
        (folder / name).write_text("{}")
    assert cli("checkpoint", "verify", folder).code == 0
    (folder / "optimizer.pt").write_bytes(b"one")
    assert cli("checkpoint", "verify", folder).code == 3
    assert cli("checkpoint", "verify", folder, "--select", "embed").code == 0
    other = shutil.copytree(folder, tmp_path / "other")
    assert cli("checkpoint", "diff", folder, other).code == 0
    (other / "optimizer.pt").write_bytes(b"two")
    assert cli("checkpoint", "diff", folder, other).code == 3
    assert cli("checkpoint", "diff", model, model, "--drop", "*").code == 3


def test_files_that_only_share_a_folder_are_not_taken_for_copies(tmp_path):
    first = write_safetensors(tmp_path / "epoch1.safetensors", {"w": numbered(2)})
    write_safetensors(tmp_path / "epoch2.safetensors", {"w": numbered(2) + 1})
    for read in (
        lambda: checkpoint.open(tmp_path).read("w"),
        lambda: checkpoint.load(tmp_path, {"w": np.zeros(2, np.float32)}),
        lambda: checkpoint.restore(tmp_path, ["w"]),
    ):
        with pytest.raises(CheckpointError, match="has no one value"):
            read()
    assert checkpoint.diff(first, tmp_path).differences[0].kind == "copies_disagree"


def test_an_unfinished_orbax_save_is_not_sound(model, tmp_path):
    checkpoint.convert(model, tmp_path / "a", "orbax", drop="nothing", sync=False)
    unfinished = (tmp_path / "a").rename(tmp_path / "a.orbax-checkpoint-tmp-1")
    assert [each.kind for each in checkpoint.verify(unfinished).problems] == ["missing"]
