"""`steplens record` and `monitor`: each runs the job, and then summarises what it wrote."""

import argparse
import statistics
import sys
import time
from dataclasses import fields
from functools import partial
from pathlib import Path

from steplens.api.operation import RunContext, RunOpener
from steplens.cli.parser import OPERATIONS, OUTPUT_FOLDERS, TOOLS
from steplens.core import monitoring, recording
from steplens.core.errors import SteplensError
from steplens.core.launchers import is_first_process
from steplens.core.monitoring import MonitorSettings
from steplens.core.progress import Progress
from steplens.core.recording import SUFFIX, TIMES, RecordOptions
from steplens.core.units import format_time
from steplens.monitor.commands import watch
from steplens.record.environment import describe_error, log, log_errors
from steplens.record.launcher import launch
from steplens.views.text import printable


def launch_job(arguments: argparse.Namespace) -> int:
    """Runs the job that `arguments.launcher` names, and returns its exit code."""
    name = arguments.launcher
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if name == "record" and arguments.now:
        return _record_now(arguments, command)
    if not command:
        raise SteplensError(f"give the job's command, as in steplens {name} -- python train.py")
    folder = (arguments.output or Path(OUTPUT_FOLDERS[name])).expanduser()
    environment = _recording_environment if name == "record" else _monitoring_environment
    variables = environment(arguments, folder.absolute())
    report = partial(_report, arguments, folder, time.time_ns())
    return launch(command, variables, folder.absolute(), report)


def _report(
    arguments: argparse.Namespace, wanted: Path, started_ns: int, status: int, used: Path | None
) -> None:
    """Prints what the job wrote. No failure here may hide the job's own status."""
    folder = used if used and used != wanted.absolute() else wanted
    try:
        if arguments.launcher == "monitor" and status and used:
            from steplens.monitor.job import record_exit

            record_exit(folder, status)
        # When a scheduler starts this on every node, only the first reports.
        if not is_first_process():
            return
        if arguments.launcher == "monitor":
            _print_final_state(folder if used else None)
        elif status >= 0:
            # With --rank, all recorded ranks may have other launchers than this one.
            since_ns = 0 if used else started_ns if arguments.rank else time.time_ns()
            _require_recording(folder, status, since_ns)
            _print_summary(folder)
    except SteplensError as error:
        log(printable(str(error)))
    except Exception as error:
        log(printable(f"could not summarise {folder} ({describe_error(error)})"))


def _record_now(arguments: argparse.Namespace, command: list[str]) -> int:
    """Has a monitored job record its next steps, and summarises them."""
    from steplens.monitor.attach import record_now

    if command:
        raise SteplensError(
            "--now records a job that is running under steplens monitor; give its folder, and no "
            "command"
        )
    folder = arguments.output
    _print_summary(record_now(folder and folder.expanduser(), _record_options(arguments, "")))
    return 0


def _record_options(arguments: argparse.Namespace, folder: str) -> RecordOptions:
    names = ("steps", "warmup", "rank", "shapes", "stacks", "memory")
    return RecordOptions(folder, *(getattr(arguments, name) for name in names))


def _recording_environment(arguments: argparse.Namespace, folder: Path) -> dict[str, str]:
    return {recording.VARIABLE: _record_options(arguments, str(folder)).encoded()}


def _monitoring_environment(arguments: argparse.Namespace, folder: Path) -> dict[str, str]:
    names = [each.name for each in fields(MonitorSettings) if each.metadata]
    values = {name: getattr(arguments, name) for name in names}
    settings = MonitorSettings(str(folder), sys.executable, **values)
    if settings.port:
        from steplens.metrics import share

        with log_errors("share metrics between ranks"):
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


def _require_recording(folder: Path, status: int, since_ns: int) -> None:
    """Raises unless `folder` has a recording from `since_ns` or later."""
    if not any(file.stat().st_mtime_ns >= since_ns for file in folder.glob(f"*{SUFFIX}")):
        if status:
            raise SteplensError(f"nothing was recorded: the job failed, with status {status}")
        raise SteplensError(
            "nothing was recorded. The job must run enough steps of PyTorch or JAX; if they are "
            "not found, mark them with steplens.record.Recorder"
        )


def _print_summary(folder: Path) -> None:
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
