"""Disks that fail, and ranks that end or stick."""

import os
import re
import sys
import threading
from pathlib import Path
from types import ModuleType

import pytest

import steplens
from steplens import metrics
from steplens.monitor import Monitor, _writer
from steplens.monitor.job import read_job
from steplens.record.folder import claim_folder
from tests.monitor.jobs import launcher, running, script, seen, status
from tests.servers import eventually
from tests.traces import kinds_of

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")


def lost(what):
    return metrics.snapshot()["steplens_monitor_lost_total"].get(("0", what), 0)


def test_a_blocked_disk_holds_nothing_up_and_its_losses_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_MAX_WAITING_LINES", 50)
    # Opening a pipe blocks until someone reads it, as a dead file server would.
    os.mkfifo(pipe := tmp_path / "rank0.monitor.jsonl")
    with Monitor(tmp_path, interval_seconds=0.01, captures=0) as monitor:
        monitor.step()
        before = lost("log_lines")
        eventually(lambda: [monitor.step() for _ in range(20)] and lost("log_lines") > before + 200)
        assert not list(tmp_path.glob(".live/*.status")) or read_job(tmp_path).step < 50
        reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        pipe.unlink()
        seen(tmp_path, lambda job: monitor.step() or job.history)
    os.close(reader)
    assert "lost" in kinds_of(read_job(tmp_path).notes.formatted())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_told_once_and_logging_resumes(tmp_path, capsys):
    (log := tmp_path / "rank0.monitor.jsonl").symlink_to("/dev/full")
    with Monitor(tmp_path, interval_seconds=0.01, captures=0) as monitor:
        monitor.step()
        before = lost("writes")
        eventually(lambda: monitor.step() or lost("writes") > before + 3)
        log.unlink()
        monitor.step()
    assert capsys.readouterr().err.count("no space left on device; the job carries on") == 1
    assert steplens.open(tmp_path).steps()["step"].max() == read_job(tmp_path).step - 1


def test_under_ray_the_end_of_the_loops_thread_is_the_end_of_the_job(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.train", ModuleType("ray.train"))
    (loop := threading.Thread(target=Monitor(tmp_path, captures=0).step)).start()
    loop.join()
    assert read_job(tmp_path).state == "finished"


def test_the_process_ends_though_the_disk_never_answers(tmp_path):
    os.mkfifo(tmp_path / "rank0.monitor.jsonl")
    done = script(tmp_path, "from steplens.monitor import *\nMonitor('.').step()\nprint('done')")
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


@pytest.mark.parametrize(
    ("ending", "state", "words"),
    [
        ("pass", "finished", "Finished after 1 step"),
        (
            "raise KeyError('x')",
            "failed",
            "Rank 0 failed in step 1 with KeyError: 'x', at .*job.py:7 train",
        ),
        ("sys.exit(3)", "failed", "Rank 0 failed in step 1 with SystemExit: 3"),
        ("sys.exit(0)", "finished", "Finished"),
        ("os.kill(os.getpid(), 15)", "terminated", "Rank 0 was terminated.* at .*job.py:7 train"),
        ("os.kill(os.getpid(), 9)", "dead", "Rank 0 died without a word"),
    ],
)
@pytest.mark.parametrize(
    "start", ["train()", "multiprocessing.get_context('fork').Process(target=train).start()"]
)
def test_how_a_rank_ended(tmp_path, cli, ending, state, words, start):
    text = f"""import multiprocessing, os, sys, time
from steplens.monitor import Monitor
def train():
    Monitor('.').step()
    while not os.path.exists('.live/rank0.status'):
        time.sleep(0.01)
    {ending}
{start}"""
    script(tmp_path, text)
    assert read_job(tmp_path).state == state
    assert re.match(words, " ".join(cli("watch", tmp_path).out.split()))


def test_a_rank_that_holds_the_gil_still_shows_its_stack(tmp_path):
    text = """import ctypes, os, time
from steplens.monitor import Monitor
Monitor('.', interval_seconds=0.05).step()
while not os.path.exists('.live/rank0.status'): time.sleep(0.01)
def stuck(): ctypes.PyDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)
stuck()"""
    with running(tmp_path, text, [sys.executable]):
        job = seen(tmp_path, lambda job: job.trouble and job.rows[0].stack)
    assert job.state == "silent" and job.rows[0].place.endswith("train.py:5 stuck")


def test_the_launcher_sets_a_scripts_monitor_and_knows_how_it_ended(tmp_path, cli):
    text = (
        "from steplens.monitor import *\nMonitor('own', hang_seconds=9).step()\nraise SystemExit(4)"
    )
    done = script(tmp_path, text, *launcher()[:-1], "-o", "given", "--")
    assert done.returncode == 4 and done.stdout.startswith("The job ended with status 4")
    assert cli("watch", tmp_path / "given", "--check").code == 1 and not (tmp_path / "own").exists()
    assert status(tmp_path / "given", 0)["hang_ns"] == 4e9


def test_a_folder_is_claimed_when_python_starts_no_more_threads(tmp_path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr("threading.Thread.start", refuse)
    claim = claim_folder(tmp_path, "monitor", 0, 1)
    claim.release()
    assert claim.folder == tmp_path
