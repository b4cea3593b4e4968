"""Checkpoints in a real S3 server, whose objects are files that the local reader can check."""

import itertools

import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from tests.checkpoint import samples
from tests.checkpoint.samples import assert_holds, contents, numbered

STATE = {"embed.weight": numbered(5, 3), "step": numbered()}


@pytest.fixture
def sharded(tmp_path):
    return samples.write_dcp(tmp_path / "sharded", STATE, ranks=2)


@pytest.mark.parametrize("format", ["dcp", "orbax"])
def test_there_and_back_through_a_network_that_fails(bucket, sharded, tmp_path, format):
    calls, failed = itertools.count(1), set()

    def fail_now_and_then(request):
        if next(calls) % 5 == 0 and request.key not in failed:
            failed.add(request.key)
            return 500
        return None

    bucket.proxy.fault = fail_now_and_then
    checkpoint.convert(sharded, url := f"{bucket.url}/a/step[1]", format)
    checkpoint.convert(sharded, tmp_path / "expected", format)
    assert contents(bucket.folder / "a/step[1]") == contents(tmp_path / "expected")
    assert_holds(url, STATE)
    assert failed


def test_replacing_one_leaves_nothing_of_it_and_is_noticed(bucket, sharded):
    checkpoint.convert(sharded, url := f"{bucket.url}/step[1]", "dcp")
    neighbour = samples.write_safetensors(bucket.folder / "step1/m.safetensors", {})
    opened = checkpoint.open(url)
    with pytest.raises(CheckpointError, match="exists"):
        checkpoint.save(url, {"w": numbered(3)})
    checkpoint.save(url, {"w": numbered(3)}, overwrite=True)
    assert set(contents(bucket.folder / "step[1]")) == {".metadata", "__0_0.distcp"}
    assert_holds(url, {"w": numbered(3)})
    with pytest.raises(CheckpointError, match="changed since it was opened"):
        opened.read("embed.weight")
    assert neighbour.exists()


def test_a_checkpoint_may_fill_its_bucket(bucket):
    samples.write_safetensors(bucket.folder / "model.safetensors", STATE)
    assert_holds(bucket.url, STATE)


def test_each_failure_is_one_line(cli, bucket, sharded):
    assert "no such bucket" in cli("checkpoint", "list", "s3://absent/step").refusal
    line = cli("checkpoint", "convert", sharded, "s3://absent/step", "--format", "dcp").refusal
    assert "no such bucket" in line and not (bucket.folder.parent / "absent").exists()
    assert "missing or empty" in cli("checkpoint", "list", f"{bucket.url}/step").refusal
    samples.write_dcp(bucket.folder / "step", STATE)
    # Neither says that the checkpoint is damaged.
    for status, words in ((403, "no permission for"), (503, "cannot reach")):
        bucket.proxy.fault = lambda request, own=status: own if "distcp" in request.key else None
        assert words in cli("checkpoint", "verify", f"{bucket.url}/step").refusal
