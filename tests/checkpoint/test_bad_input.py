"""Hostile and damaged files give one line, and run nothing."""

import json
import pickle
import random
import shutil
import struct
import zipfile

import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from steplens.checkpoint._writers.dcp import Name, Persistent, dumps
from tests.checkpoint import samples
from tests.checkpoint.samples import HERE, numbered, write_safetensors

ROUNDS = 100


def write_archive(path, pickled, storage=bytes(8)):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", pickled)
        archive.writestr("a/data/0", storage)
    return path


def tensor(shape, strides, offset=0):
    storage = Persistent(("storage", Name("torch", "FloatStorage"), "0", "cpu", 2))
    return Name("torch._utils", "_rebuild_tensor_v2")(storage, offset, shape, strides, False, {})


def test_pickles_run_nothing(tmp_path, sharded, cli):
    attack = Name("os", "mkdir")(str(tmp_path / "ran"))
    (sharded / ".metadata").write_bytes(dumps(attack))
    (tmp_path / "bare.pt").write_bytes(dumps(attack))
    for path in (sharded, tmp_path / "bare.pt", write_archive(tmp_path / "a.pt", dumps(attack))):
        refusal = cli("checkpoint", "list", path).refusal
        assert "would call os.mkdir, so it was refused and nothing was run" in refusal
    hidden = write_archive(tmp_path / "b.pt", dumps({"w": tensor((2,), (1,)), "x": (attack,)}))
    assert "only running os.mkdir" in cli("checkpoint", "verify", hidden).out
    command = ("checkpoint", "convert", hidden, tmp_path / "out", "--format=dcp")
    assert "only running os.mkdir" in cli(*command).refusal
    assert not (tmp_path / "ran").exists()


def bomb():
    nested = [1]
    for _ in range(60):
        nested = [nested, nested]
    return pickle.dumps({"x": nested})


def loop():
    nested = {}
    nested["again"] = nested
    return pickle.dumps(nested)


@pytest.mark.parametrize(
    ("pickled", "words"),
    [
        (dumps({"w": tensor((3,), (1,))}), "has a storage of 8 bytes"),
        (dumps({"w": tensor((2,), (1,), offset=-1)}), "no count"),
        (dumps({"w": tensor((2**40,), (0,))}), "has a storage of 8 bytes"),
        (b"\x80\2}r\xff\xff\xff\x7f.", "cut short or damaged"),
        (b"\x80\4\x8e" + struct.pack("<Q", 2**60) + b".", "cut short or damaged"),
        (bomb(), "unfolds into"),
        (loop(), "is not a sound"),
    ],
    ids=["long", "before", "expanded", "memo", "bytes", "bomb", "loop"],
)
def test_pickles_that_lie(tmp_path, cli, pickled, words):
    assert words in cli("checkpoint", "list", write_archive(tmp_path / "a.pt", pickled)).refusal


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shape": [2**40, 2**40]}, "claims 16 bytes"),
        ({"shape": [2**50], "data_offsets": [0, 2**52]}, "absurd shape"),
        ({"shape": [-2, -2]}, "no count"),
        ({"shape": "2"}, "Expected `array`"),
        ({"dtype": "F7"}, "unknown dtype 'F7'"),
        ({"data_offsets": [8, 24]}, "shares its bytes"),
    ],
)
def test_safetensors_headers_that_lie(tmp_path, cli, change, words):
    arrays = {"a": numbered(4), "b": numbered(4)}
    path = write_safetensors(tmp_path / "m", arrays, edit=lambda table: table["a"].update(change))
    assert words in cli("checkpoint", "list", path).refusal


def test_an_absurd_header_is_refused_at_once(tmp_path, cli):
    for length, words in ((2**62, "absurd header"), (9999, "has 10 bytes but needs 10,007")):
        (tmp_path / "m.safetensors").write_bytes(struct.pack("<Q", length) + b"{}")
        assert words in cli("checkpoint", "list", tmp_path / "m.safetensors").refusal


def test_a_size_that_the_files_cannot_back_is_never_allocated(tmp_path):
    lie = {"shape": [2**40], "data_offsets": [0, 2**42]}
    path = write_safetensors(tmp_path / "m", {"a": numbered(4)}, edit=lambda t: t["a"].update(lie))
    for read in (lambda: checkpoint.open(path).read("a"), lambda: checkpoint.restore(path, ["a"])):
        with pytest.raises(CheckpointError, match="stops after"):
            read()


@pytest.mark.parametrize("file", ["../in/model.safetensors", "/etc/passwd", "a/../../x", "s3://b"])
def test_an_index_cannot_point_outside(model, tmp_path, cli, file):
    (folder := tmp_path / "index").mkdir()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"step": file}}))
    assert "outside its folder" in cli("checkpoint", "list", folder).refusal


def test_nor_can_dcps_or_orbaxs(sharded, tmp_path, cli):
    checkpoint.convert(sharded, tree := tmp_path / "tree", "orbax")
    for index, old, new in (
        (sharded / ".metadata", b"__1_0.distcp", b"../_0.distcp"),
        (tree / "_METADATA", b'"key": "step"', b'"key": "../step"'),
    ):
        index.write_bytes(index.read_bytes().replace(old, new))
        assert "outside its folder" in cli("checkpoint", "list", index.parent).refusal


def test_links_out_of_the_folder_need_consent(sharded, tmp_path, cli):
    shard = sharded / "__1_0.distcp"
    shard.symlink_to(shard.rename(tmp_path / "elsewhere"))
    assert "pass --follow-links" in cli("checkpoint", "verify", sharded).refusal
    assert cli("checkpoint", "verify", sharded, "--follow-links").code == 0


def test_the_hubs_cache_and_a_named_link_need_none(model, tmp_path):
    snapshot = tmp_path / "hub" / "models--a--b" / "snapshots" / "0"
    snapshot.mkdir(parents=True)
    (snapshot / model.name).symlink_to(shutil.copy(model, snapshot.parents[1] / "blob"))
    assert checkpoint.verify(snapshot).ok
    (snapshot / "named").symlink_to(model)
    assert checkpoint.verify(snapshot / "named").ok


def test_what_is_no_checkpoint(tmp_path, sharded, cli):
    (tmp_path / "two").mkdir()
    files = {"lfs.safetensors": "version https://git-lfs", "a.txt": "hello", "empty.pt": ""}
    for name, text in (files | dict.fromkeys(["two/a.pt", "two/b.pt", "__1.metadata"], "")).items():
        (tmp_path / name).write_text(text)
    checkpoint.convert(sharded, tmp_path / "tree", "orbax")
    (sharded / ".metadata").unlink(), (tmp_path / "tree" / "_METADATA").unlink()
    (tmp_path / "edited.index.json").write_text('{"weight_map": {},\n}')
    for name, words in {
        "absent": "is missing or empty",
        "a.txt": "is no checkpoint",
        "a.txt/below": "is missing or empty",
        "empty.pt": "is no checkpoint",
        "lfs.safetensors": "git lfs pull",
        "two": "holds a.pt, b.pt; pass one",
        "tree": "_METADATA is missing",
        "edited.index.json": " column ",
        "sharded": "DCP shards but no .metadata",
        "sharded/__0_0.distcp": "is one shard",
        "__1.metadata": "is one shard",
    }.items():
        assert words in cli("checkpoint", "list", tmp_path / name).refusal
    assert "knows no nonesuch" in cli("checkpoint", "list", "nonesuch://a").refusal


def test_a_sound_file_that_cannot_be_read_is_not_called_damaged(tmp_path):
    write_archive(tmp_path / "keys.pt", dumps({"a.b": 1, "a": {"b": 2}}))
    np.savez(tmp_path / "a.npz", w=numbered(2))
    for name, words in {
        "keys.pt": r"keys\.pt, two entries are called 'a\.b' once dots join their keys; rename",
        "a.npz": r"a\.npz is a zip archive that torch\.save did not write",
    }.items():
        with pytest.raises(CheckpointError, match=words) as caught:
            checkpoint.open(tmp_path / name)
        assert not isinstance(caught.value, checkpoint.DamageError)


@pytest.mark.parametrize(
    ("code", "shape", "words"),
    [("F6_E2M3", [4], "six-bit"), ("F6_E3M2", [2, 2], "six-bit"), ("F4", [2, 3], "in pairs")],
)
def test_floats_that_no_array_holds_leave_the_rest_readable(tmp_path, code, shape, words):
    arrays = {"odd": numbered(3, dtype=np.uint8), "w": numbered(2)}
    path = write_safetensors(
        tmp_path / "m", arrays, edit=lambda table: table["odd"].update(dtype=code, shape=shape)
    )
    with pytest.raises(CheckpointError, match=f"'odd', as .*{words}.*--drop"):
        checkpoint.convert(path, tmp_path / "out", "dcp")
    checkpoint.convert(path, tmp_path / "out", "dcp", drop="odd", sync=False)
    samples.assert_holds(tmp_path / "out", {"w": numbered(2)})


def test_names_stay_text(tmp_path, cli):
    name = "=[bold]\x1b[2J\n{n}"
    a = write_safetensors(tmp_path / "a", {name: numbered(1) + float("nan")})
    b = write_safetensors(tmp_path / "b", {"b": numbered(1)})
    dry_run = ("convert", a, tmp_path / "c", "--format=dcp", "--dry-run")
    for command in (("list", a), ("verify", a), ("diff", a, b), dry_run):
        assert r"=[bold]\x1b[2J\n{n}" in cli("checkpoint", *command).out
        assert json.loads(cli("checkpoint", *command, "--json").out)["rows"][0]["name"] == name
        assert "'=[bold]\\x1b" in cli("checkpoint", *command, "--csv").out


@pytest.mark.parametrize("format", ["dcp", "safetensors", "orbax", "tensorflow", "deepspeed"])
def test_random_damage_is_never_a_crash(tmp_path, format):
    folder = tmp_path / "sample"
    if format == "tensorflow":
        shutil.copytree(HERE / format, folder, ignore=shutil.ignore_patterns("many*"))
    elif format == "deepspeed":
        shutil.copytree(HERE / format / "stage1" / "global_step3", folder)
    else:
        checkpoint.save(tmp_path / "in", {"w": numbered(4, 3), "run": {"betas": (0.9, 1)}})
        checkpoint.convert(tmp_path / "in", folder, format, ranks=2, sync=False)
    chance, files, caught = random.Random(0), sorted(samples.contents(folder).items()), 0
    for _ in range(ROUNDS):
        name, original = chance.choice(files)
        data = bytearray(original)
        at = chance.randrange(len(data))
        data[at:] = chance.choice([b"", *(bytes([chance.randrange(256)]) + data[at + 1 :],) * 5])
        (folder / name).write_bytes(data)
        try:
            caught += not checkpoint.verify(folder).ok
            checkpoint.convert(folder, tmp_path / "out", "dcp", dry_run=True)
        except CheckpointError:
            caught += 1
        (folder / name).write_bytes(original)
    assert caught > ROUNDS / 4
