"""Runs a job's command, with steplens's start-up hook in each of its Python processes."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from steplens.core.errors import SteplensError, os_reason
from steplens.record.folder import launch_variable, take_launch_mark
from steplens.record.signals import FORWARDED, SignalRelay

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_HARMLESS_SIGNALS = ("SIGCONT", "SIGURG", "SIGWINCH")


class _Interrupted(BaseException):
    """A signal came after the job had ended."""


def launch(
    command: Sequence[str],
    variables: dict[str, str],
    wanted: Path,
    report: Callable[[int, Path | None], None],
) -> int:
    """Runs the job, reports on it, and ends as it did.

    `report` gets the exit status, negative if a signal ended the job, and the folder that its ranks
    took. A signal cuts the report short, but does not change the status.
    """
    launch_id = os.urandom(8).hex()
    paths = [str(_BOOTSTRAP), *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {launch_variable(wanted): launch_id, "PYTHONPATH": os.pathsep.join(paths)}
    with closing(SignalRelay()) as relay:
        try:
            # MPI's launchers talk to a rank through an inherited socket.
            job = subprocess.Popen(command, env=os.environ | variables | own, close_fds=False)
        except OSError as error:
            raise SteplensError(f"{command[0]}: {os_reason(error)}; check the command") from None
        with relay.passing_to(job, command):
            status = job.wait()
        with suppress(_Interrupted):
            _on_fatal_signals(_interrupt)
            report(status, take_launch_mark(wanted, launch_id))
            _on_fatal_signals(signal.SIG_IGN)
        return _end_as_job(status)


def _on_fatal_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    harmless = [getattr(signal, name, None) for name in _HARMLESS_SIGNALS]
    for number in FORWARDED:
        if number not in harmless:
            signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    _on_fatal_signals(signal.SIG_IGN)
    raise _Interrupted


def _end_as_job(status: int) -> int:
    """Returns the job's exit code, or dies of the same signal, so a scheduler sees no change."""
    if status >= 0:
        return status
    import resource

    with suppress(OSError, ValueError):
        sys.stdout.flush()
    # A core file of this process would replace the job's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    # A container's first process cannot be ended by its own signal.
    return 128 - status
