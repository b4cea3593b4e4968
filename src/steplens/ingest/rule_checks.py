"""Checks that the user's step marker and kernel rules had an effect on a run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.readers.rules import KernelRule, Rules
from steplens.readers.steps.resolve import NO_SUCH_MARKER
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import Kind

_UNMATCHED = "rule_unmatched"
_NOT_APPLIED = "rule_not_applied"


def check_rules(dataset: Dataset, rules: Rules, has_all_ranks: bool = True) -> Dataset:
    """Adds a note for each rule that matches no kernel of any rank, or that cannot be applied.

    Raises if no rank has the step marker: that is a mistake, so other steps must give no figures.
    """
    misses = [n for part in dataset.parts for n in part.info.notes if n.kind == NO_SUCH_MARKER]
    if rules.step_marker and len(misses) == len(dataset.parts):
        advice = misses[0].message.partition("; ")[2]
        raise SteplensError(f"{dataset.path}: no name matches {rules.step_marker_text!r}; {advice}")
    if not rules.kernel:
        return dataset
    results = dataset.map(partial(_matches, rules.kernel))
    notes = []
    for position, rule in enumerate(rules.kernel):
        what = f"the pattern {rule.pattern!r} in {rules.source}"
        if has_all_ranks and not any(position in matched for matched, _ in results):
            message = f"{what} matches no kernel{rule.remark}; `steplens kernels` lists the names"
            notes.append(Note(_UNMATCHED, message, level="info" if rules.is_shared else "warning"))
        elif any(position in overruled for _, overruled in results):
            message = (
                f"{what} cannot change a kernel's kind, which a saved run or the trace itself "
                "states; remove the rule, or pass the traces that the run was saved from"
            )
            notes.append(Note(_NOT_APPLIED, message))
    return replace(dataset, own_notes=(*dataset.own_notes, *notes))


def require_rules_used(datasets: Sequence[Dataset], rules: Rules) -> None:
    """Raises unless each rule matches in one of these runs, and applies wherever it matches.

    The rules of `$STEPLENS_RULES` are for all of a user's runs, so their notes are enough.
    """
    if rules.is_shared:
        return
    if not rules.kernel:
        raise SteplensError(f"{rules.source} has no rule; write each as [[kernel]] with a pattern")
    for dataset in datasets:
        for note in dataset.own_notes:
            is_everywhere = note.kind == _UNMATCHED and all(note in d.own_notes for d in datasets)
            if is_everywhere or note.kind == _NOT_APPLIED:
                raise SteplensError(f"{dataset.path}: {note.message}")


def _matches(rules: Sequence[KernelRule], part: Part) -> tuple[set[int], set[int]]:
    """Returns the positions of the rules that match a kernel, and of those that have no effect."""
    events = part.load().events
    matched: set[int] = set()
    overruled: set[int] = set()
    for kind in (Kind.KERNEL, Kind.COLLECTIVE):
        for name in events.name.take(events.of_kind(kind)).compacted().values:
            positions = [n for n, rule in enumerate(rules) if rule.matches(name)]
            matched.update(positions)
            if positions and rules[positions[0]].is_collective != (kind == Kind.COLLECTIVE):
                overruled.add(positions[0])
    return matched, overruled
