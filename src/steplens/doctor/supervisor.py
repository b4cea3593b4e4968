"""Starts the workers, ends them on time, and reports what they found or why they stopped."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from steplens.core import monitoring, recording
from steplens.core.launchers import launcher_rank
from steplens.core.progress import Progress
from steplens.core.versions import python_command
from steplens.doctor.orders import Journal, WorkerOrders
from steplens.doctor.results import CheckResult
from steplens.fs.disk import write_errors
from steplens.record.environment import mask_secrets, without_secrets

_WORKER = "from steplens.doctor.worker import main; main()"
_POLL_SECONDS = 0.05
# Workers give up on each other this long before they are ended, and so can name a silent rank.
_REPORTING_SECONDS = 2
_LOG_TAIL_BYTES = 4096


class Examination(NamedTuple):
    results: list[CheckResult]
    settings: dict[str, str]
    is_complete: bool
    """Whether the workers came to the end of their checks."""


class _Worker:
    def __init__(self, orders: WorkerOrders, rank: int, variables: dict[str, str]) -> None:
        scratch = Path(orders.scratch)
        scratch.mkdir()
        self.rank = rank
        self.journal = Journal(scratch)
        self._log = scratch / "output.txt"
        hooks = (monitoring.VARIABLE, recording.VARIABLE)
        inherited = {name: value for name, value in os.environ.items() if name not in hooks}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*python_command(sys.executable, _WORKER), json.dumps(orders._asdict())],
                env=inherited | variables | {"STEPLENS_CACHE": str(scratch / "cache")},
                # It ends when this pipe closes.
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def end(self) -> None:
        with self.process:
            self.process.kill()

    def describe_crash(self) -> str:
        status = self.process.returncode
        how = f"status {status}"
        with suppress(ValueError):
            how = signal.Signals(-status).name
        lines = self._log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace").split("\n")
        last = next((line.strip() for line in reversed(lines) if line.strip()), None)
        said = f" Its last output: {without_secrets(last)}." if last else ""
        return f"The process of rank {self.rank} ended with {how}.{said}"


def examine(
    framework: str,
    device_type: str | None,
    checks: Sequence[str],
    ranks: int,
    folder: Path,
    seconds: float,
    progress: Progress,
) -> Examination:
    """Runs the checks in `ranks` new processes. A single one has the rank of its launcher."""
    deadline = time.time() + seconds
    shared = folder.absolute() / f".steplens-doctor-{os.urandom(6).hex()}"
    with ExitStack() as stack:
        # A launcher ends its ranks with SIGTERM, and they should still tidy up.
        with suppress(ValueError):
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        with write_errors(Path(tempfile.gettempdir())):
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="steplens-"))
        stack.callback(shutil.rmtree, shared, ignore_errors=True)
        patience = deadline - _REPORTING_SECONDS
        orders = WorkerOrders(framework, device_type, list(checks), patience, "", str(shared))
        workers = []
        for rank, variables in _local_ranks(ranks).items():
            workers.append(_Worker(orders._replace(scratch=f"{scratch}/{rank}"), rank, variables))
            stack.callback(workers[-1].end)
        crashed = _supervise(workers, deadline, len(checks), progress)
        return _read_journals(workers, crashed, checks, seconds)


def _local_ranks(count: int) -> dict[int, dict[str, str]]:
    """The variables of each worker, by rank."""
    if count == 1:
        return {launcher_rank()[0]: {}}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    job["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    return {rank: job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)}


def _supervise(
    workers: Sequence[_Worker], deadline: float, total: int, progress: Progress
) -> _Worker | None:
    """Waits for the first worker to end. Returns one that crashed before that, if any."""
    progress.begin("Checking", total)
    shown = 0
    while time.time() < deadline:
        if crashed := next((worker for worker in workers if worker.process.poll()), None):
            return crashed
        if workers[0].process.returncode == 0:
            break
        done = len(workers[0].journal.read("result"))
        progress.advance(done - shown)
        shown = done
        time.sleep(_POLL_SECONDS)
    return None


def _read_journals(
    workers: Sequence[_Worker], crashed: _Worker | None, checks: Sequence[str], seconds: float
) -> Examination:
    journal = workers[0].journal
    results = {each["check"]: CheckResult(**each) for each in journal.read("result")}
    running = (journal.read("running") or checks[:1])[-1]
    is_complete = results.keys() >= set(checks)
    if not (is_complete or journal.read("is_over")):
        stopped = next(name for name in (running, *checks) if name not in results)
        results[stopped] = _describe_stop(workers, crashed, stopped, seconds)
    not_run = "Not run, since another check stopped the rest."
    listed = [results.get(name) or CheckResult(name, "skipped", not_run) for name in checks]
    settings: dict[str, str] = next(reversed(journal.read("settings")), {})
    return Examination(
        [replace(each, message=_for_strangers(each.message)) for each in listed],
        {name: _for_strangers(value) for name, value in settings.items()},
        is_complete,
    )


def _describe_stop(
    workers: Sequence[_Worker], crashed: _Worker | None, check: str, seconds: float
) -> CheckResult:
    others = "Run the other checks with --only."
    if crashed:
        return CheckResult(check, "failed", crashed.describe_crash(), others, [crashed.rank])
    for worker in workers:
        if errors := [text for name, text in worker.journal.read("error") if name == check]:
            message = f"On rank {worker.rank}: {errors[-1]} The others did not finish."
            return CheckResult(check, "failed", message, others, [worker.rank])
    fix = "Raise --timeout. If it hangs on several GPUs, see NCCL_DEBUG=INFO's output."
    return CheckResult(check, "failed", f"It had not finished after {seconds:g} s in all.", fix)


def _for_strangers(text: str) -> str:
    """A text without secrets or the user's home, since the report is meant to be passed on."""
    home = os.path.expanduser("~").rstrip(os.sep)  # noqa: PTH111
    return mask_secrets(re.sub(rf"{re.escape(home)}(?![\w-])", "~", text) if home else text)
