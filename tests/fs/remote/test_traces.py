"""Traces in a real S3 server. The expected answer is that of the same files on the disk."""

import gzip
import itertools
import os
import random
import shutil
import socket
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

import steplens
from steplens.fs import stores
from steplens.fs.url import Url
from steplens.ingest import sniff
from steplens.ingest.library import Library
from steplens.readers.rules import TraceRules
from steplens.web.results import ServedRun, result_of_runs
from tests import formats, traces
from tests.fs.remote import s3
from tests.fs.remote.jobs import answer, write_job
from tests.traces import kinds_of, training, write

KB = 1024


def assert_alike(cli, bucket, *arguments):
    """`@` stands for the bucket."""
    found, expected = (
        answer(cli(*(word.replace("@", str(place)) for word in arguments), "--json"), place)
        for place in (bucket.url, bucket.folder)
    )
    assert found == expected
    return found


def padded(steps=3, start=0):
    """A trace of 400 kB."""
    return [*training(steps, start), traces.op("x" * 400 * KB, start + 1, 1)]


def test_a_prefix_opens_like_a_folder_and_only_once(cli, bucket, cache):
    run = write_job(bucket.folder / "deep/run")
    for name, data in {"notes.txt": "hello", "config.json": "{}", ".hidden.json": "{"}.items():
        (run / name).write_text(data)
    write(run / "rank4.pt.trace.json", training())
    (run / "rank4.recording.json").write_text('{"version": 1, "rank": 3}')
    next(run.glob("rank3*")).unlink()
    rows = assert_alike(cli, bucket, "summary", "@")["ranks"]
    assert [row["rank"] for row in rows] == [0, 1, 2, 3]
    assert ".hidden.json" not in bucket.proxy.downloads()
    for path in ("@", "@/deep/run/", "@/deep/run/rank4.pt.trace.json"):
        assert_alike(cli, bucket, "steps", path)
    assert bucket.proxy.downloads() == {}
    assert all(path.is_file() for path in cache.iterdir())


def test_every_kind_of_input(cli, bucket, tmp_path):
    old, new = (write_job(bucket.folder / n, 1, w) for n, w in (("old", 400), ("new", 800)))
    for kind in ("zip", "gztar"):
        shutil.make_archive(bucket.folder / "run", kind, old)
    (bucket.folder / "host.xplane.pb").write_bytes(formats.xplane_job())
    steplens.open(old).export(bucket.folder / "saved")
    steplens.baseline(old, bucket.folder / "baseline.json")
    names = ("run.zip", "run.tar.gz", "host.xplane.pb", "saved", "saved/steplens-run.json")
    for name in names:
        assert_alike(cli, bucket, "kernels", f"@/{name}")
    assert assert_alike(cli, bucket, "compare", "@/baseline.json", "@/new")["delta_ns"] > 0
    bucket.proxy.downloads()
    for name in names:
        steplens.open(f"{bucket.url}/{name}").table("devices")
    change = steplens.compare(f"{bucket.url}/baseline.json", [f"{bucket.url}/new"])
    assert bucket.proxy.downloads() == {}
    assert change.delta_ns == steplens.compare(old, new).delta_ns
    assert cli("export", f"{bucket.url}/old", "-o", tmp_path / "out").code == 0
    traces.assert_same_tables(steplens.open(tmp_path / "out"), steplens.open(old))


def test_a_server_lists_and_reads_the_runs_of_a_bucket(bucket):
    write_job(bucket.folder / "a", count=2)
    steplens.open(write_job(bucket.folder / "b/c", 1, work=800)).export(bucket.folder / "saved")
    remote, local = (Library(root, TraceRules.load()) for root in (Url(bucket.url), bucket.folder))
    assert list(remote.runs()) == list(local.runs()) == ["a", "b/c", "saved"]
    for ask in (
        lambda library: ServedRun.of(library, "saved").result("ops"),
        lambda library: result_of_runs(library, "compare", None, None, old=["a"], new=["b/c"]),
    ):
        assert list(ask(remote).rows()) == list(ask(local).rows()) != []
    write_job(bucket.folder / "a", count=3)
    remote.runs(refresh=True)
    assert remote.dataset("a").ranks == [0, 1, 2]


def test_an_object_that_is_replaced_is_read_again(bucket):
    file = write(bucket.folder / "rank0.json", training())
    assert "aten::mm" in steplens.open(bucket.url).ops()["name"]
    # Only its ETag tells.
    status = file.stat()
    file.write_text(file.read_text().replace("aten::mm", "aten::nn"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "aten::nn" in steplens.open(bucket.url).ops()["name"]


def test_an_object_that_changes_as_it_is_read_is_not_cached(cli, bucket, cache, monkeypatch):
    monkeypatch.setattr(stores, "_CHUNK_BYTES", 2 * KB)
    file, calls = write(bucket.folder / "rank0.json", training()), itertools.count()
    text = file.read_text()

    def replace_it(request):
        if request.method == "HEAD" and request.key.endswith("json") and not next(calls):
            file.write_text(text.replace("aten::mm", "aten::nn"))

    bucket.proxy.fault = replace_it
    assert "has changed" in cli(bucket.url).refusal
    assert list(cache.iterdir()) == []
    traces.assert_same_tables(steplens.open(bucket.url), steplens.open(file))


def test_a_listing_of_several_pages(bucket):
    (folder := bucket.folder / "run").mkdir()
    for number in range(1010):
        (folder / f"rank{number}-log.txt").touch()
    write(folder / "zz.json", training())
    calls = itertools.count()
    bucket.proxy.fault = lambda r: 503 if "continuation" in r.query and not next(calls) else None
    names = [each.name for each in stores.list_objects(Url(f"{bucket.url}/run"))]
    assert sorted(names) == sorted(file.name for file in folder.iterdir()) and next(calls) > 1


def test_only_the_chosen_ranks_are_downloaded(cli, bucket):
    for rank in range(4):
        write(bucket.folder / f"node{rank // 2}/{rank}.json", padded(), rank=rank, world_size=4)
    found = cli("steps", bucket.url, "--rank", "2", "--json").json
    sent = bucket.proxy.downloads()
    assert sent.pop("2.json") > 400 * KB and set(sent.values()) == {64 * KB}
    assert found["rows"] == cli("steps", bucket.folder, "--rank", "2", "--json").json["rows"]
    notes = {note["kind"]: note["count"] for note in found["notes"]}
    assert notes["ranks_not_read"] == 3 and "ranks_missing" not in notes
    assert "no rank 9; choose from 0-3" in cli(bucket.url, "--rank", "9").refusal
    assert steplens.open(bucket.url, rank=2).steps()["rank"].unique().to_list() == [2]
    assert bucket.proxy.downloads() == {}


def test_older_runs_and_other_captures_of_a_saved_run_are_not_downloaded(cli, bucket):
    for name, base in (("old", 10**18), ("new", 2 * 10**18)):
        write(
            bucket.folder / f"runs/{name}/{name}.json", padded(), rank=0, baseTimeNanoseconds=base
        )
    assert_alike(cli, bucket, "steps", "@/runs")
    assert bucket.proxy.downloads()["old.json"] == 64 * KB
    steplens.open(write_job(bucket.folder / "job", 2)).export(bucket.folder / "saved")
    assert_alike(cli, bucket, "steps", "@/saved", "--rank", "1")
    assert set(bucket.proxy.downloads()) == {"steplens-run.json", "rank1-capture0.parquet"}


def test_a_rank_inside_a_merged_object_is_found(bucket):
    events = [e | {"pid": f"rank{rank} {e['pid']}"} for rank in range(2) for e in training()]
    write(bucket.folder / "merged.json", events, rank=0, world_size=2)
    (bucket.folder / "train.log").write_text("loss")
    assert steplens.open(bucket.url, rank=1).steps()["rank"].unique().to_list() == [1]


def test_a_run_that_shares_its_prefix_opens_by_name(bucket):
    for name, base in (("old", 10**18), ("new", 2 * 10**18)):
        write(bucket.folder / f"runs/{name}.json", training(), baseTimeNanoseconds=base)
    for ending in ("@old", "/@old"):
        captures = steplens.open(f"{bucket.url}/runs{ending}").table("captures")
        assert captures["source"].to_list() == ["old.json"]


def test_large_files_that_are_no_traces_are_not_downloaded(bucket, monkeypatch):
    monkeypatch.setattr(sniff, "_MAX_UNKNOWN_ARCHIVE_BYTES", 300 * KB)
    noise, folder = random.Random(0).randbytes(400 * KB), bucket.folder
    others = {
        "model.safetensors": b'\x08\0\0\0\0\0\0\0{"w":{}}' + noise,
        "old-format.pt": b"\x80\x02\x8a\x0a" + noise,
        "samples.jsonl": b'{"text": "words"}\n' * 30_000,
        "words.txt.gz": gzip.compress(noise.hex().encode(), 1),
    }
    for name, data in others.items():
        (folder / name).write_bytes(data)
    with zipfile.ZipFile(folder / "profiled.pt", "w") as archive:
        archive.writestr("profiled/data.pkl", noise)
    with tarfile.open(folder / "shard.tar", "w") as archive:
        archive.add(folder / "old-format.pt", "0.jpg")
    write(folder / "rank0.json", padded(), rank=0)
    # Only well into this one does it show that it is a trace.
    write(folder / "rank1.json", padded(), rank=1, junk="x" * 100 * KB)
    with tarfile.open(folder / "more.tar", "w") as archive:
        archive.add(write(folder / ".rank2.json", padded(), rank=2), "rank2.json")
    run = steplens.open(bucket.url)
    assert run.summary().ranks["rank"].to_list() == [0, 1, 2]
    sent = bucket.proxy.downloads()
    assert {sent[name] for name in (*others, "profiled.pt", "shard.tar")} == {64 * KB}
    assert kinds_of(run.notes)["other_file"] and "pass its own URL" in str(run.notes)
    steplens.open(bucket.url)
    assert bucket.proxy.downloads() == {}


def test_real_traces_are_never_taken_for_other_files(shared, tmp_path):
    from steplens.ingest.sniff import HEAD_BYTES, sniff_head

    names = ("*.json.gz", "*.xplane.pb", "*trace.json", "*.sqlite", "*trace.pb", "*.pickle")
    files = [f for name in names for f in (shared / "corpus").rglob(name)]
    for file in files:
        with file.open("rb") as opened:
            (head := tmp_path / file.name).write_bytes(opened.read(HEAD_BYTES))
        if sniff_head(head, file.stat().st_size <= HEAD_BYTES).kind == "other":
            with pytest.raises(steplens.SteplensError):
                steplens.open(file)
    assert files


@pytest.mark.parametrize("fault", [500, 503, "reset", "cut"])
def test_a_download_may_fail_twice(bucket, fault):
    file, tries = write(bucket.folder / "run/rank0.json", training()), itertools.count(1)
    bucket.proxy.fault = lambda r: fault if r.method == "GET" and next(tries) % 3 else None
    traces.assert_same_tables(steplens.open(f"{bucket.url}/run/rank0.json"), steplens.open(file))
    assert next(tries) == 4


def test_a_failed_piece_is_fetched_again_alone(bucket, monkeypatch):
    monkeypatch.setattr(stores, "_CHUNK_BYTES", 50 * KB)
    file, calls = write(bucket.folder / "rank0.json", padded()), itertools.count()
    bucket.proxy.fault = lambda r: 500 if r.is_download and next(calls) == 4 else None
    traces.assert_same_tables(steplens.open(bucket.url), steplens.open(file))
    assert bucket.proxy.downloads() == {"rank0.json": 64 * KB + file.stat().st_size}


def test_each_failure_is_one_line(cli, bucket, monkeypatch):
    write_job(bucket.folder / "run")
    url = f"{bucket.url}/run"
    assert f"{url}s: there is no such object or prefix" in cli(f"{url}s").refusal
    assert "s3://absent/run: there is no such bucket" in cli("s3://absent/run").refusal
    line = cli(url.replace("//", "//me:hid/den@")).refusal
    assert "takes no credentials in the URL" in line and "hid" not in line

    # A rank that the network loses would change the figures. One that is forbidden is named.
    bucket.proxy.fault = lambda request: 503 if "rank1" in request.key else None
    assert f"cannot reach {url}/rank1.json: SlowDown" in cli(url).refusal
    bucket.proxy.fault = lambda request: 403 if "rank1" in request.key else None
    assert "left out rank1.json: no permission" in cli(url).out
    assert f"no permission for {url}/rank1.json" in cli(f"{url}/rank1.json").refusal

    line = cli(f"{bucket.proxy.endpoint}/rank1.json?signature=hidden").refusal
    assert "no permission for http://127.0.0.1" in line and "hidden" not in line

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert f"no permission for {url}" in cli(url).refusal
    assert len(steplens.open(url, storage_options={"key": "client", "secret": s3.SECRET}).steps())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for name, value in s3.environment(f"http://127.0.0.1:{deaf.getsockname()[1]}").items():
            monkeypatch.setenv(name, value)
        line = cli(url).refusal
    assert f"cannot reach {url}" in line and "check the network" in line


def test_the_cache_is_capped_shared_and_rebuilt(bucket, cache, monkeypatch):
    folder = write_job(bucket.folder / "a")
    expected = steplens.open(folder).steps()
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(steplens.open, [f"{bucket.url}/a"] * 4))
    assert all(run.steps().equals(expected) for run in runs)
    (killed := cache / f".{'0' * 40}.steplens-cache.abc.partial").mkdir()
    os.utime(killed, (0, 0))
    monkeypatch.setenv("STEPLENS_CACHE_GB", "0")
    steplens.open(f"{bucket.url}/a/rank0.json")
    assert len(list(cache.iterdir())) == 1
    bucket.proxy.downloads()
    assert runs[0].steps().equals(expected)
    assert set(bucket.proxy.downloads()) == {"rank1.json", "rank2.json", "rank3.json"}


def test_a_cache_that_cannot_be_written(cli, bucket, monkeypatch):
    file = write(bucket.folder / "rank0.json", training())
    monkeypatch.setenv("STEPLENS_CACHE", str(file / "cache"))
    run = steplens.open(bucket.url)
    assert len(run.steps()) == 3 and "cache_unavailable" in kinds_of(run.notes)
    monkeypatch.setattr(stores, "download_path", lambda folder, _: folder / "absent/file")
    assert "cannot keep a download in" in cli(bucket.url).refusal


def test_no_key_decides_where_a_download_goes(tmp_path, monkeypatch):
    """A server over a folder cannot hold such keys."""
    monkeypatch.setenv("STEPLENS_CACHE", str(tmp_path / "a/b/cache"))
    keys = ["../../../../out.json", f"/{tmp_path}/out.json", "x\\..\\..\\out.json", "é" * 300]
    memory, written = fsspec.filesystem("memory"), []
    monkeypatch.setattr(type(memory), "store", {})
    for rank, key in enumerate(keys):
        memory.pipe_file(f"/keys/{key}", traces.text(training(), rank=rank).encode())
    download = stores.download
    monkeypatch.setattr(stores, "download", lambda *a: written.append(a[1]) or download(*a))
    assert steplens.open("memory://keys").summary().ranks["rank"].to_list() == [1, 2, 3]
    assert {path.resolve().parents[2] for path in written} == {tmp_path / "a/b/cache"}
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".steplens-cache"}


class Files(SimpleHTTPRequestHandler):
    """It serves no ranges."""

    def log_message(self, *_):
        pass


def test_a_signed_link_opens_and_its_secrets_go_nowhere(cli, tmp_path, cache):
    pytest.importorskip("aiohttp")
    file = write(tmp_path / "www/rank0.pt.trace.json", padded())
    handler = partial(Files, directory=file.parent)
    with s3.serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        host = f"127.0.0.1:{server.server_port}"
        url = f"http://me:hidden-1@{host}/{file.name}?signature=hidden-2"
        traces.assert_same_tables(run := steplens.open(url), steplens.open(file))
        said = [repr(run), str(run.table("captures").rows()), cli(url).out, cli(url, "--json").out]
        said.append(cli(url.replace("rank0", "rank1")).refusal)
        assert cli("report", url, "-o", tmp_path / "report.html").code == 0
        assert cli("export", url, "-o", tmp_path / "saved").code == 0
    assert f"http://{host}/rank1.pt.trace.json: there is no such object" in said[-1]
    files = [path for path in (*cache.rglob("*"), *tmp_path.rglob("*")) if path.is_file()]
    for text in (*said, *(path.read_text("latin-1") for path in files)):
        assert "hidden-1" not in text and "hidden-2" not in text
