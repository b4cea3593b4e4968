"""`steplens record` and `monitor`: each runs the job, and then says what it left."""

import argparse
import os
import statistics
import sys
import time
from dataclasses import fields
from pathlib import Path

from steplens.api.declaration import TOOLS, Opener, Request
from steplens.api.operations import summary
from steplens.core import monitoring, recording
from steplens.core.errors import SteplensError
from steplens.core.monitoring import Settings
from steplens.core.progress import Progress
from steplens.core.recording import SUFFIX, TIMES, Options
from steplens.core.units import format_time
from steplens.monitor.commands import watch
from steplens.record.facts import launched_as
from steplens.record.launcher import end_like, launch
from steplens.record.messages import say
from steplens.views.names import printable


def launch_job(arguments: argparse.Namespace) -> int:
    command, name = arguments.command[arguments.command[:1] == ["--"] :], arguments.launcher
    if not command:
        raise SteplensError(f"give the job's command, as in steplens {name} -- python train.py")
    folder, started_ns = arguments.output.expanduser(), time.time_ns()
    prepare = _for_recording if name == "record" else _for_monitoring
    status, taken = launch(command, prepare(arguments, folder.absolute()), folder.absolute())
    if taken and taken != folder.absolute():
        folder = taken
    # When a scheduler starts this on every node, the first speaks for all.
    is_first = not launched_as()[0] and os.environ.get("NODE_RANK", "0") == "0"
    try:
        if status and taken and name == "monitor":
            from steplens.monitor._job import note_exit

            note_exit(folder, status)
        if is_first and name == "monitor":
            _tell_the_end(folder if taken else None)
        elif is_first and status >= 0:
            # With --rank, all recorded ranks may be on other nodes, and none tells this launcher.
            since_ns = 0 if taken else started_ns if arguments.rank else time.time_ns()
            _summarize(folder, status, since_ns)
    except SteplensError as error:
        say(printable(str(error)))
    return end_like(status)


def _for_recording(arguments: argparse.Namespace, folder: Path) -> dict[str, str]:
    own = ("steps", "warmup", "rank", "shapes", "stacks", "memory")
    options = Options(str(folder), *(getattr(arguments, name) for name in own))
    return {recording.VARIABLE: options.encoded()}


def _for_monitoring(arguments: argparse.Namespace, folder: Path) -> dict[str, str]:
    own = {each.name: getattr(arguments, each.name) for each in fields(Settings) if each.metadata}
    settings = Settings(str(folder), sys.executable, **own)
    if settings.port:
        from steplens.metrics import share

        share()
    return {monitoring.VARIABLE: settings.encoded()}


def _tell_the_end(folder: Path | None) -> None:
    from steplens.cli.output import print_answer
    from steplens.monitor._folder import Folder

    answer = watch(Progress(), folder) if folder and Folder(folder).ranks() else None
    if not answer:
        raise SteplensError(
            "no step was monitored. The job must run two steps of a PyTorch optimizer or of JAX; "
            "if they are not found, mark them with steplens.monitor.Monitor"
        )
    print_answer(answer, "text", TOOLS["watch"].default_top)


def _summarize(folder: Path, status: int, since_ns: int) -> None:
    """Of the recording in `folder`, unless it is older than `since_ns`."""
    if not any(file.stat().st_mtime_ns >= since_ns for file in folder.glob(f"*{SUFFIX}")):
        if status:
            raise SteplensError(f"nothing was recorded: the job failed, with status {status}")
        raise SteplensError(
            "nothing was recorded. The job must run enough steps of PyTorch or JAX; if they are "
            "not found, mark them with steplens.record.Recorder"
        )
    from steplens.cli.output import print_answer
    from steplens.views.progress import progress_bar

    with progress_bar() as progress:
        request = Request(Opener(None, None, None, progress).open(folder), progress)
        answer = summary(request)
    print_answer(answer, "text", None)
    facts = [part.info.metadata for part in request.dataset.parts]
    usual, profiled, export = (
        [int(each[name]) for each in facts if name in each] for name in TIMES
    )
    if usual and profiled and export:
        before, during = statistics.median(usual), statistics.median(profiled)
        overhead = f"{during / before - 1:+.0%}" if during > before else "within the noise"
        print(
            f"Profiler overhead {overhead}: {format_time(during)} a step, against "
            f"{format_time(before)} without it. Writing took {format_time(max(export))}."
        )
