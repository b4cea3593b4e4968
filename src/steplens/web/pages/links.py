"""Where rows, points and findings lead. A link is what to change in the page's address."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from steplens.analysis.event_query import query_text
from steplens.core.numbers import format_numbers
from steplens.views.blocks import Row
from steplens.views.kernels import NO_OP_IN_GRAPH

Link = Mapping[str, object]
Linker = Callable[[Any], Link | None]


def events(**query: str | None) -> Link:
    """To the events of an `EventQuery`, on the timeline."""
    return {"page": "timeline", "of": query_text(**query)}


def evidence(title: str, rank: int, capture: int, rows: Iterable[int]) -> Link:
    return events(finding=title, events=f"{rank}:{capture}:{','.join(map(str, rows))}")


def event(rank: object, capture: object, row: object) -> Link:
    return {"page": "timeline", "event": f"{rank}:{capture}:{row}"}


def step(row: Row) -> Link:
    where = f"{row['rank']}:{row['capture']}:{row['start_ns']}:{row['duration_ns']}"
    return {"page": "timeline", "show": where}


def rank(row: Row) -> Link:
    return {"page": "timeline", "show": f"{row['rank']}:0"}


def op(row: Row) -> Link | None:
    """A row of `ops`, with whichever keys it was grouped by."""
    keys = {key: row[key] for key in ("shapes", "dtypes", "stack") if key in row}
    return events(op=row["name"], **keys) if row["name"] else None


def kernel(row: Row, is_split: bool) -> Link:
    """`is_split` says that its name has a row for each kind, as XLA reuses names."""
    return events(kernel=row["name"], **({"family": row["kind"]} if is_split else {}))


def kernel_of_op(row: Row) -> Link:
    launcher = None if row["op"] == NO_OP_IN_GRAPH else row["op"]
    return events(kernel=row["name"], launched_by=launcher, family=row["kind"])


def rated(row: Row) -> Link:
    keys = ("shapes", "precision", "step_kind")
    return events(rated=row["name"], **{key: row[key] for key in keys})


def region(row: Row) -> Link:
    return events(region=row["path"])


def module(row: Row) -> Link:
    return events(module=row["name"])


def collective(row: Row) -> Link:
    """A line that stands for several groups leads to the operation in any group."""
    if row.get("count", 1) > 1:
        return events(collective=row["operation"])
    ranks = format_numbers(row["ranks"] or ()) or None
    return events(collective=row["operation"], group=row["group"], ranks=ranks)


def allocating_op(name: str | None) -> Link | None:
    return events(op=name) if name else None
