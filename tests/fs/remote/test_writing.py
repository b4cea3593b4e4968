"""Replacing a checkpoint in a real S3 server that fails, or while another writer does too."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from steplens.fs import failures, staging, stores
from steplens.fs.url import Url
from tests.checkpoint import samples
from tests.checkpoint.samples import assert_holds, contents, numbered

OLD = {"w": numbered(4, 3), "old": numbered(2)}
NEW = {"w": numbered(4, 3) + 1, "new": numbered(2)}
RACES = int(os.environ.get("STEPLENS_TEST_RACES", 5))


def which(path, *states):
    """The state that is at `path`, whole."""
    opened = checkpoint.open(path)
    (state,) = (each for each in states if set(each) == set(opened))
    assert_holds(opened, state)
    return state


def failing(number, is_for_good):
    """From that change to the bucket on. To the store, an outage for good is the same as a kill."""
    changes = itertools.count()

    def fault(request):
        is_hit = request.method not in ("GET", "HEAD") and next(changes) == number
        fault.has_hit |= is_hit
        return 403 if is_hit or (is_for_good and fault.has_hit) else None

    fault.has_hit = False
    return fault


@pytest.mark.parametrize(
    ("how", "is_for_good"),
    [("save", True), ("save", False), ("shards", True), ("file", True)],
)
@pytest.mark.slow
def test_a_failure_at_each_request_leaves_the_old_or_the_new(bucket, tmp_path, how, is_for_good):
    name = "out.safetensors" if how == "file" else "out"
    source = samples.write_safetensors(tmp_path / "new.safetensors", NEW)
    old = samples.write_safetensors(tmp_path / "old" / "out.safetensors", OLD)
    if how != "file":
        old = samples.write_dcp(tmp_path / "dcp" / "out", OLD, ranks=2)

    def write(to):
        if how == "save":
            checkpoint.save(to, NEW, overwrite=True)
        else:
            size = 50 if how == "shards" else None
            checkpoint.convert(source, to, "safetensors", max_file_size=size, overwrite=True)

    write(tmp_path / "expected" / name)
    seen = []
    for number in itertools.count():
        (folder := bucket.folder / str(number)).mkdir()
        (shutil.copy if how == "file" else shutil.copytree)(old, folder / name)
        bucket.proxy.fault = fault = failing(number, is_for_good)
        url = f"{bucket.url}/{number}/{name}"
        try:
            write(url)
        except CheckpointError as error:
            assert "\n" not in str(error)
        else:
            assert which(folder / name, OLD, NEW) is NEW
        bucket.proxy.reset()
        seen.append(which(url if number % 3 == 0 else folder / name, OLD, NEW))
        if how == "save":
            # As PyTorch reads it, knowing nothing of our record.
            which(folder / name / ".metadata", OLD, NEW)
        if number % 3 == 2:
            write(url)
            assert contents(folder) == contents(tmp_path / "expected")
        shutil.rmtree(folder)
        if not fault.has_hit:
            break
    assert seen[0] is OLD and sum(state is NEW for state in seen) > 1


def test_a_store_that_is_busy_for_six_seconds(bucket, monkeypatch):
    # Time runs ten times as fast, for the store and for the pauses.
    monkeypatch.setattr(failures, "_FIRST_PAUSE_S", 0.025)
    samples.write_dcp(bucket.folder / "out", OLD)
    started = []

    def fault(request):
        if request.method == "PUT" and not started:
            started.append(time.monotonic())
        return 503 if started and time.monotonic() < started[0] + 0.6 else None

    bucket.proxy.fault = fault
    checkpoint.save(f"{bucket.url}/out", NEW, overwrite=True)
    assert_holds(bucket.folder / "out", NEW)


def test_pytorch_reads_what_a_killed_save_left(bucket):
    torch = pytest.importorskip("torch")
    from torch.distributed.checkpoint import load

    samples.write_dcp(out := bucket.folder / "out", OLD)
    code = "from steplens import checkpoint; import numpy, sys\n"
    code += "checkpoint.save(sys.argv[1], {'w': numpy.ones((4, 3), 'f4')}, overwrite=True)"

    def kill_before_the_copy(request):
        if request.method == "PUT" and request.key.endswith("out/__0_0.distcp"):
            saver.kill()
            return "reset"
        return None

    bucket.proxy.fault = kill_before_the_copy
    saver = subprocess.Popen([sys.executable, "-c", code, f"{bucket.url}/out"])
    assert saver.wait() < 0 and not (out / "__0_0.distcp").exists()
    bucket.proxy.reset()
    with pytest.warns(UserWarning, match="single process"):
        load(state := {"w": torch.zeros(4, 3)}, checkpoint_id=out)
    assert state["w"].eq(1).all()
    with pytest.raises(CheckpointError, match="exists"):
        checkpoint.save(f"{bucket.url}/out", NEW)
    checkpoint.save(f"{bucket.url}/out", NEW, overwrite=True)
    assert set(contents(out)) == {".metadata", "__0_0.distcp"}


@pytest.mark.parametrize("overwrite", [True, False])
def test_two_savers_never_mix(bucket, overwrite):
    def save(url, state):
        with suppress(CheckpointError):
            checkpoint.save(url, state, overwrite=overwrite)
            return state

    with ThreadPoolExecutor(2) as pool:
        for number in range(RACES if overwrite else 2):
            name = "out" if overwrite else f"out{number}"
            saved = [*filter(None, pool.map(save, [f"{bucket.url}/{name}"] * 2, (OLD, NEW)))]
            assert which(bucket.folder / name, *saved)
            assert overwrite or len(saved) == 1
            assert set(contents(bucket.folder / name)) == {".metadata", "__0_0.distcp"}


def test_a_writer_on_another_machine_is_waited_for_and_then_cleared_up(bucket, monkeypatch):
    monkeypatch.setattr(staging, "_MAX_WAIT_S", 0)
    workdir = samples.write_dcp(bucket.folder / "out", OLD) / staging.WORKDIR
    token = "00000000_1_1_00000000"
    (workdir / token).mkdir(parents=True)
    (staged := workdir / token / "__0_0.distcp").write_bytes(b"theirs")
    (lock := workdir / f"{token}.lock").write_bytes(b"\n")
    with pytest.raises(CheckpointError, match="another writer is publishing"):
        checkpoint.save(url := f"{bucket.url}/out", NEW, overwrite=True)
    assert_holds(url, OLD)
    for file in (lock, staged):
        assert staged.exists()
        os.utime(file, (1, 1))
        checkpoint.save(url, NEW, overwrite=True)
        assert not file.exists()


def test_a_record_without_its_files_is_ignored(bucket):
    workdir = samples.write_dcp(bucket.folder / "out", OLD) / staging.WORKDIR
    workdir.mkdir()
    commit = staging.Commit("gone", [".metadata"], ".metadata", None, ["__0_0.distcp"])
    (workdir / staging.COMMIT).write_bytes(msgspec.json.encode(commit))
    staging.StagedOutput(Url(url := f"{bucket.url}/out"), is_folder=True).finish_interrupted()
    assert_holds(url, OLD)


def test_a_store_with_real_folders_keeps_none_of_ours(tmp_path):
    url = f"local://{tmp_path}/step[1]"
    source = samples.write_safetensors(tmp_path / "m.safetensors", OLD)
    checkpoint.convert(source, url, "orbax")
    checkpoint.save(url, NEW, overwrite=True)
    assert_holds(url, NEW)
    assert set(stores.list_children(Url(url))) == {".metadata", "__0_0.distcp"}


@pytest.mark.parametrize("stated", ["float32", "float64"], ids=["copied", "rewritten"])
def test_a_dcp_output_keeps_an_index_while_it_is_published(bucket, tmp_path, stated):
    source = samples.write_safetensors(tmp_path / "new" / "model.safetensors", NEW).parent
    (source / "config.json").write_text(f'{{"dtype": "{stated}"}}')
    samples.write_dcp(out := bucket.folder / "out", OLD)

    def convert():
        checkpoint.convert(source, f"{bucket.url}/out", "dcp", cast="float32", overwrite=True)

    def refuse_the_copy(request):
        is_copy = request.method == "PUT" and request.key.endswith("out/__0_0.distcp")
        return 403 if is_copy else None

    bucket.proxy.fault = refuse_the_copy
    with pytest.raises(checkpoint.CheckpointError, match="no permission"):
        convert()
    # As PyTorch reads it, knowing nothing of our record.
    assert which(out / ".metadata", OLD, NEW) is NEW
    bucket.proxy.reset()
    convert()
    assert which(out, OLD, NEW) is NEW
    assert set(samples.contents(out)) == {".metadata", "__0_0.distcp", "config.json"}
    assert "float32" in (out / "config.json").read_text()
