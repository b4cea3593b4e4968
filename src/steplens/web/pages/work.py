"""The pages of operators and of kernels."""

from collections import Counter
from typing import Annotated, Literal

from steplens.analysis.modules import SEPARATOR
from steplens.analysis.short_names import is_library_frame
from steplens.api.declaration import About
from steplens.core.trees import shared_start
from steplens.core.units import SECOND, format_share
from steplens.views import figures
from steplens.web.pages import blocks
from steplens.web.pages.blocks import Block
from steplens.web.pages.scope import Scope

_MAX_POINTS = 400
_USE_COLOURS = ("#2f9e73", "#4a7fe0", "#a3abb8")


def operators(
    scope: Scope,
    by: Annotated[Literal["name", "shape", "stack"], About("What makes a row.")] = "name",
) -> list[Block]:
    """Host ops, by name, shape or stack, and a flame graph."""
    answer = scope.answer("ops", by=by)
    if not (table := scope.shown("Operators", "ops", blocks.by_name, by=by)):
        advice = "Record with ProfilerActivity.CPU to see them."
        return [blocks.empty("This run has no host ops", advice), *blocks.notes(answer.notes)]
    options = {"name": "Name", "shape": "Name and shape", "stack": "Name and stack"}
    modules = scope.shown(
        "Modules",
        "modules",
        lambda row: blocks.to_name("nn.Module: " + row["name"].split(SEPARATOR)[-1]),
    )
    return [
        blocks.choice("Group by", "by", options, by),
        *table,
        *_flames(scope),
        *modules,
        *blocks.notes(answer.notes),
    ]


def _flames(scope: Scope) -> list[Block]:
    rows = list(scope.answer("ops", by="stack").rows())
    field = "self_device_ns" if any(row["self_device_ns"] for row in rows) else "self_host_ns"
    paths = Counter[tuple[str, ...]]()
    for row in rows:
        frames = (row["stack"] or "").split(";")
        kept = [
            f.removeprefix("nn.Module: ")
            for f in frames
            if f and (f.startswith("nn.Module: ") or not is_library_frame(f))
        ]
        paths[*kept, row["name"] or ""] += row[field] or 0
    if not any(row["stack"] for row in rows) or not any(paths.values()):
        return []
    # The launcher's frames, above everything that matters, would fill the picture.
    trunk = shared_start(
        [p[:-1] for p, time in paths.items() if len(p) > 1 and 100 * time > paths.total()]
    )
    shortened = Counter[tuple[str, ...]]()
    for path, time in paths.items():
        is_on_trunk = len(path) > len(trunk) and list(path[: len(trunk)]) == trunk
        shortened["all", *(path[len(trunk) :] if is_on_trunk else path)] += time
    title = f"{'Device' if 'device' in field else 'Host'} time by stack and module"
    return [
        blocks.figure(
            title,
            figures.flame(shortened),
            hint="PyTorch's frames, and those above all else, are left out. Click a box to zoom.",
        )
    ]


def kernels(
    scope: Scope, by: Annotated[Literal["name", "op"], About("What makes a row.")] = "name"
) -> list[Block]:
    """Kernels, their use of tensor cores, and the roofline."""
    answer, roofline = scope.answer("kernels", by=by, copies=True), scope.answer("roofline")
    found = [blocks.empty("This run has no GPU kernels", "Its work is on the page of operators.")]
    if rows := list(answer.rows()):
        found = [
            *_kinds(rows),
            blocks.choice("Group by", "by", {"name": "Kernel", "op": "Kernel and op"}, by),
            *scope.shown("Kernels", "kernels", blocks.by_name, by=by, copies=True),
        ]
    rated = [row for row in roofline.rows() if row["flops"] and row["bytes"] and row["tflops"]]
    if points := rated[:_MAX_POINTS]:
        links = list(map(blocks.by_name, points))
        hint = "FLOPs and bytes are estimated from shapes."
        found += [blocks.figure("Roofline", figures.roofline_plot(points), links, hint)]
    found += scope.shown("Ops against the peaks", "roofline", blocks.by_name)
    return found + blocks.notes([*answer.notes, *roofline.notes])


def _kinds(rows: list[figures.Row]) -> list[Block]:
    time, kinds = Counter[tuple[str, bool | None]](), Counter[str]()
    for row in rows:
        time[row["kind"], row["tensor_cores"]] += row["total_ns"]
        kinds[row["kind"]] += row["total_ns"]
    names = [kind for kind, _ in kinds.most_common()]
    uses = {"On tensor cores": True, "Not on them": False, "The name does not say": None}
    series = {title: [time[kind, use] for kind in names] for title, use in uses.items()}
    share = format_share(sum(series["On tensor cores"]) / (kinds.total() or 1))
    unit = "s" if max(kinds.values()) >= SECOND else "ms"
    hint = f"{share} of this time is on tensor cores, going by the kernels' names."
    if all(use is None for _, use in time):
        series = {"Time": [kinds[kind] for kind in names]}
        hint = "Each kernel's kind is estimated."
    drawn = figures.stacked_bars(names, series, _USE_COLOURS, f"total, {unit}", unit)
    return [blocks.figure("Time by kind of kernel", drawn, hint=hint)]
