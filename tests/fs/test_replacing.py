"""What may be replaced, who may read the result, and what happens to leftovers."""

import gzip
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import steplens
from steplens import SteplensError, checkpoint
from steplens.checkpoint import CheckpointError
from steplens.checkpoint.conversion.draft import Journal, Publishing
from steplens.fs import disk
from steplens.fs.output import OutputPath
from tests.checkpoint.samples import assert_holds, numbered, write_safetensors
from tests.traces import text, training, write

OLD = {"old": numbered(2)}
NEW = {"new": numbered(3)}
ELSEWHERE = "00000000_1_1_00000000"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("command", [["export"], ["predict", "--source", "a100", "--on", "h100"]])
def test_overwrite_spares_traces_and_notes(cli, tmp_path, command):
    folder = tmp_path / "traces"
    kept = [write(folder / f"rank{rank}.json", training(), rank=rank) for rank in range(2)]
    kept += [tmp_path / "notes.json", tmp_path / "other.json.gz", tmp_path / "link.json"]
    kept[2].write_text("my notes")
    kept[3].write_bytes(gzip.compress(text(training()).encode()))
    kept[4].symlink_to(kept[0])
    for file in kept:
        before = file.read_bytes()
        line = cli(*command, folder, "--rank", 0, "-o", file, "--overwrite").refusal
        assert "choose another output" in line and file.read_bytes() == before


def test_an_input_of_the_same_kind_is_spared(cli, tmp_path):
    for rank in range(2):
        trace = write(tmp_path / "traces" / f"rank{rank}.json", training(), rank=rank)
        export = steplens.open(trace).export(tmp_path / "exports" / trace.name)
    assert "input" in cli("export", export.parent, "--rank", 0, "-o", export, "--overwrite").refusal
    on = ("--source", "a100", "--on", "h100")
    assert "input" in cli("predict", export, *on, "-o", export, "--overwrite").refusal
    baseline = steplens.baseline(trace, tmp_path / "baseline.json")
    assert "input" in cli("baseline", baseline, trace, "-o", baseline, "--overwrite").refusal
    # Beside its originals, an export is only a copy.
    for _ in range(2):
        steplens.open(trace.parent).export(trace.with_name("all.json"), overwrite=True)


def test_a_conversion_spares_what_is_no_checkpoint(tmp_path):
    source = write_safetensors(tmp_path / "in" / "model.safetensors", NEW).parent
    (tmp_path / "out").mkdir()
    for file in (source / "README.md", tmp_path / "out/README.md", tmp_path / "x.safetensors"):
        file.write_text("written by a person")
    for name in ("out", "x.safetensors"):
        with pytest.raises(CheckpointError, match="choose another output"):
            checkpoint.convert(source, tmp_path / name, overwrite=True)


@pytest.mark.parametrize("has_renameat2", [True, False])
def test_what_appears_meanwhile_is_not_replaced(tmp_path, monkeypatch, has_renameat2):
    if not has_renameat2:
        monkeypatch.setattr(disk, "_renameat2", lambda: None)
    file = OutputPath(tmp_path / "file", "ours", Path.exists, overwrite=False)
    with pytest.raises(SteplensError, match="--overwrite"), file.file():
        file.write(b"first")
    folder = OutputPath(tmp_path / "folder", "ours", Path.exists, overwrite=False, is_folder=True)
    with pytest.raises(SteplensError, match="--overwrite"), folder.folder(), folder.folder() as new:
        (new / "first").touch()
    assert file.path.read_bytes() == b"first" and (folder.path / "first").exists()
    assert {*tmp_path.iterdir()} == {file.path, folder.path}


def test_a_replacement_is_as_private_as_what_it_replaces(training_file, tmp_path):
    run = steplens.open(training_file)
    (link := tmp_path / "link.json").symlink_to(run.export(tmp_path / "out.json"))
    link.chmod(0o600)
    run.export(link, overwrite=True)
    assert link.is_symlink() and mode(link) == 0o600
    checkpoint.save(out := tmp_path / "out", OLD)
    out.chmod(0o750)
    for file in out.iterdir():
        file.chmod(0o600)
    checkpoint.save(out, NEW, overwrite=True)
    assert mode(out) == 0o750 and set(map(mode, out.iterdir())) == {0o600}


def test_what_is_read_only_stays(training_file, tmp_path):
    run = steplens.open(training_file)
    run.export(tmp_path / "out.json").chmod(0o444)
    with pytest.raises(SteplensError, match="read-only"):
        run.export(tmp_path / "out.json", overwrite=True)


def test_data_is_synced_before_the_old_goes_even_without_sync(tmp_path, monkeypatch):
    source = write_safetensors(tmp_path / "m.safetensors", NEW)
    checkpoint.save(out := tmp_path / "out", OLD)
    synced, real = {}, os.fsync

    def fsync(descriptor):
        synced[os.fstat(descriptor).st_ino] = set(checkpoint.open(out))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    checkpoint.convert(source, out, "dcp", overwrite=True, sync=False)
    assert all(synced[path.stat().st_ino] == set(OLD) for path in (out, *out.iterdir()))
    assert synced[tmp_path.stat().st_ino] == set(NEW)


def test_only_the_drafts_of_writers_that_ended_go(tmp_path):
    code = "import sys, pathlib; from steplens.fs import disk\n"
    code += "with disk.folder_draft(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    command = [sys.executable, "-c", code, tmp_path / "step-1"]
    (foreign := tmp_path / f".step-2.{ELSEWHERE}.partial").mkdir()
    (users := tmp_path / ".notes.partial").mkdir()
    os.utime(users, (0, 0))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        checkpoint.save(tmp_path / "step-3", NEW)
        assert len([*tmp_path.glob(".*.partial")]) == 3
        writer.kill()
    os.utime(foreign, (0, 0))
    checkpoint.save(tmp_path / "step-4", NEW)
    assert [*tmp_path.glob(".*.partial")] == [users]


def test_what_a_kill_hid_comes_back(training_file, tmp_path, cli):
    saved = steplens.open(training_file).export(tmp_path / "saved")
    (workplace := tmp_path / f".saved.{ELSEWHERE}.partial").mkdir()
    for name in ("draft", "replaced"):
        (workplace / name).mkdir()
    saved.rename(workplace / "replaced" / "saved")
    assert cli(saved).code == 0
    # As 0.1.0 left a checkpoint.
    checkpoint.save(tmp_path / ".out.partial" / "replaced", OLD)
    (tmp_path / ".out.partial" / "draft").mkdir()
    assert_holds(tmp_path / "out", OLD)


def test_a_conversion_does_not_take_anothers_checkpoint_for_its_own(tmp_path, monkeypatch):
    source = write_safetensors(tmp_path / "m.safetensors", NEW)

    def interrupt(workplace):
        if (tmp_path / "out").exists():
            raise KeyboardInterrupt
        return True

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(disk, "empty_workdir", interrupt)
        patch.setattr(shutil, "rmtree", lambda path: None)
        checkpoint.convert(source, tmp_path / "out", "dcp")
    checkpoint.save(tmp_path / "out", OLD, overwrite=True)
    with pytest.raises(CheckpointError, match="exists"):
        checkpoint.convert(source, tmp_path / "out", "dcp")


def test_without_locks_the_earlier_conversion_gives_way(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    earlier, later = (Journal(tmp_path / "journal.jsonl", "out") for _ in range(2))
    later.add(Publishing())
    with pytest.raises(CheckpointError, match="another conversion"):
        earlier.add(Publishing())
    earlier.close(), later.close()


def test_a_long_name_in_any_script(tmp_path):
    checkpoint.save(out := tmp_path / ("語" * 80), OLD)
    checkpoint.convert(out, out.with_name("本" * 80))
    disk.write_file(out.with_name("字" * 80), b"")


def test_jobs_can_write_with_the_standard_library_alone():
    code = "import sys; before = set(sys.modules); import steplens.fs.disk\n"
    code += "added = {name.split('.')[0] for name in sys.modules.keys() - before}\n"
    code += "print(*added - sys.stdlib_module_names)"
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"steplens"]
