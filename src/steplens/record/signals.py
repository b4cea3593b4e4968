"""Passes signals on to the job, unless they have reached it already.

A sender may signal only steplens (`kill`, Kubernetes), its process group (a terminal, `mpirun`,
`torchrun`) or every process of the job (Slurm, systemd), and a signal does not say which. So two
idle witnesses stand beside the job: one in our process group and one outside it. What a witness
has received too was not meant for steplens alone.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue

# SIGTSTP, like SIGSTOP, stops each process that it is sent to, and is not passed on.
_NAMES = "HUP INT QUIT ABRT USR1 USR2 ALRM TERM CONT URG XCPU WINCH PWR"
FORWARDED = [getattr(signal, f"SIG{n}") for n in _NAMES.split() if hasattr(signal, f"SIG{n}")]
if hasattr(signal, "SIGRTMIN"):
    FORWARDED += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
# A sender that goes through the processes one by one reaches all of them within this time.
_SPREAD_SECONDS = 0.25
_ANSWER_TIMEOUT_SECONDS = 5
# For each signal number that it reads, it prints when it last got that signal. Its input ends only
# if steplens is killed, which no handler can pass on.
_WITNESS = """\
import os, signal, sys, time
job, *numbers = map(int, sys.stdin.readline().split())
seen = {}
for number in numbers:
    signal.signal(number, lambda number, _: seen.update({number: time.time()}))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
for line in sys.stdin:
    print(int(line), seen.get(int(line), 0), flush=True)
os.kill(job, signal.SIGKILL)
"""


class _Witness:
    def __init__(self, job: int, command: Sequence[str], is_in_group: bool) -> None:
        # With the job's words and not ours, `pkill -f` picks it whenever it picks the job.
        python = [os.path.realpath(sys.executable), "-I", "-S", "-c", _WITNESS]
        # It inherits the mask, so that a signal during its start waits for its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        try:
            self._process = subprocess.Popen(
                [*python, *command],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=not is_in_group,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._send(job, *FORWARDED)

    def has_received(self, number: int, since: float) -> bool:
        """False also if the witness does not answer: it is worse to lose a signal."""
        answers = self._process.stdout
        assert answers
        with suppress(OSError, ValueError):
            self._send(number)
            while select.select([answers], [], [], _ANSWER_TIMEOUT_SECONDS)[0]:
                answered, when = answers.readline().split()
                if int(answered) == number:
                    return float(when) >= since
        return False

    def close(self) -> None:
        with self._process:
            self._process.kill()
            self._process.wait()

    def _send(self, *numbers: int) -> None:
        assert self._process.stdin
        self._process.stdin.write(" ".join(f"{number:d}" for number in numbers).encode() + b"\n")


class SignalRelay:
    """Catches signals from now until `close`. Make it before the job, so that none is lost."""

    def __init__(self) -> None:
        self._caught = SimpleQueue[tuple[int, float] | None]()
        self._before = {number: signal.getsignal(number) for number in FORWARDED}
        # The job must inherit what is ignored, as under `nohup`.
        self._catch([n for n, handler in self._before.items() if handler != signal.SIG_IGN])

    @contextmanager
    def passing_to(self, job: "subprocess.Popen[bytes]", command: Sequence[str]) -> Iterator[None]:
        self._catch(FORWARDED)
        witnesses = []
        # Without witnesses every signal is passed on.
        with suppress(OSError, AttributeError):
            for is_in_group in (False, True):
                witnesses.append(_Witness(job.pid, command, is_in_group))
        relay = threading.Thread(target=self._relay, args=(job, witnesses), daemon=True)
        # Windows sends Ctrl+C to every process of the console.
        if os.name == "posix":
            with suppress(RuntimeError):
                relay.start()
        try:
            yield
        finally:
            self._caught.put(None)
            for witness in witnesses:
                witness.close()

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _catch(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            signal.signal(number, lambda number, _: self._caught.put((number, time.time())))

    def _relay(self, job: "subprocess.Popen[bytes]", witnesses: list[_Witness]) -> None:
        # Signals then go to the main thread, and wake it.
        signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        while caught := self._caught.get():
            number, when = caught
            time.sleep(min(max(when + _SPREAD_SECONDS - time.time(), 0), _SPREAD_SECONDS))
            with suppress(OSError):
                # A job that has left our group, as `timeout` does, gets none of the group's.
                beside = witnesses if os.getpgid(job.pid) == os.getpgrp() else witnesses[:1]
                since = when - 2 * _SPREAD_SECONDS
                if not any(witness.has_received(number, since) for witness in beside):
                    job.send_signal(number)
