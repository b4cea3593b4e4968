"""The operator routes. Times are inclusive, so an operator inside another counts in both."""

from collections.abc import Iterable
from typing import Any

import msgspec

from steplens.analysis.spans import call_stacks
from steplens.compat.visualdl.profile import PaddleType, Profile
from steplens.compat.visualdl.protocol import STATS_COLUMNS, UNDEFINED, Json, Query, device_columns
from steplens.compat.visualdl.totals import CallTotal, SpanCalls, operator_calls
from steplens.store.columns import Text
from steplens.store.schema import decode_args, input_shapes

_PART_BY_KEYWORD = {
    "infer_shape": "infer_shape",
    "infer_meta": "infer_shape",
    "compute": "compute",
    "node_creation": "node_creation",
}
_REST = "others"
_PARTS = (*dict.fromkeys(_PART_BY_KEYWORD.values()), _REST)
_MAX_COLUMNS = 20


def _longest_first(totals: Iterable[CallTotal], on_gpu: bool) -> list[CallTotal]:
    return sorted(totals, key=lambda total: -total.on(on_gpu).total_ns)


def _totals_with_inner_spans(profile: Profile, calls: SpanCalls, *keys: Text) -> list[CallTotal]:
    is_inner = profile.tree.is_span & (profile.tree.type != PaddleType.Operator)
    return calls.totals_with_children(profile.tree, is_inner, *keys)


def pie(profile: Profile, query: Query) -> Json:
    totals = operator_calls(profile).totals()

    def slices(on_gpu: bool) -> list[Json]:
        top = _longest_first(totals, on_gpu)[: query.topk]
        all_ns = sum(total.on(on_gpu).total_ns for total in top)
        return [total.on(on_gpu).row(total.name, query.unit, all_ns) for total in top]

    reply = {"column_name": STATS_COLUMNS, "cpu": slices(on_gpu=False)}
    return reply | {"gpu": slices(on_gpu=True)} if profile.has_gpu else reply


def pie_expand(profile: Profile, query: Query) -> Json:
    on_gpu = query.on_gpu
    count = min(query.topk or _MAX_COLUMNS, _MAX_COLUMNS)
    ranked = _longest_first(_totals_with_inner_spans(profile, operator_calls(profile)), on_gpu)
    columns = [(total.name, _time_by_part([total], on_gpu)) for total in ranked[:count]]
    if count == _MAX_COLUMNS and ranked[count:]:
        columns.append((_REST, _time_by_part(ranked[count:], on_gpu)))
    return {
        "order": _PARTS,
        "phase_type": [name for name, _ in columns],
        "data": [[query.unit(times[part]) for _, times in columns] for part in _PARTS],
    }


def _time_by_part(totals: list[CallTotal], on_gpu: bool) -> dict[str, int]:
    times = dict.fromkeys(_PARTS, 0)
    for total in totals:
        times[_REST] += total.on(on_gpu).total_ns
        for child in total.children:
            part = next((p for word, p in _PART_BY_KEYWORD.items() if word in child.name), _REST)
            times[part] += child.on(on_gpu).total_ns
            times[_REST] -= child.on(on_gpu).total_ns
    return times


def table(profile: Profile, query: Query) -> Json:
    calls = operator_calls(profile)
    has_gpu = profile.has_gpu
    shapes = [] if query.text("group_by") == "op_name" else [_shapes_of(profile, calls)]
    totals = _totals_with_inner_spans(profile, calls, *shapes)
    if query.search:
        rank = {total.name: at for at, total in enumerate(_longest_first(calls.totals(), has_gpu))}
        totals = sorted((t for t in totals if query.search in t.name), key=lambda t: rank[t.name])
    else:
        totals = _longest_first(totals, has_gpu)
    rows = []
    grand_totals = calls.grand_totals(has_gpu)
    for total in totals:
        row = total.row(query.unit, *grand_totals)
        if total.children:
            own = total.cpu.total_ns, total.gpu.total_ns
            row["children"] = [child.row(query.unit, *own) for child in total.children]
        if shapes:
            row["input_shape"] = _parse_shapes(shapes[0][total.first])
        rows.append(row)
    shape_column = ["input_shape"] if shapes else []
    columns = ["name", "calls", *shape_column, *device_columns(has_gpu)]
    return {"events": rows, "column_name": columns, "has_gpu": has_gpu}


def stack_table(profile: Profile, query: Query) -> Json:
    """Returns one operator's calls, grouped by the stack from which they were made."""
    calls = operator_calls(profile)
    has_gpu = profile.has_gpu
    calls = calls.take(calls.name.where(query.required("op_name").__eq__))
    is_split = query.text("group_by") not in ("op_name", "")
    if is_split and (wanted := query.text("input_shape")) not in ("", UNDEFINED):
        calls = calls.take(_shapes_of(profile, calls).where(lambda own: _is_shape(own, wanted)))
    stacks = _stacks(profile, calls)
    shapes = [_shapes_of(profile, calls)] if is_split else []
    totals = calls.totals_with_children(profile.tree, profile.tree.is_span, stacks, *shapes)
    rows = []
    grand_totals = calls.grand_totals(has_gpu)
    for key, total in enumerate(_longest_first(totals, has_gpu)):
        row = total.row(query.unit, *grand_totals) | {"key": str(key), "call": total.cpu.calls}
        row["call_stack"] = stack.split(";") if (stack := stacks[total.first]) else []
        row["expends"] = [
            child.cpu.row(child.name, query.unit, total.cpu.total_ns) for child in total.children
        ]
        if shapes:
            row["input_shape"] = _parse_shapes(shapes[0][total.first])
        rows.append(row)
    shape_column = ["input_shape"] if shapes else []
    columns = ["name", "calls", "call_stack", *shape_column]
    return {"column_name": columns + device_columns(has_gpu), "has_gpu": has_gpu, "data": rows}


def _is_shape(shapes: str, wanted: str) -> bool:
    """Whether `wanted` spells the shapes, as JSON or joined by commas as a browser does."""
    forms = (shapes, ",".join(_parse_shapes(shapes)))
    return wanted.replace(" ", "") in (form.replace(" ", "") for form in forms)


def _stacks(profile: Profile, calls: SpanCalls) -> Text:
    """Returns each call's stack. A recorded one wins, as Paddle's frames are only its layers."""
    tables = profile.tables
    recorded = tables.args.stack.take(tables.events.args[calls.event])
    return recorded if (recorded.codes >= 0).any() else call_stacks(tables, calls.event)


def _shapes_of(profile: Profile, calls: SpanCalls) -> Text:
    """Returns for each call a JSON list of texts such as `x:[[64, 512]]`, or null."""
    return profile.arguments(calls.event).map_text(_format_shapes)


def _parse_shapes(shapes: str | None) -> list[str]:
    return msgspec.json.decode(shapes or "[]", type=list[str])


def _format_shapes(text: str) -> str | None:
    args = decode_args(text)
    named: Any = args.get("input_shapes")
    if not isinstance(named, dict):
        # Other frameworks do not name their arguments.
        listed = input_shapes(args)
        inputs = enumerate(listed if isinstance(listed, list) else ())
        named = {position: [shape] for position, shape in inputs if shape}
    texts = [f"{argument}:{shapes}" for argument, shapes in named.items()]
    return msgspec.json.encode(texts).decode() if texts else None
