"""The analyses of one run. Each is imported when it runs, which keeps `--help` quick."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from steplens.api.declaration import About, Answer, Request, operation

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from rich.console import RenderableType

    from steplens.analysis.result import Result
    from steplens.core.notes import Notes


def _tabular(request: Request, result: "Result", view: Callable[..., "RenderableType"]) -> Answer:
    rows, notes = result.rows, request.notes(result.notes)
    return Answer(rows.columns, lambda: rows.iter_rows(named=True), partial(view, rows), notes)


def _summed(request: Request, result: "Result", view: Callable[..., "RenderableType"]) -> Answer:
    """Says so of several ranks, whose sums may be far longer than the run."""
    from rich.console import Group
    from rich.text import Text

    answer, ranks = _tabular(request, result, view), len(request.dataset.ranks)
    if ranks == 1 or result.rows.is_empty():
        return answer
    remark = Text(f"Summed over {ranks:,} ranks.", style="dim")
    return replace(answer, view=lambda top: Group(answer.view(top), remark))


def _of_records(
    request: Request,
    record: type["DataclassInstance"],
    records: Sequence[object],
    notes: "Notes",
    view: Callable[[int], "RenderableType"],
) -> Answer:
    return Answer.of_records(record, records, view, request.notes(notes.templates()))


@operation()
def summary(request: Request) -> Answer:
    """Where a typical step goes, on each rank. `steplens PATH` does the same."""
    from steplens.analysis.summary import summarize
    from steplens.views.summary import SCREEN_ROWS, SummaryView

    overview = summarize(request.dataset)
    rows = [row.flat() for row in overview.ranks]
    return Answer(
        columns=list(rows[0]),
        rows=lambda: rows,
        view=lambda top: SummaryView(overview, top),
        usual_top=SCREEN_ROWS,
        notes=request.notes(overview.notes),
        rows_key="ranks",
        extra={
            "typical": overview.typical,
            "kinds": overview.kinds,
            "top": overview.top,
            "findings": overview.findings,
        },
    )


@operation(default_top=5)
def diagnose(request: Request) -> Answer:
    """What costs the most, the evidence, the fix, and how much time the fix would win."""
    from steplens.analysis.diagnose import diagnose
    from steplens.analysis.findings import Finding
    from steplens.views.findings import findings_view

    found = diagnose(request.dataset)
    answer = _of_records(
        request, Finding, found.findings, found.notes, partial(findings_view, found)
    )
    return replace(answer, rows_key="findings", extra={"step_ns": found.step_ns})


@operation(default_top=20)
def path(
    request: Request,
    by: Annotated[Literal["op", "kernel", "kind", "rank"], About("What makes a row.")] = "op",
    what_if: Annotated[
        str | None,
        About("Replay with this op, kernel, module or kind made free, or faster by --speedup."),
    ] = None,
    speedup: Annotated[float | None, About("2 for twice as fast. Default: free.")] = None,
) -> Answer:
    """The critical path of a step, and what the step would be if some work were faster."""
    from steplens.analysis.path import PathRow, path
    from steplens.views.path import path_view

    found = path(request.dataset, by, what_if, speedup)
    view = partial(path_view, found, what_if, speedup)
    extra = {"step_ns": found.step_ns, "replayed_ns": found.replayed_ns, "steps": found.steps}
    return replace(_of_records(request, PathRow, found.rows, found.notes, view), extra=extra)


@operation(default_top=20)
def idle(request: Request) -> Answer:
    """Why each device stands idle: input, launching, syncs, other streams or host pauses."""
    from steplens.analysis.idle import Idle, idle
    from steplens.views.path import idle_view

    rows, notes = idle(request.dataset)
    return _of_records(request, Idle, rows, notes, partial(idle_view, rows))


@operation(default_top=20)
def comm(
    request: Request,
    by: Annotated[
        Literal["operation", "size", "group"], About("What makes a row of each group.")
    ] = "operation",
) -> Answer:
    """Collectives by process group: bytes, waiting against transfer, and bandwidth."""
    from steplens.analysis.distributed.comm import Traffic, comm
    from steplens.views.distributed import comm_view

    rows, notes = comm(request.dataset, by)
    return _of_records(request, Traffic, rows, notes, partial(comm_view, rows))


@operation(default_top=16)
def ranks(request: Request) -> Answer:
    """Which rank holds the others up, and why; each rank's waiting and clock offset."""
    from steplens.analysis.ranks import RankRow, ranks
    from steplens.views.distributed import ranks_view

    found = ranks(request.dataset)
    answer = _of_records(request, RankRow, found.rows, found.notes, partial(ranks_view, found))
    return replace(answer, extra={"stragglers": found.stragglers})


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

    return _summed(request, ops(request.dataset, by), ops_view)


@operation(default_top=20)
def kernels(
    request: Request,
    by: Annotated[Literal["name", "op"], About("A row per kernel, or per kernel and op.")] = "name",
    copies: Annotated[bool, About("List copies and memsets too.")] = False,
) -> Answer:
    """Kernels, with kind, tensor-core use (TC), occupancy and launching op."""
    from steplens.analysis.kernels import kernels
    from steplens.views.results import kernels_view

    return _summed(request, kernels(request.dataset, by, copies), kernels_view)


@operation(default_top=30)
def modules(
    request: Request,
    by: Annotated[Literal["instance", "type"], About("What makes a row.")] = "instance",
) -> Answer:
    """Forward and backward time of each nn.Module."""
    from steplens.analysis.modules import modules
    from steplens.views.results import modules_view

    return _summed(request, modules(request.dataset, by), modules_view)


@operation(default_top=20)
def roofline(
    request: Request,
    device: Annotated[str | None, About("A name such as h100, or a TOML spec file.")] = None,
) -> Answer:
    """FLOPs and bytes of each op against the device's peaks, and the step's FLOP utilisation."""
    from steplens.analysis.roofline import roofline
    from steplens.devices.catalogue import choose
    from steplens.views.roofline import roofline_view

    result = roofline(
        request.dataset, choose(device, or_file=not request.budget) if device else None
    )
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

    limits = (request.budget.rows + 1, request.budget.seconds) if request.budget else (None, None)
    return _tabular(request, sql(request.dataset, query, *limits), sql_view)
