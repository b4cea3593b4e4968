"""The `report` command."""

from pathlib import Path
from typing import Annotated

from steplens.api.commands import compare
from steplens.api.operation import Option, RunOpener, operation
from steplens.core.errors import SteplensError
from steplens.fs.url import Location
from steplens.views.result import Result

_MAX_CACHED_RESULTS = 32


@operation(route=False)
def report(
    opener: RunOpener,
    paths: Annotated[
        list[Location], Option("A run, or an old and a new one.", positional=True, metavar="PATH")
    ],
    output: Annotated[Path, Option("The file to write. Default: report.html.", short="-o")] = Path(
        "report.html"
    ),
    overwrite: Annotated[bool, Option("Replace an existing report.")] = False,
) -> Result:
    """Write one HTML file to attach to a ticket, of a run or of a comparison."""
    from steplens.fs.output import OutputPath
    from steplens.ingest.library import ResultCache
    from steplens.web.pages.compare import comparison_page
    from steplens.web.report import comparison_report, is_report, run_report
    from steplens.web.results import ServedRun

    if len(paths) > 2:
        raise SteplensError("pass one PATH, or two to compare them")
    target = OutputPath(output.expanduser(), "a report", is_report, overwrite)
    target.check()
    title = " → ".join(path.resolve().name for path in paths)
    if len(paths) == 2:
        result = compare(opener, paths)
        runs = {
            side: opener.opened[path].select(opener.rank, opener.steps)
            for side, path in zip(("Old", "New"), paths, strict=True)
            if path in opener.opened
        }
        content = comparison_report(title, comparison_page(result, "op"), runs)
        notes = result.notes
    else:
        dataset = opener.open(paths[0])
        cache = ResultCache(_MAX_CACHED_RESULTS)
        content = run_report(
            title, ServedRun(".", dataset.with_cached_tables(), cache, steps=opener.steps)
        )
        notes = dataset.notes().formatted()
    return Result.of_file(output, target.write(content), notes)
