"""The operations. Each imports its analysis when it runs, which keeps `--help` quick."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from steplens.api.declaration import OPERATIONS, About, Answer, Request, operation

if TYPE_CHECKING:
    from rich.console import RenderableType

    from steplens.analysis.result import Result

__all__ = ["OPERATIONS"]


def _tabular(request: Request, result: "Result", view: Callable[..., "RenderableType"]) -> Answer:
    rows, notes = result.rows, request.notes(result.notes)
    return Answer(rows.columns, lambda: rows.iter_rows(named=True), partial(view, rows), notes)


@operation()
def summary(request: Request) -> Answer:
    """Where a typical step goes, on each rank. `steplens PATH` does the same."""
    from steplens.analysis.summary import summarize
    from steplens.views.summary import SummaryView

    overview = summarize(request.dataset)
    rows = [row.flat() for row in overview.ranks]
    return Answer(
        columns=list(rows[0]),
        rows=lambda: rows,
        view=lambda _: SummaryView(overview),
        notes=request.notes(),
        rows_key="ranks",
        extra={"top": overview.top},
    )


@operation(default_top=40)
def steps(
    request: Request,
    phases: Annotated[bool, About("Show the split by phase. JSON and CSV have both.")] = False,
) -> Answer:
    """Each step, split into compute, exposed communication, copies and idle, or by phase."""
    from steplens.analysis.steps import steps
    from steplens.views.results import steps_view

    return _tabular(request, steps(request.dataset), partial(steps_view, by_phase=phases))


@operation(default_top=20)
def ops(
    request: Request,
    by: Annotated[Literal["name", "shape", "stack"], About("What makes a row.")] = "name",
) -> Answer:
    """Host ops and annotations, with host, self and device time."""
    from steplens.analysis.ops import ops
    from steplens.views.results import ops_view

    return _tabular(request, ops(request.dataset, by), ops_view)


@operation(default_top=20)
def kernels(
    request: Request,
    by: Annotated[Literal["name", "op"], About("A row per kernel, or per kernel and op.")] = "name",
    copies: Annotated[bool, About("List copies and memsets too.")] = False,
) -> Answer:
    """Kernels, with kind, tensor-core use (TC), occupancy and launching op."""
    from steplens.analysis.kernels import kernels
    from steplens.views.results import kernels_view

    return _tabular(request, kernels(request.dataset, by, copies), kernels_view)


@operation(default_top=30)
def modules(
    request: Request,
    by: Annotated[Literal["instance", "type"], About("What makes a row.")] = "instance",
) -> Answer:
    """Forward and backward time of each nn.Module."""
    from steplens.analysis.modules import modules
    from steplens.views.results import modules_view

    return _tabular(request, modules(request.dataset, by), modules_view)


@operation(default_top=20)
def roofline(
    request: Request,
    device: Annotated[str | None, About("A name such as h100, or a TOML spec file.")] = None,
) -> Answer:
    """FLOPs and bytes of each op against the device's peaks, and the step's FLOP utilisation."""
    from steplens.analysis.roofline import roofline
    from steplens.devices.catalogue import choose
    from steplens.views.roofline import roofline_view

    result = roofline(request.dataset, choose(device) if device else None)
    assert result.ranks is not None
    answer = _tabular(request, result, partial(roofline_view, result.ranks))
    return replace(answer, extra={"ranks": result.ranks.to_dicts()})


@operation(default_top=10)
def memory(request: Request) -> Answer:
    """Peak memory, its growth per step, and what was alive at the peak."""
    from steplens.analysis.memory import memory
    from steplens.views.memory import memory_view

    return _tabular(request, memory(request.dataset), memory_view)


@operation(default_top=40)
def sql(
    request: Request,
    query: Annotated[str, About("One DuckDB query; try 'SHOW TABLES'.", positional=True)],
) -> Answer:
    """Read-only SQL over the run's tables."""
    from steplens.analysis.sql import sql
    from steplens.views.results import sql_view

    return _tabular(request, sql(request.dataset, query), sql_view)


@operation()
def export(
    request: Request,
    output: Annotated[Path, About("A .json or .json.gz file, or a new folder.", short="-o")],
    format: Annotated[Literal["chrome", "run"] | None, About("Default: by the name.")] = None,
    time: Annotated[str | None, About("Keep this stretch of the run, as 10ms-20ms.")] = None,
    overwrite: Annotated[bool, About("Replace an existing output.")] = False,
) -> Answer:
    """Write Chrome JSON for Perfetto, or a saved run; whole, or cut by rank, step or time."""
    from rich.text import Text

    from steplens.core.units import format_bytes
    from steplens.run.exporting import export
    from steplens.views.names import printable

    path = output.expanduser()
    written, chosen = export(request.dataset, path, format, time, overwrite, request.progress)
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files)
    name = printable(str(output))
    row = {"output": name, "format": chosen, "captures": len(written.parts), "bytes": size}
    what = "a saved run (a folder)" if chosen == "run" else "Chrome JSON for Perfetto"
    message = Text(f"Wrote {name}: {what}, {format_bytes(size)}.")
    return Answer(list(row), lambda: [row], lambda _: message, request.notes())
