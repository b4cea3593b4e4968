"""Nothing is lost, skipped or mistaken for something else without a word."""

import json
import os
from collections import namedtuple

import fsspec
import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from steplens.core.errors import SteplensWarning
from tests.checkpoint.samples import contents, numbered, write_safetensors

pytestmark = pytest.mark.filterwarnings("error::steplens.core.errors.SteplensWarning")


def notes(result):
    return {note.kind: note.message for note in result.notes}


@pytest.mark.parametrize(
    "files",
    [
        {"vae": "a", "unet": "b"},
        {"epoch-1": "a", "epoch-2": "a"},
        {"epoch-00001-of-00002": "a", "epoch-00002-of-00002": "a"},
        {"a-00001-of-00001": "a", "b-00001-of-00001": "b"},
    ],
)
def test_several_checkpoints_are_not_replaced_as_one(tmp_path, model, files):
    for file, name in files.items():
        write_safetensors(tmp_path / "out" / f"{file}.safetensors", {name: numbered(2)})
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="would be lost"):
        checkpoint.convert(model, tmp_path / "out", "safetensors", overwrite=True)
    with pytest.raises(CheckpointError, match="would be lost"):
        checkpoint.save(tmp_path / "out", {"w": numbered(2)}, overwrite=True)
    assert contents(tmp_path) == before


def test_a_stranger_deep_inside_is_not_replaced(tmp_path):
    checkpoint.save(source := tmp_path / "a", {"w": numbered(2), "step": 1, "name": "x"})
    checkpoint.convert(source, out := tmp_path / "out", "orbax")
    (out / "w" / "NOTES.txt").touch()
    with pytest.raises(CheckpointError, match=r"holds w/NOTES\.txt, which"):
        checkpoint.convert(source, out, "orbax", overwrite=True)
    (out / "w" / "NOTES.txt").unlink()
    checkpoint.convert(source, out, "dcp", overwrite=True)


def test_one_file_wins_over_a_stale_index(tmp_path):
    write_safetensors(tmp_path / "model-00001-of-00001.safetensors", {"w": numbered(2)})
    write_safetensors(tmp_path / "model.safetensors", {"w": numbered(2) + 5})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "model-00001-of-00001.safetensors"}}))
    opened = checkpoint.open(tmp_path)
    assert opened.read("w")[0] == 5 and index.name in notes(opened)["stale_index"]
    with pytest.warns(SteplensWarning, match="stale"):
        checkpoint.load(tmp_path, {"w": numbered(2)})
    assert checkpoint.open(index).read("w")[0] == 0
    index.write_text(json.dumps({"weight_map": {"w": "model.safetensors"}}))
    assert not checkpoint.open(tmp_path).notes


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("format", ["dcp", "safetensors", "orbax"])
def test_an_overwritten_checkpoint_must_be_opened_again(tmp_path, format, is_remote, was_read):
    checkpoint.save(tmp_path / "old", {"w": numbered(4), "v": numbered(4) + 1})
    checkpoint.save(tmp_path / "new", {"v": numbered(4) + 2, "w": numbered(4) + 3})
    out = f"memory://{tmp_path}/out" if is_remote else tmp_path / "out"
    checkpoint.convert(tmp_path / "old", out, format, sync=False)
    for path in tmp_path.glob("out/**/*"):
        os.utime(path, (1, 1))
    opened = checkpoint.open(out)
    if was_read:
        opened.read("w")
    checkpoint.convert(tmp_path / "new", out, format, sync=False, overwrite=True)
    for use in (lambda o: o.read("w"), checkpoint.verify, lambda o: checkpoint.diff(o, out)):
        with pytest.raises(CheckpointError, match="changed since it was opened; open it again"):
            use(opened)
    if is_remote:
        fsspec.filesystem("memory").rm(out, recursive=True)


@pytest.mark.parametrize(
    ("state", "skipped"),
    [
        ({"ema": None}, "ema.v, ema.w"),
        ({"ema": {"w": numbered(1)}}, "ema.v"),
        ({"h": [{"l": 0}]}, "h.1.l"),
    ],
)
def test_skipped_state_is_named(tmp_path, state, skipped):
    saved = {"ema": {"v": numbered(1), "w": numbered(1)}, "h": [{"l": 1}, {"l": 2}]}
    checkpoint.save(tmp_path / "a", saved)
    with pytest.warns(SteplensWarning, match=f"no place for {skipped} of") as caught:
        checkpoint.load(tmp_path / "a", state)
    assert "an optimizer" not in str(caught[0].message)
    checkpoint.load(tmp_path / "a", {"ema": saved["ema"]})


def test_a_module_with_fewer_layers_and_one_with_tied_weights(tmp_path):
    torch = pytest.importorskip("torch")

    def layers(count):
        return torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(count)))

    checkpoint.save(tmp_path / "a", saved := layers(2))
    for state in (layers(1), layers(1).state_dict()):
        with pytest.warns(SteplensWarning, match=r"no place for 1\.weight"):
            checkpoint.load(tmp_path / "a", state)
    with pytest.raises(CheckpointError, match=r"has no '2\.weight'"):
        checkpoint.load(tmp_path / "a", layers(3))
    tied = layers(3)
    tied[2].weight = tied[0].weight
    checkpoint.load(tmp_path / "a", tied)
    assert torch.equal(tied[2].weight, saved[0].weight)


def test_the_optimizer_hint(tmp_path):
    checkpoint.save(tmp_path / "a", {"o": {"state": {"m": numbered(1)}, "param_groups": [1]}})
    with pytest.warns(SteplensWarning, match="an optimizer has none"):
        checkpoint.load(tmp_path / "a", {"o": {"state": {}, "param_groups": [1]}})


def test_only_the_same_view_is_tied(tmp_path):
    checkpoint.save(tmp_path / "a", {"a": numbered(2)})
    flat = np.zeros(4, np.float32)
    assert checkpoint.load(tmp_path / "a", {"b": flat[:2], "a": flat[:2]})["b"][1] == 1
    with pytest.raises(CheckpointError, match="has no 'b'"):
        checkpoint.load(tmp_path / "a", {"a": flat[:2], "b": flat[2:]})


def test_an_empty_container_keeps_its_type(tmp_path):
    empty = namedtuple("EmptyState", "")()
    checkpoint.save(tmp_path / "a", {"a": None, "b": (), "c": [1]})
    loaded = checkpoint.load(tmp_path / "a", {"a": empty, "b": empty, "c": []})
    assert loaded["a"] is empty and loaded["b"] is empty and loaded["c"] == [1]


@pytest.mark.parametrize(
    ("saved", "dtype"),
    [
        (np.array(1e6, np.float32), np.float16),
        (1e6, np.float16),
        (2**40, np.int32),
    ],
)
def test_a_load_that_would_overflow(tmp_path, saved, dtype):
    checkpoint.save(tmp_path / "a", {"w": saved, "mask": np.array([-np.inf, 1])})
    with pytest.raises(CheckpointError, match=r"'w' in .* cannot hold"):
        checkpoint.load(tmp_path / "a", {"w": np.zeros(np.shape(saved), dtype)})
    assert checkpoint.load(tmp_path / "a", {"mask": np.zeros(2, np.float16)})["mask"][0] == -np.inf


def test_files_that_were_not_read_are_named(model):
    assert "not_read" not in notes(checkpoint.verify(model.parent))
    (model.parent / "optimizer.pt").write_bytes(b"PK")
    for result in (checkpoint.verify(model.parent), checkpoint.diff(model, model.parent)):
        assert "did not read optimizer.pt" in notes(result)["not_read"]
    assert "not_read" not in notes(checkpoint.verify(model))


def test_nonfinite_values_name_their_flag(tmp_path):
    checkpoint.save(tmp_path / "a", {"best": np.array(np.inf)})
    assert "--allow-nonfinite" in checkpoint.verify(tmp_path / "a").problems[0].message


def test_a_matrixs_rank_is_no_processs(tmp_path):
    shared = ["lora_rank_8.step", "a.low_rank_4.step", "lora.rank_8.step"]
    own = ["dp_rank_0.step", "flow_rank_0", "lora.rank0"]
    checkpoint.save(tmp_path / "a", dict.fromkeys(shared + own, 1))
    entries = checkpoint.open(tmp_path / "a").entries
    assert {name for name in entries if entries[name].per_rank} == set(own)


def test_a_cast_mentions_the_configurations_dtype(model, tmp_path):
    (model.parent / "config.json").write_text('{"torch_dtype": "float32"}')
    done = checkpoint.convert(
        model.parent, tmp_path / "a", "dcp", cast={"embed": "bf16"}, dry_run=True
    )
    assert "still says float32" in notes(done)["config_dtype"]
    done = checkpoint.convert(model.parent, tmp_path / "a", "dcp", dry_run=True)
    assert "config_dtype" not in notes(done)


@pytest.mark.parametrize(
    ("format", "ranks", "is_ignored"),
    [("dcp", 1, True), ("orbax", 1, True), ("safetensors", 2, True), ("safetensors", 1, False)],
)
def test_a_file_size_that_has_no_effect(model, tmp_path, format, ranks, is_ignored):
    options = {"ranks": ranks, "max_file_size": "5GB", "dry_run": True}
    done = checkpoint.convert(model, tmp_path / "a", format, **options)
    assert ("max_file_size" in notes(done)) == is_ignored


def test_diff_selects_by_the_new_names(model):
    with pytest.raises(CheckpointError, match=r"before --rename.*such as 'weight'"):
        other = write_safetensors(model.with_name("b.safetensors"), {"weight": numbered(1)})
        checkpoint.diff(model, other, select="embed", rename={r"^embed\.": ""})
