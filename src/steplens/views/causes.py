"""What happened to one row of a comparison, in a few words."""

import re

from steplens.analysis.compare.rows import SYNC, Row
from steplens.analysis.step_profile.model import WORK, Part
from steplens.core.trees import shared_start
from steplens.views.names import shortened

_LONGEST_NAME = 40
_AWAITED = {"input": "for input", "host": "for the host", "late_rank": "for a late rank"}
_NOUNS = {"copy": "copy", "communication": "collective"}


def story(row: Row) -> str:
    if row.part is None:
        return f"most in {row.op}: {row.change.replace('_', ' ')}"
    what, detail = _happened(row)
    facts = [what, *[f"by {row.op}"] * (row.op not in (None, row.name) and row.part in WORK)]
    if row.module:
        facts += [f"in {'/'.join(row.module.split('/')[-2:])}"]
    elif row.caller and row.caller != row.name:
        facts += [f"under {row.caller}"]
    return ", ".join(facts) + (f": {detail}" if detail else "")


def before_and_after(old: str, new: str) -> str:
    return old if old == new else f"{old} → {new}"


def counts(old: float | None, new: float | None) -> str:
    return before_and_after(_count(old), _count(new))


def _count(calls: float | None) -> str:
    return f"{calls or 0:,.1f}".removesuffix(".0")


def _happened(row: Row) -> tuple[str, str | None]:
    """What kind of change it is, and the names or shapes behind that."""
    calls, on_host = counts(row.old_calls, row.new_calls), " on the host" * (row.part == Part.HOST)
    match row.change:
        case "new" | "gone":
            is_new = row.change == "new"
            kernel, count = (
                (row.new_kernel, row.new_calls) if is_new else (row.old_kernel, row.old_calls)
            )
            noun = _NOUNS.get(row.part or "", "kernel" if kernel else "op")
            told = (f"new {noun}" if is_new else f"{noun} gone") + on_host
            if count and not (row.old_calls and row.new_calls):
                told += f", {_count(count)} a step"
            return told, None if kernel == row.name else kernel
        case "more_calls" | "fewer_calls":
            return f"{row.change.replace('_', ' ')}{on_host}, {calls}", None
        case "other_shapes":
            return "other shapes", _inputs(row.old_shapes or "", row.new_shapes or "")
        case "other_kernel" if (
            row.old_kernel and row.new_kernel and row.old_kernel != row.new_kernel
        ):
            return "another kernel", _kernels(row.old_kernel, row.new_kernel)
        case "other_kernel":
            return "done by other ops", None
        case "slower" | "faster":
            return f"same work but {row.change}", None
    waiting = "waiting" if row.delta_ns > 0 else "less waiting"
    if row.part == SYNC:
        return f"{waiting} after this sync, {calls} a step", None
    if row.part in WORK:
        return f"{waiting}: {'less' if row.delta_ns > 0 else 'more'} of it is hidden", None
    return f"{waiting} {_AWAITED.get(row.part or '', 'between kernels')}", None


def _inputs(old: str, new: str) -> str:
    """Without those that are alike."""
    before, after = old.split(), new.split()
    if len(before) == len(after):
        pairs = [pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]][:2]
        before, after = [a for a, _ in pairs], [b for _, b in pairs]
    return f"{_brief(' '.join(before))} → {_brief(' '.join(after))}"


def _kernels(old: str, new: str) -> str:
    """Long names often differ only far inside."""
    shared = re.sub(r"[^_<]*$", "", "".join(shared_start([old, new])))
    if max(len(old), len(new)) > _LONGEST_NAME and len(shared) > _LONGEST_NAME // 2:
        old, new = (f"{shared[:12]}…{name[len(shared) :]}" for name in (old, new))
    return f"{_brief(old)} → {_brief(new)}"


def _brief(name: str) -> str:
    return shortened(name, _LONGEST_NAME)
