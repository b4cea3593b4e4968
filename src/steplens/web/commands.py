"""The `report` command."""

from pathlib import Path
from typing import Annotated

from steplens.api.commands import compare
from steplens.api.operation import Option, RunOpener, operation
from steplens.core.errors import SteplensError
from steplens.fs.url import Location
from steplens.views.result import Result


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
    from steplens.web.pages.run import comparison_page
    from steplens.web.report import is_report, report_html, report_pages

    if len(paths) > 2:
        raise SteplensError("pass one PATH, or two to compare them")
    target = OutputPath(output.expanduser(), "a report", is_report, overwrite)
    target.check()
    if len(paths) == 2:
        result = compare(opener, paths)
        pages = {"compare": comparison_page(result, "op")}
        notes = result.notes
    else:
        dataset = opener.open(paths[0])
        pages = report_pages(dataset, opener.steps)
        notes = dataset.notes().formatted()
    size = target.write(report_html(" → ".join(p.resolve().name for p in paths), pages))
    return Result.of_file(output, size, notes)
