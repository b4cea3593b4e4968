import json
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from steplens.sharding import Layout, Mesh
from tests.checkpoint import samples
from tests.checkpoint.samples import assert_holds, assert_same, contents, numbered, weights

FORMATS = ["dcp", "safetensors", "orbax"]


@pytest.fixture
def convert(cli, tmp_path):
    def run(source, *flags, to=tmp_path / "out", format="dcp"):
        return cli("checkpoint", "convert", source, to, "--format", format, "--no-sync", *flags)

    return run


@settings(max_examples=40)
@given(arrays.array_shapes(min_dims=2, max_dims=3, max_side=23), st.data())
def test_any_layout_and_format_to_any_other(shape, data):
    full = numbered(*shape, dtype=data.draw(st.sampled_from([np.uint8, np.int64])))
    with tempfile.TemporaryDirectory() as scratch:
        path = samples.write_safetensors(Path(scratch, "0"), {"t": full})
        for step in "12":
            mesh = Mesh({axis: data.draw(st.integers(1, 3)) for axis in "xy"})
            spec = data.draw(st.permutations(["x", "y", None]))[: len(shape)]
            layout = Layout(spec, mesh, uneven=data.draw(st.sampled_from(["chunk", "balanced"])))
            format = data.draw(st.sampled_from(FORMATS))
            options = {"layouts": {"t": layout}, "max_memory": "64KiB", "sync": False}
            checkpoint.convert(path, path := Path(scratch, step), format, **options)
            assert_holds(path, {"t": full})
            assert checkpoint.verify(path).ok


@pytest.mark.parametrize("format", FORMATS)
def test_rows_to_columns_reads_each_byte_once_as_the_dry_run_says(tmp_path, convert, format):
    full = numbered(1024, 512)
    source = samples.write_dcp(tmp_path / "rows", {"w": full}, ranks=8)
    flags = ("--ranks", 4, "--layout", "w=*,ranks", "--max-memory", "8MB", "--json")
    before = contents(tmp_path)
    planned = convert(source, *flags, "--dry-run", format=format).json
    assert contents(tmp_path) == before and len([*tmp_path.iterdir()]) == 2
    done = convert(source, *flags, format=format).json
    costs = ("bytes_read", "reads", "bytes_written", "files")
    assert [planned[key] for key in costs] == [done[key] for key in costs]
    assert full.nbytes < done["bytes_read"] < 1.02 * full.nbytes and done["reads"] < 40
    assert done["bytes_written"] == sum(map(len, contents(tmp_path / "out").values()))
    assert planned["largest_file_bytes"] == max(map(len, contents(tmp_path / "out").values()))
    assert planned["max_memory_bytes"] == 8_000_000
    assert (done["rows"][0]["source_layout"], done["rows"][0]["layout"]) == ("8×1", "1×4")
    assert_holds(tmp_path / "out", {"w": full})
    assert (
        contents(source).items() <= {k.removeprefix("rows/"): v for k, v in before.items()}.items()
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak from /proc")
def test_a_tensor_larger_than_the_cap(tmp_path):
    rows = 1 << 16
    path = samples.write_safetensors(
        tmp_path / "a.safetensors",
        {"w": numbered(1, 1024)},
        edit=lambda table: table["w"].update(shape=[rows, 1024], data_offsets=[0, rows * 4096]),
    )
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + (rows - 1) * 4096)
    code = (
        "import sys; from steplens.cli.main import main; assert not main(sys.argv[1:]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    flags = ["--format=dcp", "--ranks=2", "--layout=w=*,ranks", "--cast=bf16", "--max-memory=128MB"]
    command = [sys.executable, "-c", code, "checkpoint", "convert", path, tmp_path / "b", *flags]
    assert int(subprocess.check_output([*command, "--no-sync"]).split()[-1]) * 1024 < 128e6
    found = checkpoint.open(tmp_path / "b").read("w", np.s_[:1])
    assert_same(found, numbered(1, 1024, dtype=ml_dtypes.bfloat16))


def test_select_drop_rename_and_cast(model, tmp_path, convert):
    flags = ["--select", "block", "--select", "*.weight", "--select", "step", "--drop", "conv.*"]
    flags += ["--rename", r"^block\.(\d)=layers.\1", "--rename", r"\.(?=bias)=_"]
    answer = convert(model, *flags, "--cast", "bf16", "--cast", "*.bias=float64", "--json").json
    expected = {
        "embed.weight": weights()["embed.weight"].astype(ml_dtypes.bfloat16),
        "layers.0.weight": weights()["block.0.weight"],
        "layers.0_bias": weights()["block.0.bias"].astype(np.float64),
        "step": weights()["step"],
    }
    assert_holds(tmp_path / "out", expected)
    assert [(n["kind"], n["count"]) for n in answer["notes"]] == [("left_out", 2)]


def test_the_dry_runs_view(model, convert):
    flags = ("--ranks", 2, "--select", "embed", "--rename", "embed=e", "--cast", "fp16")
    lines = convert(model, *flags, "--dry-run").out.splitlines()
    text = " ".join(" ".join(lines).split())
    assert "with memory capped at 1.00 GB. The largest file would have" in text
    row = next(line for line in lines if line.startswith("embed"))
    assert (
        " ".join(row.split())
        == "embed.weight → e.weight [10, 6] float32 → float16 whole → 2×1 120 B"
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--select", "embd.weight"], "did you mean 'embed.weight'"),
        (["--drop", "*"], "nothing of"),
        (["--rename", "zzz=a"], "matches no name"),
        (["--rename", "(=a"], "is no renaming"),
        (["--rename", "nothing"], "is not REGEX=TEXT"),
        (["--rename", ".*weight=w"], "would both be called 'w'"),
        (["--cast", "int8"], "only floating-point"),
        (["--cast", "half-ish"], "is no dtype"),
        (["--cast", "step=float8_e4m3fn"], "'step' would need a new scale"),
        (["--cast", "conv=bf16"], "matches no floating-point tensor"),
        (["--ranks", "0"], "no number of ranks"),
        (["--ranks", "3", "--mesh", "x=2"], "2, 3 devices"),
        (
            ["--mesh", "x=2", "--layout", "embed=y,*"],
            "'embed.weight': the mesh x=2 has no axis 'y'",
        ),
        (["--mesh", "x=2", "--layout", "*=*,x"], "'block.0.bias': the layout"),
        (["--max-memory", "256"], "too small"),
        (["--max-memory", "lots"], "is no size"),
        (["--format", "orbax", "--rename", "step=../up"], "cannot of '../up'"),
    ],
)
def test_refusals_leave_nothing(model, tmp_path, convert, flags, words):
    assert words in convert(model, *flags).refusal
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_missing_shard_is_named_before_anything_is_written(sharded, tmp_path, convert):
    (sharded / "__2_0.distcp").unlink()
    before = set(tmp_path.iterdir())
    refusal = convert(sharded).refusal
    assert (
        "__2_0.distcp is missing, which loses embed.weight[6:9, 0:6], block.0.weight[4:5" in refusal
    )
    assert set(tmp_path.iterdir()) == before
    assert convert(sharded, "--select", "step").code == 0


def test_a_failed_checksum_stops_it(sharded, tmp_path, convert):
    samples.flip(sharded / "__1_0.distcp", weights()["embed.weight"][3:6])
    before = set(tmp_path.iterdir())
    assert "fails its checksum in embed.weight[3:6, 0:6]" in convert(sharded).refusal
    assert set(tmp_path.iterdir()) == before
    assert convert(sharded, "--no-checksums").code == 0


def test_copies_that_disagree_stop_it(tmp_path, convert):
    for rank in (0, 1):
        samples.write_safetensors(
            tmp_path / "tp" / f"{rank}.safetensors", {"w": numbered(2) + rank}
        )
    assert "'w' has no one value" in convert(tmp_path / "tp").refusal


def test_loader_state_for_four_ranks_cannot_move_to_two(tmp_path, convert):
    state = {"w": numbered(8), "upsampler.rank_1": numbered(2), "rng": numbered(9, dtype=np.uint8)}
    state["loader"] = {f"dp_rank_{rank}": 100 + rank for rank in range(4)}
    source = samples.write_dcp(tmp_path / "four", state, ranks=4)
    names = ", ".join(f"loader.dp_rank_{rank}" for rank in range(4))
    assert f"4 ranks cannot move to 2: rng, {names}; pass" in convert(source, "--ranks", 2).refusal
    assert convert(source, to=tmp_path / "same").code == 0
    assert "left out" in convert(source, "--ranks", 2, "--rank-state", "drop").out
    assert set(checkpoint.open(tmp_path / "out")) == {"w", "upsampler.rank_1"}
    assert "warning" in convert(source, "--ranks", 2, "--rank-state=keep", "--overwrite").out
    kept = checkpoint.open(tmp_path / "out")
    assert kept.read("loader.dp_rank_3") == 103 and kept.entries["rng"].layout == "whole"


def test_a_models_other_files_go_along(model, tmp_path, convert):
    for name in ("config.json", "modeling.py"):
        (model.parent / name).write_text(json.dumps(name))
    output = convert(model.parent).out
    assert "also copies config.json" in output and "does not copy modeling.py" in output
    assert (tmp_path / "out" / "config.json").read_text() == '"config.json"'
    assert convert(model.parent, "--overwrite", format="orbax").code == 0


@pytest.mark.parametrize("format", FORMATS)
def test_only_a_checkpoint_is_replaced_and_only_when_asked(model, tmp_path, convert, format):
    out = tmp_path / "out"
    out.mkdir()
    assert convert(model, "--ranks", 3, format=format).code == 0
    before = contents(tmp_path)
    for flags in ([], ["--dry-run"]):
        assert "pass --overwrite" in convert(model, *flags).refusal
    (out / "thesis.tex").touch()
    assert "holds thesis.tex, which would be lost" in convert(model, "--overwrite").refusal
    (out / "thesis.tex").unlink()
    assert contents(tmp_path) == before
    assert convert(model, "--overwrite", "--select", "step").code == 0
    assert set(contents(out)) == {".metadata", "__0_0.distcp"}
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"}


def test_the_source_is_never_changed(model, tmp_path, convert):
    (tmp_path / "link").symlink_to(model.parent)
    for source, to in [
        (model, model),
        (model, model.parent),
        (model, tmp_path),
        (model.parent, model.parent / "inside"),
        (model.parent, tmp_path / "link"),
    ]:
        refusal = convert(source, "--overwrite", to=to, format="safetensors").refusal
        assert "would change the source" in refusal
    assert convert(model, to=model.with_name("beside.safetensors"), format="safetensors").code == 0
    assert_holds(model.with_name("beside.safetensors"), weights())


def test_a_files_own_metadata_is_kept_or_mentioned(tmp_path, convert):
    source = samples.write_safetensors(tmp_path / "a", {"w": numbered(1)}, {"trigger": "cat"})
    convert(source, to=tmp_path / "b.safetensors", format="safetensors")
    assert b'"trigger":"cat"' in (tmp_path / "b.safetensors").read_bytes()
    assert "does not keep the source's own metadata: trigger" in convert(source).out


def test_the_working_folder_as_source_and_as_output(sharded, tmp_path, convert, monkeypatch):
    monkeypatch.chdir(sharded)
    (sharded / sharded.name).write_text("a script")
    assert convert(".").code == 0
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "name a folder inside it" in convert(sharded, to=".").refusal


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_file_names_that_are_not_utf8(model, tmp_path, convert):
    checkpoint.convert(model, source := tmp_path / "\udcff.safetensors", "safetensors")
    assert convert(source, "--json", to=tmp_path / "\udcfe").json["destination"].endswith("/?")
    assert_holds(tmp_path / "\udcfe", weights())


@pytest.mark.parametrize("format", FORMATS)
def test_the_format_is_by_default_the_outputs_name_or_the_sources(model, tmp_path, cli, format):
    checkpoint.convert(model, source := tmp_path / "a", format, sync=False)
    for name, expected in {"b": format, "c.safetensors": "safetensors"}.items():
        assert cli("checkpoint", "convert", source, tmp_path / name, "--no-sync").code == 0
        assert checkpoint.open(tmp_path / name).format == expected
    assert (tmp_path / "c.safetensors").is_file()


def test_a_format_that_is_only_read_needs_a_choice(tmp_path):
    with pytest.raises(
        CheckpointError, match="deepspeed format, which is only read; pass --format"
    ):
        checkpoint.convert(samples.HERE / "deepspeed" / "stage1", tmp_path / "out")


def test_megatrons_common_state_goes_along_only_with_dcp(sharded, tmp_path, convert):
    (sharded / "common.pt").write_bytes(b"arguments")
    assert convert(sharded, "--ranks", 2).code == 0
    assert (tmp_path / "out" / "common.pt").read_bytes() == b"arguments"
    assert "does not copy common.pt" in convert(sharded, to=tmp_path / "o", format="orbax").out
    assert not (tmp_path / "o" / "common.pt").exists()


def test_one_file_takes_no_ranks(model, tmp_path):
    with pytest.raises(CheckpointError, match="one file cannot be split"):
        checkpoint.convert(model, tmp_path / "a.safetensors", "safetensors", ranks=2)
