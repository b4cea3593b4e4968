"""Jobs that ask for one folder, and what a job leaves there for others to read."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import steplens
from steplens import SteplensError, metrics
from steplens.monitor import Monitor
from steplens.monitor.job import read_job
from steplens.record import Recorder
from steplens.record.folder import claim_folder
from tests.monitor.jobs import logged, seen
from tests.servers import eventually

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")

JOB = """
import sys
from steplens.monitor import Monitor
monitor = Monitor(interval_seconds=0.05)
for _ in range(int(sys.argv[1])):
    monitor.step()
sys.stdin.read()
"""


def test_two_jobs_started_from_one_directory(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as jobs:
        for steps, folder in ((3, "monitoring"), (5, "monitoring-2")):
            command = [sys.executable, "-m", "steplens", "monitor", "--"]
            command += [sys.executable, "-c", JOB, str(steps)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            job = jobs.enter_context(subprocess.Popen(command, **pipes))
            seen(tmp_path / folder, lambda job, steps=steps: job.step == steps)
        answer = cli("watch", "--json").json
        (note,) = [note for note in answer["notes"] if note["kind"] == "other_jobs"]
        assert answer["step"] == 5 and note["message"].endswith(": monitoring")
        assert job.communicate()[0].startswith("Finished after 5 steps")
        assert cli("watch", "--json").json["step"] == 3
    assert [len(logged(tmp_path / name)) for name in ("monitoring", "monitoring-2")] == [3, 5]


def test_a_recording_leaves_a_running_jobs_folder_alone(tmp_path):
    torch = pytest.importorskip("torch")

    def record(steps):
        with Recorder(tmp_path / "traces", steps=steps, framework="torch") as recorder:
            for _ in range(10):
                torch.ones(1)
                # Between steps of microseconds, losing the core for a moment would be a pause.
                time.sleep(0.05)
                recorder.step()

    record(2)
    other = claim_folder(tmp_path / "traces", "record", 0, None)
    record(3)
    other.release()
    assert [len(steplens.open(tmp_path / n).steps()) for n in ("traces", "traces-2")] == [2, 3]


def test_a_recording_that_cannot_be_moved_aside_is_not_replaced(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    (earlier := tmp_path / "rank0.pt.trace.json.gz").write_text("the only copy")

    def refuse(self, target):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "rename", refuse)
    with Recorder(tmp_path, framework="torch") as recorder:
        for _ in range(10):
            recorder.step()
    assert earlier.read_text() == "the only copy"


def test_ranks_stay_together_and_jobs_apart(tmp_path, monkeypatch):
    (tmp_path / "out-2").mkdir()
    (tmp_path / "out-2" / "notes.txt").touch()

    def start(job, rank):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        return claim_folder(tmp_path / "out", "monitor", rank, 2)

    claims = [start("7", 1), start("8", 0), start("7", 0)]
    claims[0].release()
    claims[2].release()
    claims += [start("8", 1), start("9", 0)]
    assert [claim.folder.name for claim in claims] == ["out", "out-3", "out", "out-3", "out"]
    for claim in claims:
        claim.release()


def test_of_jobs_that_start_at_once_each_gets_a_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        claims = list(
            pool.map(lambda _: claim_folder(tmp_path / "out", "monitor", 0, None), range(8))
        )
    assert len({claim.folder for claim in claims}) == 8
    for claim in claims:
        claim.release()


def test_another_machines_claim_holds_while_it_is_renewed(tmp_path, monkeypatch):
    (path := tmp_path / "out/.claims/monitor/1").parent.mkdir(parents=True)
    path.write_text(json.dumps(["theirs", "elsewhere", 1, 0]))
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(claim_folder, tmp_path / "out", "monitor", 0, None)
        eventually(lambda: os.utime(path) or second.done())
    second.result().release()
    monkeypatch.setattr("steplens.record.folder._EXPIRY_SECONDS", 0.5)
    (third := claim_folder(tmp_path / "out", "monitor", 0, None)).release()
    assert (second.result().folder.name, third.folder.name) == ("out-2", "out")


def test_an_error_is_stored_without_its_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2hunter2")
    message = "hf_hunter2hunter2 at https://me:hunter2@store.invalid/a?Signature=hunter2 is refused"
    with pytest.raises(OSError), Monitor(tmp_path) as monitor:
        monitor.step()
        raise OSError(message)
    assert "*** at https://***@store.invalid/a?*** is refused" in read_job(tmp_path).trouble.message
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


def test_metrics_stay_on_loopback(tmp_path):
    for start in (lambda: metrics.serve(0, ""), lambda: Monitor(tmp_path, host="")):
        with pytest.raises(SteplensError, match="host is empty"):
            start()


def test_a_web_page_cannot_read_metrics_under_its_own_name(tmp_path, monkeypatch):
    monkeypatch.setattr("steplens.metrics._server.share", lambda: None)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def status(host, agent):
        headers = {"Host": host, "User-Agent": agent}
        request = urllib.request.Request(f"http://127.0.0.1:{server.port}/", headers=headers)
        try:
            return opener.open(request).status
        except urllib.error.HTTPError as error:
            return error.code

    with metrics.serve(0) as server:
        assert status("page.invalid", "Mozilla/5.0") == 403
        assert status("localhost:9400", "Mozilla/5.0") == 200
        assert status("proxy.invalid", "Prometheus/3") == 200
