"""Naming places, hiding credentials, and choosing workers. None of this needs a server."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import steplens
from steplens.core.redaction import redact
from steplens.core.workers.tasks import assign_workers
from steplens.fs import stores
from steplens.fs.url import Url, parse_location
from tests.fs.remote import s3


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://bucket/run/", "s3://bucket/run"),
        ("s3://KEY:hid/den+@bucket/run", "s3://bucket/run"),
        ("sftp://me:hid@den@host:22/run", "sftp://host:22/run"),
        ("https://hidden@host/t.json", "https://host/t.json"),
        (
            "https://host:8443/me@work/t.json?X-Amz-Signature=hidden",
            "https://host:8443/me@work/t.json",
        ),
        ("simplecache::https://me:hidden@host/t.json", "simplecache::https://host/t.json"),
        ("hf://datasets/org/traces@v1/run", "hf://datasets/org/traces@v1/run"),
        ("abfs://logs@account.dfs.example/run?sig=hidden", "abfs://logs@account.dfs.example/run"),
    ],
)
def test_a_url_is_shown_without_its_credentials(given, shown):
    url = parse_location(given)
    assert (str(url), str(url / "a/b"), str((url / "a").parent)) == (shown, f"{shown}/a/b", shown)
    assert "hid" not in repr(url) + redact(f"bad: {given}; why?")
    assert redact(f"bad: {given}; why?").endswith("; why?")


def test_what_only_looks_like_a_url_is_a_path():
    for text in (r"C:\runs\a", "C://runs/a", "runs/a::b", "./s3://a"):
        assert parse_location(text) == Path(text)
    assert parse_location("file:///runs/a") == Path("/runs/a")
    assert str(Url("s3://b/run/a.json").with_name("c.json")) == "s3://b/run/c.json"


def test_an_output_cannot_be_a_url(cli, training_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in ("export", "baseline", "report"):
        line = cli(command, training_file, "-o", "s3://me:hidden@bucket/out").refusal
        assert "s3://bucket/out is a URL" in line and "hidden" not in line
    assert "hidden" not in cli("summary", training_file, "s3://me:hidden@bucket/more").refusal
    with pytest.raises(steplens.SteplensError, match="local path"):
        steplens.open(training_file).export("s3://bucket/out")
    assert [path.name for path in tmp_path.iterdir()] == ["traces"]


def test_a_missing_driver_is_named(cli, training_file, monkeypatch):
    import fsspec

    stores._by_server.clear()
    for name, value in s3.environment("http://127.0.0.1:1").items():
        monkeypatch.setenv(name, value)
    assert "fsspec knows no nothing://" in cli("summary", "nothing://bucket/run").refusal
    # With its class forgotten and its package hidden, no request can be made.
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "s3" not in fsspec.registry
    assert "pip install s3fs" in cli("summary", "s3://bucket/run").refusal
    monkeypatch.setitem(sys.modules, "steplens.core.workers._dask.scheduler", None)
    assert "steplens[dask]" in cli(training_file, "--scheduler", "tcp://127.0.0.1:1").refusal


def test_a_local_summary_imports_neither_fsspec_nor_dask(training_file):
    code = "import sys; from steplens.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, training_file], capture_output=True)
    modules = set(done.stdout.decode().splitlines()[-1].split())
    assert "steplens.ingest.loading" in modules
    assert not modules & {"fsspec", "dask", "distributed", "cloudpickle", "steplens.fs.stores"}


def test_workers_get_even_shares_that_mostly_stay():
    keys, workers = [f"rank{n}" for n in range(1024)], {f"w{n}": 1 for n in range(32)}
    homes = assign_workers(keys, workers)
    assert set(Counter(homes.values()).values()) == {32}
    assert homes == assign_workers(reversed(keys), dict(reversed(workers.items())))
    assert Counter(assign_workers(keys, {"a": 3, "b": 1}).values()) == {"a": 768, "b": 256}
    del workers["w7"]
    assert sum(homes[key] != home for key, home in assign_workers(keys, workers).items()) < 256
