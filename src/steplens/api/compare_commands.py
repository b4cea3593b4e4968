"""The commands about two runs or more. Importing this loads nothing heavy."""

from pathlib import Path
from typing import Annotated, Literal

from steplens.api.declaration import About, Answer, Opener, operation
from steplens.core.errors import SteplensError
from steplens.fs.url import Location


@operation(default_top=6, markdown=True)
def compare(
    opener: Opener,
    paths: Annotated[
        list[Location] | None,
        About("Each a run or a baseline file.", positional=True, metavar="OLD NEW"),
    ] = None,
    old: Annotated[list[Location] | None, About("Several old runs.", metavar="PATH")] = None,
    new: Annotated[list[Location] | None, About("Several new runs.", metavar="PATH")] = None,
    by: Annotated[Literal["op", "kernel", "module", "phase"], About("What makes a row.")] = "op",
    fail_above: Annotated[
        str | None,
        About("Exit 1 on a confirmed slowdown above this, as 2% or 3ms.", metavar="LIMIT"),
    ] = None,
    fail_memory_above: Annotated[
        str | None,
        About("Exit 1 on a rise of peak memory above this, as 5% or 500MB.", metavar="LIMIT"),
    ] = None,
) -> Answer:
    """What changed between two runs, whether it is real, and the causes that add up to it."""
    from steplens.analysis.compare.rows import Row
    from steplens.api.sides import compared
    from steplens.views.compare import Report
    from steplens.views.compare_layout import ComparisonView, markdown

    sides, given = [old, new], list(paths or ())
    if len(given) != sides.count(None):
        raise SteplensError("pass OLD NEW, or for several runs a side --old PATH... --new PATH...")
    before, after = (side or [given.pop(0)] for side in sides)
    found, notes = compared(before, after, opener.open, by, fail_above, fail_memory_above)
    opener.require_rules_used()
    return Answer.of_records(
        Row,
        found.rows,
        view=lambda top: ComparisonView(Report(found, top)),
        notes=notes,
        extra={name: value for name, value in vars(found).items() if name != "rows"},
        markdown=lambda top: markdown(Report(found, top), notes),
        failed=found.failed,
        unconfirmed=found.unconfirmed,
    )


@operation(route=False)
def baseline(
    opener: Opener,
    paths: Annotated[
        list[Location], About("One or more runs of the same job.", positional=True, metavar="PATH")
    ],
    output: Annotated[Path, About("The file to write. Default: baseline.json.", short="-o")] = Path(
        "baseline.json"
    ),
    overwrite: Annotated[bool, About("Replace an existing baseline.")] = False,
) -> Answer:
    """Save a small file to commit, which compare takes in place of the runs."""
    from steplens.api.sides import save_baseline
    from steplens.core.units import plural

    if opener.rules:
        for path in paths:
            opener.open(path)
        opener.require_rules_used()
    ledger, size, notes = save_baseline(paths, opener.open, output.expanduser(), overwrite)
    runs, steps = len(ledger.runs), sum(len(run.steps_ns) for run in ledger.runs)
    words = [plural(runs, "run"), plural(steps, "step")]
    return Answer.of_writing(output, size, notes, words, {"runs": runs, "steps": steps})
