"""The commands that need the pages. Like the operations, importing this loads nothing heavy."""

from pathlib import Path
from typing import Annotated

from steplens.api.compare_commands import compare
from steplens.api.declaration import About, Answer, Opener, operation
from steplens.core.errors import SteplensError
from steplens.fs.url import Location


@operation(route=False)
def report(
    opener: Opener,
    paths: Annotated[
        list[Location], About("A run, or an old and a new one.", positional=True, metavar="PATH")
    ],
    output: Annotated[Path, About("The file to write. Default: report.html.", short="-o")] = Path(
        "report.html"
    ),
    overwrite: Annotated[bool, About("Replace an existing report.")] = False,
) -> Answer:
    """Write one HTML file to attach to a ticket, of a run or of a comparison."""
    from steplens.fs.output import Output
    from steplens.web.pages.comparison import comparison_blocks
    from steplens.web.report import is_report, pages_of, report_html

    if len(paths) > 2:
        raise SteplensError("pass one PATH, or two to compare them")
    target = Output(output.expanduser(), "a report", is_report, overwrite)
    target.check()
    if len(paths) == 2:
        answer = compare(opener, paths)
        pages, notes = {"compare": comparison_blocks(answer, "op")}, answer.notes
    else:
        dataset = opener.open(paths[0])
        pages, notes = pages_of(dataset, opener.steps), dataset.notes().worded()
    size = target.write(report_html(" → ".join(p.resolve().name for p in paths), pages))
    return Answer.of_writing(output, size, notes)
