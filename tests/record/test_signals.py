"""Counts the signals that a job receives, whoever sends them and to whom."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from steplens.core.processes import Process, parent_of
from tests.monitor.jobs import needs_torch
from tests.servers import eventually, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# It takes each signal as it comes, so that no two merge, and prints its name.
COUNTER = """
import os, signal, sys
wanted = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGXCPU]
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
if "leave" in sys.argv:
    os.setpgid(0, 0)
os.write(1, f"{os.getpid()}\\n".encode())
seconds = 60
while got := signal.sigtimedwait(wanted, seconds):
    os.write(1, f"{signal.Signals(got.si_signo).name}\\n".encode())
    seconds = 1 if "RANK" in os.environ else 60
    if got.si_signo == signal.SIGUSR2:
        break
"""
JOB = [sys.executable, "-c", COUNTER]


def steplens(name="record"):
    return [sys.executable, "-m", "steplens", name, "--"]


def children(pid):
    pids = (int(path.name) for path in Path("/proc").iterdir() if path.name.isdecimal())
    return [each for each in pids if parent_of(each) == pid]


@contextmanager
def started(folder, command):
    """Gives the process, in a group of its own, and the pid that its job prints."""
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **how) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


def await_witnesses(launcher):
    eventually(lambda: len(children(launcher)) == 3)


def to_each_process(pid, number):
    """As Slurm and systemd do."""
    for each in (*children(pid), pid):
        os.kill(each, number)


@pytest.mark.parametrize("job", [[], ["leave"]], ids=["in our group", "in a group of its own"])
def test_each_signal_arrives_once(tmp_path, job):
    sent = [
        (os.kill, signal.SIGXCPU),
        (os.killpg, signal.SIGTERM),
        (to_each_process, signal.SIGUSR1),
        (os.killpg, signal.SIGINT),
    ]
    with started(tmp_path, [*steplens(), *JOB, *job]) as (process, _):
        await_witnesses(process.pid)
        for send, number in sent:
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
        # Signals are passed on in order, so any second copy would come before this.
        os.kill(process.pid, signal.SIGUSR2)
        assert process.stdout.read() == "SIGUSR2\n"
        assert process.wait() == 0


def test_a_signal_that_is_sent_twice_arrives_twice(tmp_path):
    with started(tmp_path, [*steplens("monitor"), *JOB]) as (process, _):
        for _ in range(2):
            process.terminate()
            assert process.stdout.readline() == "SIGTERM\n"


@needs_torch
@pytest.mark.parametrize("is_outside", [True, False], ids=["around torchrun", "inside torchrun"])
def test_through_torchrun_each_rank_gets_one_sigterm(tmp_path, is_outside):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*steplens(), *torchrun] if is_outside else [*torchrun, *steplens("monitor")]
    with started(tmp_path, [*command, *JOB]) as (process, first):
        second = int(process.stdout.readline())
        for launcher in [process.pid] if is_outside else map(parent_of, (first, second)):
            await_witnesses(launcher)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.read().split() == ["SIGTERM"] * 2


def test_killing_steplens_kills_the_job_and_leaves_nothing_behind(tmp_path):
    with started(tmp_path, [*steplens(), *JOB]) as (process, _):
        await_witnesses(process.pid)
        # It has told the witnesses of the job once it passes a signal on.
        process.terminate()
        process.stdout.readline()
        left = list(map(Process.of, children(process.pid)))
        process.kill()
        eventually(lambda: all(each.state() == "gone" for each in left), 30)


def test_the_job_inherits_an_ignored_signal_and_no_blocked_one(tmp_path):
    job = "from signal import *; print(getsignal(SIGHUP).name, pthread_sigmask(SIG_BLOCK, []))"
    command = ["nohup", *steplens(), sys.executable, "-c", job]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "SIG_IGN set()\n"


@pytest.mark.parametrize("trouble", ["os.kill(os.getpid(), signal.SIGUSR1)", "1 / 0"])
def test_trouble_in_the_summary_leaves_the_jobs_status(tmp_path, trouble):
    code = (
        "import os, signal, sys; from steplens.cli import launching, main\n"
        f"launching._require_recording = lambda *_: {trouble}\n"
        "sys.exit(main.main(['record', 'sh', '-c', 'exit 7']))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.returncode == 7 and b"Traceback" not in done.stderr
