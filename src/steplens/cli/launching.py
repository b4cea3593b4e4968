"""`steplens record` and `monitor`: each runs the job, and then summarises what it wrote."""

import argparse
import os
import statistics
import sys
import time
from dataclasses import fields
from pathlib import Path

from steplens.api.operation import RunContext, RunOpener
from steplens.cli.parser import OPERATIONS, TOOLS
from steplens.core import monitoring, recording
from steplens.core.errors import SteplensError
from steplens.core.launchers import launcher_rank
from steplens.core.monitoring import MonitorSettings
from steplens.core.progress import Progress
from steplens.core.recording import SUFFIX, TIMES, RecordOptions
from steplens.core.units import format_time
from steplens.monitor.commands import watch
from steplens.record.environment import log
from steplens.record.launcher import exit_with_status, launch
from steplens.views.text import printable


def launch_job(arguments: argparse.Namespace) -> int:
    """Runs the job that `arguments.launcher` names, and returns its exit code."""
    name = arguments.launcher
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise SteplensError(f"give the job's command, as in steplens {name} -- python train.py")
    folder = arguments.output.expanduser()
    started_ns = time.time_ns()
    environment = _recording_environment if name == "record" else _monitoring_environment
    absolute = folder.absolute()
    status, used_folder = launch(command, environment(arguments, absolute), absolute)
    if used_folder and used_folder != absolute:
        folder = used_folder
    # When a scheduler starts this on every node, only the first reports.
    is_first = not launcher_rank()[0] and os.environ.get("NODE_RANK", "0") == "0"
    try:
        if status and used_folder and name == "monitor":
            from steplens.monitor.job import record_exit

            record_exit(folder, status)
        if is_first and name == "monitor":
            _print_final_state(folder if used_folder else None)
        elif is_first and status >= 0:
            # With --rank, all recorded ranks may be on other nodes, and none tells this launcher.
            since_ns = 0 if used_folder else started_ns if arguments.rank else time.time_ns()
            _print_summary(folder, status, since_ns)
    except SteplensError as error:
        log(printable(str(error)))
    return exit_with_status(status)


def _recording_environment(arguments: argparse.Namespace, folder: Path) -> dict[str, str]:
    names = ("steps", "warmup", "rank", "shapes", "stacks", "memory")
    options = RecordOptions(str(folder), *(getattr(arguments, name) for name in names))
    return {recording.VARIABLE: options.encoded()}


def _monitoring_environment(arguments: argparse.Namespace, folder: Path) -> dict[str, str]:
    names = [each.name for each in fields(MonitorSettings) if each.metadata]
    values = {name: getattr(arguments, name) for name in names}
    settings = MonitorSettings(str(folder), sys.executable, **values)
    if settings.port:
        from steplens.metrics import share

        share()
    return {monitoring.VARIABLE: settings.encoded()}


def _print_final_state(folder: Path | None) -> None:
    from steplens.cli.output import print_result
    from steplens.monitor.folder import MonitorFolder

    if not (folder and MonitorFolder(folder).ranks()):
        raise SteplensError(
            "no step was monitored. The job must run two steps of a PyTorch optimizer or of JAX; "
            "if they are not found, mark them with steplens.monitor.Monitor"
        )
    print_result(watch(Progress(), folder), "text", TOOLS["watch"].default_top)


def _print_summary(folder: Path, status: int, since_ns: int) -> None:
    """Prints the summary of the recording in `folder`. One from before `since_ns` is an error."""
    if not any(file.stat().st_mtime_ns >= since_ns for file in folder.glob(f"*{SUFFIX}")):
        if status:
            raise SteplensError(f"nothing was recorded: the job failed, with status {status}")
        raise SteplensError(
            "nothing was recorded. The job must run enough steps of PyTorch or JAX; if they are "
            "not found, mark them with steplens.record.Recorder"
        )
    from steplens.cli.output import print_result
    from steplens.views.progress import progress_bar

    with progress_bar() as progress:
        run = RunContext(RunOpener(None, None, None, progress).open(folder), progress)
        result = OPERATIONS["summary"].run(run)
    print_result(result, "text", None)
    metadata = [part.info.metadata for part in run.dataset.parts]
    usual, profiled, export = (
        [int(each[name]) for each in metadata if name in each] for name in TIMES
    )
    if usual and profiled and export:
        before = statistics.median(usual)
        during = statistics.median(profiled)
        overhead = f"{during / before - 1:+.0%}" if during > before else "within the noise"
        print(
            f"Profiler overhead {overhead}: {format_time(during)} a step, against "
            f"{format_time(before)} without it. Writing took {format_time(max(export))}."
        )
