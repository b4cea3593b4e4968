"""The `compare`, `baseline` and `export` commands."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from steplens.api.analyses import BY
from steplens.api.operation import Option, RunContext, RunOpener, operation
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.core.units import plural
from steplens.fs.url import Location
from steplens.views.result import Result

if TYPE_CHECKING:
    from steplens.analysis.compare.comparison import ProfileDiff

DEFAULT_CAUSES = 6


@operation(default_top=DEFAULT_CAUSES, markdown=True)
def compare(
    opener: RunOpener,
    paths: Annotated[
        list[Location] | None,
        Option(
            "Each a run or a baseline file.", positional=True, metavar="OLD NEW", omit=("route",)
        ),
    ] = None,
    old: Annotated[list[Location] | None, Option("Several old runs.", metavar="PATH")] = None,
    new: Annotated[list[Location] | None, Option("Several new runs.", metavar="PATH")] = None,
    by: Annotated[Literal["op", "kernel", "module", "phase"], BY] = "op",
    fail_above: Annotated[
        str | None,
        Option("Exit 1 on a confirmed slowdown above this, as 2% or 3ms.", metavar="LIMIT"),
    ] = None,
    fail_memory_above: Annotated[
        str | None,
        Option("Exit 1 on a rise of peak memory above this, as 5% or 500MB.", metavar="LIMIT"),
    ] = None,
) -> Result:
    """What changed between two runs, whether it is real, and the causes that add up to it."""
    from steplens.api.step_profiles import compare_runs

    positional = list(paths or ())
    if len(positional) != [old, new].count(None):
        raise SteplensError("pass OLD NEW, or for several runs a side --old PATH... --new PATH...")
    old = old or [positional.pop(0)]
    new = new or [positional.pop(0)]
    difference, notes = compare_runs(old, new, opener.open, by, fail_above, fail_memory_above)
    opener.require_rules_used()
    return comparison_result(difference, notes)


def comparison_result(difference: "ProfileDiff", notes: tuple[Note, ...]) -> Result:
    from steplens.analysis.compare.attribution import ChangeRow
    from steplens.views.compare import comparison_blocks, comparison_markdown

    return Result.of_records(
        ChangeRow,
        difference.rows,
        partial(comparison_blocks, difference),
        notes,
        scalars={name: value for name, value in vars(difference).items() if name != "rows"},
        markdown=partial(comparison_markdown, difference, notes),
        failed=difference.failed,
        unconfirmed=difference.unconfirmed,
    )


@operation(route=False)
def baseline(
    opener: RunOpener,
    paths: Annotated[
        list[Location], Option("One or more runs of the same job.", positional=True, metavar="PATH")
    ],
    output: Annotated[
        Path, Option("The file to write. Default: baseline.json.", short="-o")
    ] = Path("baseline.json"),
    overwrite: Annotated[bool, Option("Replace an existing baseline.")] = False,
) -> Result:
    """Save a small file to commit, which compare takes in place of the runs."""
    from steplens.api.step_profiles import save_baseline

    if opener.rules:
        for path in paths:
            opener.open(path)
        opener.require_rules_used()
    profile, size, notes = save_baseline(paths, opener.open, output.expanduser(), overwrite)
    runs = len(profile.runs)
    steps = sum(len(run.steps_ns) for run in profile.runs)
    phrases = [plural(runs, "run"), plural(steps, "step")]
    return Result.of_file(output, size, notes, phrases, runs=runs, steps=steps)


@operation(route=False)
def export(
    run: RunContext,
    output: Annotated[Path, Option("A .json or .json.gz file, or a new folder.", short="-o")],
    format: Annotated[Literal["chrome", "run"] | None, Option("Default: by the name.")] = None,
    time: Annotated[str | None, Option("Keep this stretch of the run, as 10ms-20ms.")] = None,
    overwrite: Annotated[bool, Option("Replace an earlier export.")] = False,
) -> Result:
    """Write Chrome JSON for Perfetto, or a saved run; whole, or cut by rank, step or time."""
    from steplens.export.run import export

    path = output.expanduser()
    written, chosen = export(run.dataset, path, format, time, overwrite, run.progress)
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files)
    what = "a saved run (a folder)" if chosen == "run" else "Chrome JSON for Perfetto"
    notes = run.dataset.notes().formatted()
    return Result.of_file(output, size, notes, [what], format=chosen, captures=len(written.parts))
