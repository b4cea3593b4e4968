"""Runs a job's command, with steplens's start-up hook in each of its Python processes."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from steplens.core.errors import SteplensError, os_reason
from steplens.record.folder import reply_variable

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_FORWARDED_SIGNALS = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")


def launch(
    command: Sequence[str], variables: dict[str, str], wanted: Path
) -> tuple[int, Path | None]:
    """The job's exit status, negative if a signal ended it, and the folder that it took."""
    with tempfile.NamedTemporaryFile(prefix="steplens-") as reply:
        status = _run(command, variables | {reply_variable(wanted): reply.name})
        folder = reply.read().partition(b"\0")[0]
    return status, Path(os.fsdecode(folder)) if folder else None


def _run(command: Sequence[str], variables: dict[str, str]) -> int:
    paths = [str(_BOOTSTRAP), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    try:
        job = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise SteplensError(f"{command[0]}: {os_reason(error)}; check the command") from None

    def pass_on(number: int, _: object) -> None:
        # A terminal sends these to the job itself, and twice would mean "at once".
        if signal.Signals(number).name not in _KEYBOARD_SIGNALS or not _is_in_foreground():
            job.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        return job.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    for stream in (sys.stdin, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    return False


def exit_with_status(status: int) -> int:
    """Returns the job's exit code, or dies of the same signal, so a scheduler sees no change."""
    if status < 0:
        sys.stdout.flush()
        with suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
