"""`steplens record`: runs the job, and then summarises what it left."""

import argparse
import os
import statistics
from pathlib import Path

from steplens.api.declaration import Opener, Request
from steplens.api.operations import OPERATIONS
from steplens.core.errors import SteplensError
from steplens.core.recording import SUFFIX, Options
from steplens.core.units import format_time
from steplens.record._facts import launched_as
from steplens.record._launcher import end_like, launch
from steplens.record._messages import say
from steplens.views.names import printable


def record(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise SteplensError("give the job's command, as in steplens record -- python train.py")
    folder = arguments.output.expanduser()
    own = ("steps", "warmup", "rank", "shapes", "stacks", "memory")
    options = Options(str(folder.absolute()), *(getattr(arguments, name) for name in own))
    status = launch(command, options)
    # When a scheduler starts this on every node, the first speaks for all.
    if not launched_as()[0] and os.environ.get("NODE_RANK", "0") == "0" and status >= 0:
        try:
            _summarize(folder)
        except SteplensError as error:
            say(printable(str(error)))
    return end_like(status)


def _summarize(folder: Path) -> None:
    if not any(folder.glob(f"*{SUFFIX}")):
        raise SteplensError(
            "nothing was recorded. The job must run enough steps of PyTorch or JAX; if they are "
            "not found, mark them with steplens.record.Recorder"
        )
    from steplens.cli.output import print_answer
    from steplens.views.progress import progress_bar

    with progress_bar() as progress:
        request = Request(Opener(None, None, None, progress).open(folder), progress)
        answer = OPERATIONS["summary"].function(request)
    print_answer(answer, "text", None)
    facts = [part.info.metadata for part in request.dataset.parts]
    usual, profiled, export = (
        [int(each[name]) for each in facts if name in each]
        for name in ("unprofiled_step_ns", "profiled_step_ns", "export_ns")
    )
    if usual and profiled and export:
        before, during = statistics.median(usual), statistics.median(profiled)
        print(
            f"Profiler overhead {during / before - 1:+.0%}: {format_time(during)} a step, against "
            f"{format_time(before)} without it. Writing took {format_time(max(export))}."
        )
