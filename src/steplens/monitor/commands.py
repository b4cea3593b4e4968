"""The `watch` command, which follows a monitored job."""

from functools import partial
from pathlib import Path
from typing import Annotated

from steplens.api.operation import Option, operation
from steplens.core.monitoring import DEFAULT_FOLDER
from steplens.core.notes import format_list
from steplens.core.progress import Progress
from steplens.views.result import LiveActions, Result

_SCALARS = "state step step_ns usual_ns slowdown slow_rank trouble captures incidents"


@operation(default_top=8)
def watch(
    progress: Progress,
    path: Annotated[
        Path | None,
        Option(
            f"The monitor's folder. Default: the newest job's, in {DEFAULT_FOLDER} or beside it.",
            positional=True,
        ),
    ] = None,
    once: Annotated[bool, Option("Print the state and end, as in a pipe.")] = False,
    capture: Annotated[bool, Option("Have all ranks record their next steps.")] = False,
    check: Annotated[bool, Option("Print once, and exit 1 if the job is slow or stopped.")] = False,
) -> Result:
    """Follow a monitored job: its step time, the slow rank, a hang, and its captures."""
    from steplens.monitor.job import LiveRank, jobs_beside, read_job, request_capture
    from steplens.monitor.view import job_blocks

    others = []
    if path is None:
        jobs = jobs_beside(Path(DEFAULT_FOLDER))
        path = jobs[0][0] if jobs else Path(DEFAULT_FOLDER)
        others = [str(folder) for folder, is_running in jobs[1:] if is_running]
    if capture:
        request_capture(path.expanduser())
    job = read_job(path.expanduser())
    job.notes.warn(
        "other_jobs",
        f"{{n}} more {{job runs|jobs run}} here; to watch one, name its folder: "
        f"{format_list(others)}",
        len(others),
    )
    refresh = partial(watch, progress, path)
    actions = LiveActions(refresh, {"capture": partial(refresh, capture=True)})
    return Result.of_records(
        LiveRank,
        job.rows,
        blocks=partial(job_blocks, job),
        notes=job.notes.formatted(),
        scalars={name: getattr(job, name) for name in _SCALARS.split()},
        failed=check and job.state not in ("starting", "healthy", "evaluating", "finished"),
        live=None if once or check else actions,
    )
