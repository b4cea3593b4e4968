"""A rule is understood or refused, and a refusal of a trace names its own cause."""

import lzma
import struct
import zlib

import pytest

import steplens
from steplens.core import limits
from steplens.core.units import US
from tests.traces import kernel, op, text, write

NAME = "void my::push<float, (Mode)2, 4ul>(float*, int [4]) [clone .kd]"


def rules_file(folder, pattern, more=""):
    (folder / "rules.toml").write_text(f"[[kernel]]\npattern = '{pattern}'\n{more}")
    return folder / "rules.toml"


@pytest.fixture
def job(tmp_path):
    """Only rank 1 has the kernel."""
    for rank, name in enumerate(["gemm", NAME]):
        write(tmp_path / "job" / f"rank{rank}.json", [kernel(name, 0, 5)], rank=rank, world_size=2)
    return tmp_path / "job"


@pytest.mark.parametrize("pattern", [NAME, "push<float, (Mode", r"MY::pu\w+"])
def test_a_pasted_name_matches(job, tmp_path, cli, pattern):
    rules = rules_file(tmp_path, pattern, "operation = 'AllGather'")
    ranks = cli(job, "--json", "--rules", rules).json["ranks"]
    assert [rank["comm_ns"] for rank in ranks] == [0, 5 * US]
    assert cli(job, "--rules", rules, "--rank", 0).code == 0
    operations = steplens.open(job, rules=rules).table("collectives")["operation"]
    assert operations.to_list() == ["all_gather"]


def test_a_pattern_that_matches_nothing(job, tmp_path, cli, monkeypatch):
    rules = rules_file(tmp_path, "my::pusj")
    baseline = tmp_path / "baseline.json"
    for command in ([job], ["compare", job, job], ["baseline", job, "-o", baseline]):
        assert "'my::pusj'" in cli(*command, "--rules", rules).refusal
    assert not baseline.exists()
    with pytest.raises(steplens.SteplensError, match="matches no kernel"):
        steplens.open(job, rules=rules)
    monkeypatch.setenv("STEPLENS_RULES", str(rules))
    assert "rule_unmatched" in [note["kind"] for note in cli(job, "--json").json["notes"]]


def test_a_kernel_may_be_in_one_side_of_a_comparison(job, tmp_path, cli):
    rules = rules_file(tmp_path, "my::push")
    assert cli("compare", job / "rank0.json", job / "rank1.json", "--rules", rules).code == 0


def test_a_saved_run_cannot_take_a_new_rule(job, tmp_path, cli):
    rules = rules_file(tmp_path, "my::push")
    assert cli("export", job, "-o", tmp_path / "plain").code == 0
    assert cli("export", job, "-o", tmp_path / "ruled", "--rules", rules).code == 0
    assert "saved run" in cli(tmp_path / "plain", "--rules", rules).refusal
    assert cli(tmp_path / "ruled", "--rules", rules).code == 0


@pytest.mark.parametrize(
    ("more", "named"),
    [("operation = 'banana'", "'banana'"), ("operation = 'send'\nkind = 'compute'", "compute")],
)
def test_an_operation_that_means_nothing(job, tmp_path, cli, more, named):
    assert named in cli(job, "--rules", rules_file(tmp_path, "push", more)).refusal


def test_a_file_with_no_rule(job, tmp_path, cli):
    (tmp_path / "rules.toml").touch()
    assert "has no rule" in cli(job, "--rules", tmp_path / "rules.toml").refusal


def test_a_misspelt_scanner(job, cli, monkeypatch):
    monkeypatch.setenv("STEPLENS_SCANNER", "pyton")
    assert "STEPLENS_SCANNER is 'pyton'" in cli(job).refusal


def test_metadata_past_its_limit(tmp_path, cli):
    path = write(tmp_path / "a.json", [op("a", 0, 5)], blob="x" * 70_000_000)
    assert "first 64 MiB, the limit on metadata" in cli(path).refusal


def test_times_in_nanoseconds(tmp_path, cli, scanner):
    path = write(tmp_path / "a.json", [op("a", 1_700_000_000 * 10**9, 5000)])
    assert "nanoseconds" in cli(path).refusal


def test_an_xz_dictionary_past_its_limit(tmp_path, cli):
    data = bytearray(lzma.compress(text([op("a", 0, 5)]).encode(), preset=0))
    # In the block's header, 38 stands for 2 GiB, and a CRC follows.
    data[16] = 38
    data[20:24] = struct.pack("<I", zlib.crc32(data[12:20]))
    (tmp_path / "a.json.xz").write_bytes(data)
    assert limits.MAX_DECOMPRESSOR_BYTES == 2**30
    assert "dictionary or window is over the limit of 1 GiB" in cli(tmp_path / "a.json.xz").refusal
