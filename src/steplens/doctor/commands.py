"""The `doctor` command."""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

from steplens.api.operation import Option, operation
from steplens.core.errors import SteplensError, require_choice
from steplens.core.progress import Progress
from steplens.views.result import Result

if TYPE_CHECKING:
    from steplens.doctor.supervisor import Examination

_MAX_RANKS = 256
_MIN_TIMEOUT_SECONDS = 3


@operation()
def doctor(
    progress: Progress,
    output: Annotated[
        Path | None, Option("Also write the report here, as JSON.", short="-o", metavar="FILE")
    ] = None,
    ranks: Annotated[
        int, Option("Without a launcher, start this many, one for each GPU.", metavar="N")
    ] = 1,
    folder: Annotated[
        Path, Option("A folder that all ranks should share. Default: this one.", metavar="DIR")
    ] = Path(),
    only: Annotated[
        list[str] | None, Option("Only these checks, as links or rates,devices.", metavar="LIST")
    ] = None,
    framework: Annotated[
        Literal["torch", "jax"] | None, Option("Default: PyTorch, if it is installed.")
    ] = None,
    device: Annotated[
        Literal["cpu", "tpu"] | None, Option("Default: the GPU, if there is one.")
    ] = None,
    timeout: Annotated[float, Option("Give up after this. Default: 55.", metavar="SECONDS")] = 55,
    overwrite: Annotated[bool, Option("Replace an earlier report.")] = False,
) -> Result:
    """Check that recording, monitoring and sharding work here, and find a slow GPU or link."""
    from steplens.core.launchers import find_launch
    from steplens.doctor.results import CheckResult, doctor_blocks
    from steplens.doctor.supervisor import examine
    from steplens.fs.output import OutputPath
    from steplens.views.serialization import json_chunks

    checks = _chosen_checks(only)
    if not 1 <= ranks <= _MAX_RANKS:
        raise SteplensError(f"--ranks is {ranks}; give a number from 1 to {_MAX_RANKS}")
    if not _MIN_TIMEOUT_SECONDS <= timeout < 1e6:
        raise SteplensError(f"--timeout is {timeout:g}; give {_MIN_TIMEOUT_SECONDS} s or more")
    launch = find_launch()
    is_launched = bool(launch and (launch.world_size or 1) > 1)
    if launch and is_launched and ranks > 1:
        raise SteplensError(f"{launch.launcher} has started the ranks already; drop --ranks")
    is_first = not (launch and is_launched and launch.rank)
    target = None
    if output and is_first:
        target = OutputPath(output.expanduser(), "a doctor's report", _is_report, overwrite)
        target.check()
    name = _installed_framework(framework)
    found = examine(name, device, checks, ranks, folder.expanduser(), timeout, progress)
    if not is_first:
        _leave_report_to_rank_0(found)
    # Importing it by name would tie this package to all that `steplens` exports.
    version = sys.modules["steplens"].__version__
    result = Result.of_records(
        CheckResult,
        found.results,
        partial(doctor_blocks, found.results),
        scalars={"steplens_version": version, "settings": found.settings},
        failed=any(each.status == "failed" for each in found.results),
    )
    if target:
        target.write(b"".join(json_chunks(result)))
    return result


def _leave_report_to_rank_0(found: "Examination") -> NoReturn:
    """Ends with status 0, since a launcher would answer a failure by ending rank 0 too.

    What stopped this rank goes to stderr, as rank 0 cannot have heard of it.
    """
    from steplens.core.launchers import launcher_rank
    from steplens.record.environment import log
    from steplens.views.text import printable

    if not found.is_complete:
        last = [each for each in found.results if each.status == "failed"][-1]
        log(printable(f"rank {launcher_rank()[0]}, {last.check}: {last.message}"))
    raise SystemExit(0)


def _chosen_checks(only: list[str] | None) -> list[str]:
    from steplens.doctor.results import OPTIONAL_CHECKS, SETUP_CHECKS

    known = (*SETUP_CHECKS, *OPTIONAL_CHECKS)
    named = {require_choice(name.strip(), known) for text in only or () for name in text.split(",")}
    return [name for name in known if not named or name in named or name in SETUP_CHECKS]


def _installed_framework(wanted: str | None) -> str:
    from importlib.util import find_spec

    for name in [wanted] if wanted else ["torch", "jax"]:
        if find_spec(name):
            return name
    raise SteplensError(
        f"{wanted or 'torch or jax'} is not installed; run steplens doctor where the job runs"
    )


def _is_report(path: Path) -> bool:
    import json

    with suppress(OSError, ValueError, TypeError, RecursionError), path.open("rb") as file:
        return {"steplens_version", "settings", "rows"} <= set(json.loads(file.read(1 << 24)))
    return False
