"""The operator routes. Times are inclusive, so an operator inside another counts in both."""

from collections.abc import Iterable

from steplens.analysis.stacks import stacks_of
from steplens.compat.visualdl.calls import Calls, Total, listed_shapes, operator_calls, shapes_of
from steplens.compat.visualdl.figures import TALLY_COLUMNS, Json, device_columns
from steplens.compat.visualdl.profile import Profile
from steplens.compat.visualdl.query import UNDEFINED, Query
from steplens.compat.visualdl.tree import Type
from steplens.store.columns import Text

_PART_SIGNS = {
    "infer_shape": "infer_shape",
    "infer_meta": "infer_shape",
    "compute": "compute",
    "node_creation": "node_creation",
}
_REST = "others"
_PARTS = (*dict.fromkeys(_PART_SIGNS.values()), _REST)
_MAX_COLUMNS = 20


def _ranked(totals: Iterable[Total], on_gpu: bool) -> list[Total]:
    return sorted(totals, key=lambda total: -total.on(on_gpu).total_ns)


def _with_inner_parts(profile: Profile, calls: Calls, *keys: Text) -> list[Total]:
    tree = profile.tree
    return calls.totals_with_parts(tree, tree.is_span & (tree.type != Type.Operator), *keys)


def pie(profile: Profile, query: Query) -> Json:
    totals = operator_calls(profile).totals()

    def slices(on_gpu: bool) -> list[Json]:
        top = _ranked(totals, on_gpu)[: query.topk]
        whole_ns = sum(total.on(on_gpu).total_ns for total in top)
        return [total.on(on_gpu).row(total.name, query.unit, whole_ns) for total in top]

    reply = {"column_name": TALLY_COLUMNS, "cpu": slices(on_gpu=False)}
    return reply | {"gpu": slices(on_gpu=True)} if profile.has_gpu else reply


def pie_expand(profile: Profile, query: Query) -> Json:
    on_gpu = query.on_gpu
    count = min(query.topk or _MAX_COLUMNS, _MAX_COLUMNS)
    ranked = _ranked(_with_inner_parts(profile, operator_calls(profile)), on_gpu)
    columns = [(total.name, _time_by_part([total], on_gpu)) for total in ranked[:count]]
    if count == _MAX_COLUMNS and ranked[count:]:
        columns.append((_REST, _time_by_part(ranked[count:], on_gpu)))
    return {
        "order": _PARTS,
        "phase_type": [name for name, _ in columns],
        "data": [[query.unit(times[part]) for _, times in columns] for part in _PARTS],
    }


def _time_by_part(totals: list[Total], on_gpu: bool) -> dict[str, int]:
    times = dict.fromkeys(_PARTS, 0)
    for total in totals:
        times[_REST] += total.on(on_gpu).total_ns
        for child in total.parts:
            part = next((part for sign, part in _PART_SIGNS.items() if sign in child.name), _REST)
            times[part] += child.on(on_gpu).total_ns
            times[_REST] -= child.on(on_gpu).total_ns
    return times


def table(profile: Profile, query: Query) -> Json:
    calls = operator_calls(profile)
    has_gpu = profile.has_gpu
    unit = query.unit
    shapes = [] if query.text("group_by") == "op_name" else [shapes_of(profile, calls)]
    totals = _with_inner_parts(profile, calls, *shapes)
    if query.search:
        rank = {total.name: at for at, total in enumerate(_ranked(calls.totals(), has_gpu))}
        totals = sorted((t for t in totals if query.search in t.name), key=lambda t: rank[t.name])
    else:
        totals = _ranked(totals, has_gpu)
    rows = []
    wholes = calls.wholes(has_gpu)
    for total in totals:
        row = total.row(unit, *wholes)
        if total.parts:
            own = total.cpu.total_ns, total.gpu.total_ns
            row["children"] = [part.row(unit, *own) for part in total.parts]
        if shapes:
            row["input_shape"] = listed_shapes(shapes[0][total.first])
        rows.append(row)
    columns = ["name", "calls", *["input_shape"] * len(shapes), *device_columns(has_gpu)]
    return {"events": rows, "column_name": columns, "has_gpu": has_gpu}


def stack_table(profile: Profile, query: Query) -> Json:
    """One operator's calls, by where they were made."""
    calls = operator_calls(profile)
    has_gpu = profile.has_gpu
    unit = query.unit
    calls = calls.take(calls.name.where(query.required("op_name").__eq__))
    is_split = query.text("group_by") not in ("op_name", "")
    if is_split and (wanted := query.text("input_shape")) not in ("", UNDEFINED):
        calls = calls.take(shapes_of(profile, calls).where(lambda own: _is_shape(own, wanted)))
    stacks = _stacks(profile, calls)
    shapes = [shapes_of(profile, calls)] if is_split else []
    totals = calls.totals_with_parts(profile.tree, profile.tree.is_span, stacks, *shapes)
    rows = []
    wholes = calls.wholes(has_gpu)
    for key, total in enumerate(_ranked(totals, has_gpu)):
        stack = stacks[total.first]
        row = total.row(unit, *wholes) | {"key": str(key), "call": total.cpu.calls}
        row["call_stack"] = stack.split(";") if stack else []
        row["expends"] = [part.cpu.row(part.name, unit, total.cpu.total_ns) for part in total.parts]
        if shapes:
            row["input_shape"] = listed_shapes(shapes[0][total.first])
        rows.append(row)
    columns = ["name", "calls", "call_stack", *["input_shape"] * len(shapes)]
    return {"column_name": columns + device_columns(has_gpu), "has_gpu": has_gpu, "data": rows}


def _is_shape(shapes: str, wanted: str) -> bool:
    """As a JSON list, or joined by commas as a browser would. Spaces do not matter."""
    forms = (shapes, ",".join(listed_shapes(shapes)))
    return wanted.replace(" ", "") in (form.replace(" ", "") for form in forms)


def _stacks(profile: Profile, calls: Calls) -> Text:
    """Paddle's frames are only its layers, so a recorded stack says more."""
    tables = profile.tables
    recorded = tables.args.stack.take(tables.events.args[calls.event])
    return recorded if (recorded.codes >= 0).any() else stacks_of(tables, calls.event)
