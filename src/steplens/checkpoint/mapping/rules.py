"""A user's own tensor map: rules with patterns for names and a notation for axes, and its file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import msgspec

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import MAX_TENSOR_BYTES
from steplens.checkpoint._pieces import Shape
from steplens.checkpoint.mapping import notation
from steplens.checkpoint.mapping.links import Arguments, Link, MapPlan, Shapes
from steplens.checkpoint.mapping.notation import ELLIPSIS, Axes, Sizes
from steplens.checkpoint.mapping.optimizer import Slot, is_elementwise, slot_of
from steplens.checkpoint.selection import matches
from steplens.core.errors import SteplensError
from steplens.core.notes import format_list
from steplens.core.settings import read_toml

VERSION = 1
_PLACEHOLDER = re.compile(r"\{([A-Za-z]\w*)(\*?)\}", re.ASCII)
_MAX_PLACEHOLDERS = 6
_MAX_STACKED = 1 << 20
_MODEL_PREFIX = "model."
_ADVICE = "see docs/tensor-maps.md"


class _RuleTable(msgspec.Struct, forbid_unknown_fields=True):
    sources: str | list[str] = msgspec.field(name="from")
    targets: str | list[str] = msgspec.field(name="to")
    axes: str | None = None
    sizes: dict[str, int] = {}


class _MapTable(msgspec.Struct, forbid_unknown_fields=True):
    version: int = VERSION
    sizes: dict[str, int] = {}
    keep: list[str] = []
    drop: list[str] = []
    rules: list[_RuleTable] = []


@dataclass(frozen=True)
class Rule:
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    source_axes: tuple[Axes, ...]
    """One for each of `sources`. Empty if the rule only renames."""
    target_axes: tuple[Axes, ...]
    sizes: Sizes

    def inverse(self) -> "Rule":
        return Rule(self.targets, self.sources, self.target_axes, self.source_axes, self.sizes)

    @cached_property
    def stacked(self) -> list[str]:
        """The placeholders of the sources that are an axis of the targets."""
        return sorted(_placeholders(self.sources[0]) - _placeholders(self.targets[0]))

    @cached_property
    def unstacked(self) -> list[str]:
        return self.inverse().stacked

    def match(self, name: str) -> dict[str, str] | None:
        """The placeholders that all the tensors of one application share, or None."""
        for pattern in self.sources:
            if found := _compiled(pattern, tuple(self.stacked)).fullmatch(name):
                return found.groupdict()
        return None

    def check(self) -> None:
        """Raises for a mistake that shows without any tensor."""
        for patterns, own, other, others_axes in (
            (self.sources, self.source_axes, self.stacked, self.target_axes),
            (self.targets, self.target_axes, self.unstacked, self.source_axes),
        ):
            if len(patterns) != (len(own) or 1):
                raise CheckpointError("`axes` needs a list for each name, as in 'a, b -> (a + b)'")
            if len({frozenset(_placeholders(pattern)) for pattern in patterns}) > 1:
                raise CheckpointError("the names of one side have different placeholders")
            for name in other:
                if not others_axes or any(name not in notation.names_in(a) for a in others_axes):
                    raise CheckpointError(f"{{{name}}} is in no name or axes of the other side")
        if len({ELLIPSIS in axes for axes in (*self.source_axes, *self.target_axes)}) > 1:
            raise CheckpointError(f"{ELLIPSIS} must be in the axes of every name, or of none")

    def links(
        self, shared: Mapping[str, str], counts: Sizes, shapes: Shapes
    ) -> Iterator[tuple[Link, Shape, Shape]]:
        """The links of one application, each with its source's and its target's shape."""
        if prod(counts.values()) > _MAX_STACKED:
            raise CheckpointError(f"it would stack over {_MAX_STACKED:,} tensors")
        found = []
        for position in _positions(self.stacked, counts):
            for number, pattern in enumerate(self.sources):
                name = _filled(pattern, {**shared, **position})
                if (shape := shapes.get(name)) is None:
                    raise CheckpointError(f"there is no tensor {name!r}")
                found.append((name, number, shape))
        extra = len(found[0][2]) - len(self.source_axes[0]) + 1
        source_axes, target_axes = (
            [_expanded(axes, extra) for axes in side]
            for side in (self.source_axes, self.target_axes)
        )
        firsts = [(source_axes[number], shape) for _, number, shape in found[: len(self.sources)]]
        sizes = notation.solve({**self.sizes, **counts}, firsts)
        for name in (n for axes in (*source_axes, *target_axes) for n in notation.names_in(axes)):
            if name not in sizes:
                raise CheckpointError(f"the size of {name!r} is left open; give it in `sizes`")
        for name, number, shape in found:
            if (expected := notation.shape_of(source_axes[number], sizes)) != shape:
                raise CheckpointError(
                    f"{name!r} is {list(shape)}, where its axes and sizes give {list(expected)}"
                )
        old = _parts(self.sources, source_axes, sizes)
        new = _parts(self.targets, target_axes, sizes)
        if len(old) != len(new):
            raise CheckpointError(f"its sides have {len(old)} and {len(new)} parts")
        if prod(sizes[name] for name in self.unstacked) > _MAX_STACKED:
            raise CheckpointError(f"it would make over {_MAX_STACKED:,} tensors")
        for position in _positions([*self.stacked, *self.unstacked], sizes):
            values = {**shared, **position}
            for (source, a, source_shape), (target, b, shape) in zip(old, new, strict=True):
                link = notation.link_branches(
                    _filled(source, values),
                    notation.fix(a, position),
                    _filled(target, values),
                    notation.fix(b, position),
                )
                yield link, source_shape, shape


def _parts(
    patterns: Sequence[str], axes: Sequence[Axes], sizes: Sizes
) -> list[tuple[str, notation.Branch, Shape]]:
    parts = []
    for pattern, each in zip(patterns, axes, strict=True):
        shape = notation.shape_of(each, sizes)
        if prod(filter(None, shape)) > MAX_TENSOR_BYTES // 16 or len(shape) > 32:
            raise CheckpointError(f"{pattern!r} would have the absurd shape {list(shape)[:8]}")
        parts += [(pattern, branch, shape) for branch in notation.branches_of(each, sizes)]
    return parts


def _positions(names: Sequence[str], sizes: Sizes) -> Iterator[dict[str, int]]:
    for values in product(*(range(sizes[name]) for name in names)):
        yield dict(zip(names, values, strict=True))


def _expanded(axes: Axes, count: int) -> Axes:
    if ELLIPSIS not in axes:
        return axes
    at = axes.index(ELLIPSIS)
    return (*axes[:at], *(f"{ELLIPSIS}{number}" for number in range(count)), *axes[at + 1 :])


def _placeholders(pattern: str) -> set[str]:
    return {name for name, _ in _PLACEHOLDER.findall(pattern)}


def _filled(pattern: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda found: str(values[found[1]]), pattern)


@lru_cache(4096)
def _compiled(pattern: str, numbers: tuple[str, ...]) -> re.Pattern[str]:
    text = ""
    seen = set()
    at = 0
    for found in _PLACEHOLDER.finditer(pattern):
        name, star = found.groups()
        kind = "0|[1-9][0-9]{0,8}" if name in numbers else ".+" if star else "[^.]+"
        text += re.escape(pattern[at : found.start()])
        text += f"(?P={name})" if name in seen else f"(?P<{name}>{kind})"
        seen.add(name)
        at = found.end()
    return re.compile(text + re.escape(pattern[at:]), re.DOTALL)


@dataclass(frozen=True)
class RuleSet:
    rules: tuple[Rule, ...]
    keep: tuple[str, ...]
    """Patterns for the names that no rule matches, and that stay as they are."""
    drop: tuple[str, ...]
    label: str

    @classmethod
    def read(cls, path: Path) -> "RuleSet":
        try:
            table = read_toml(path, dict[str, Any], _ADVICE)
        except SteplensError as error:
            raise CheckpointError(str(error)) from None
        if "version" not in table:
            raise CheckpointError(f"{path} has no version; start it with `version = {VERSION}`")
        if table["version"] != VERSION:
            raise CheckpointError(
                f"{path} has version {table['version']!r:.20}, and this steplens reads {VERSION}; "
                "upgrade it"
            )
        return cls.of(table, str(path))

    @classmethod
    def of(cls, table: Mapping[str, Any], label: str) -> "RuleSet":
        try:
            parsed = msgspec.convert(table, _MapTable)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{label}: {error}; {_ADVICE}") from None
        rules = []
        for number, each in enumerate(parsed.rules, 1):
            try:
                rules.append(_parse_rule(each, parsed.sizes))
            except CheckpointError as error:
                raise CheckpointError(f"rule {number} of {label}: {error}; {_ADVICE}") from None
        return cls(tuple(rules), tuple(parsed.keep), tuple(parsed.drop), label)

    def inverse(self) -> "RuleSet":
        return replace(self, rules=tuple(rule.inverse() for rule in self.rules), drop=())

    def plan(self, shapes: Shapes, wanted: Shapes | None, arguments: Arguments) -> MapPlan:
        plan = MapPlan()
        own: dict[str, Shape | None] = {}
        slots: dict[tuple[Slot, str], dict[str, Shape | None]] = defaultdict(dict)
        unplaced = []
        for name, shape in shapes.items():
            if any(matches(name, pattern) for pattern in self.drop):
                continue
            if (state := self._optimizer_state(name, shapes)) is not None:
                slot, prefix, weight = state
                slots[slot, prefix][prefix + weight] = shape
            elif self._first_match(name):
                own[name] = shape
            elif not shape or self._is_kept(name):
                plan.copy(name, name, shape)
            else:
                unplaced.append(name)
        if unplaced:
            raise CheckpointError(
                f"{self.label} does not place {format_list(map(repr, unplaced))}; add a rule, or "
                "list it under `keep` or `drop`"
            )
        weights = self._apply(own)
        self._merge(plan, weights, Slot("", "", ""), "")
        made_from = defaultdict(list)
        for new in weights.shapes:
            for old in weights.sources(new):
                made_from[old].append(new)
        for (slot, prefix), members in slots.items():
            tensors = {name: shape for name, shape in members.items() if is_elementwise(shape)}
            followed = self._apply(tensors)
            for old in members:
                if old not in tensors:
                    for new in made_from.get(old) or self._renamed(old):
                        followed.copy(new, old, members[old])
                for new in made_from.get(old, ()):
                    plan.add_parameter(old.removeprefix(prefix), new.removeprefix(prefix))
            self._merge(plan, followed, slot, prefix)
        return plan

    def _is_kept(self, name: str) -> bool:
        names = [name]
        if state := slot_of(name):
            names += [state[1], _MODEL_PREFIX + state[1]]
        return any(matches(each, pattern) for each in names for pattern in self.keep)

    def _optimizer_state(self, name: str, shapes: Shapes) -> tuple[Slot, str, str] | None:
        """The slot and weight of a name, with the prefix that the rules have for that weight."""
        if not (state := slot_of(name)):
            return None
        slot, weight = state
        prefixes = [prefix for prefix in ("", _MODEL_PREFIX) if prefix + weight in shapes]
        # Without its weight, only a well-known slot tells state from a module called `state`.
        for prefix in prefixes[:1] or (("", _MODEL_PREFIX) if slot.is_well_known else ()):
            if self._first_match(prefix + weight):
                return slot, prefix, weight
        return None

    def _first_match(self, name: str) -> tuple[int, dict[str, str]] | None:
        for number, rule in enumerate(self.rules):
            if (values := rule.match(name)) is not None:
                return number, values
        return None

    def _renamed(self, name: str) -> list[str]:
        """The new names of state whose weight is not there, as far as names alone tell."""
        number, values = self._first_match(name) or (0, {})
        rule = self.rules[number]
        return [] if rule.unstacked else [_filled(target, values) for target in rule.targets]

    def _apply(self, shapes: Shapes) -> MapPlan:
        """The plan for entries that all have a rule."""
        applications: dict[tuple[int, tuple[tuple[str, str], ...]], dict[str, int]] = {}
        for name in shapes:
            number, values = self._first_match(name) or (0, {})
            stacked = {key: int(values.pop(key)) + 1 for key in self.rules[number].stacked}
            counts = applications.setdefault((number, tuple(sorted(values.items()))), stacked)
            counts.update({key: max(count, counts[key]) for key, count in stacked.items()})
        plan = MapPlan()
        for (number, shared), counts in applications.items():
            part = MapPlan()
            rule = self.rules[number]
            values = dict(shared)
            try:
                if not rule.source_axes:
                    old = _filled(rule.sources[0], values)
                    part.copy(_filled(rule.targets[0], values), old, shapes[old])
                else:
                    counts |= {k: max(n, rule.sizes.get(k, 0)) for k, n in counts.items()}
                    for link, source_shape, shape in rule.links(values, counts, shapes):
                        part.link(link, source_shape, shape)
            except CheckpointError as error:
                raise CheckpointError(f"rule {number + 1} of {self.label}: {error}") from None
            self._merge(plan, part, Slot("", "", ""), "")
        return plan

    def _merge(self, plan: MapPlan, part: MapPlan, slot: Slot, prefix: str) -> None:
        def named(name: str) -> str:
            return slot.name_for(name.removeprefix(prefix))

        for name, shape in part.shapes.items():
            if (new := named(name)) in plan.shapes:
                raise CheckpointError(f"{self.label} makes {new!r} twice; correct its rules")
            if name in part.copies:
                plan.copy(new, named(part.copies[name]), shape)
                continue
            plan.shapes[new] = shape
            plan.links[new] = [
                link._replace(
                    source=link.source._replace(name=named(link.source.name)),
                    target=link.target._replace(name=new),
                )
                for link in part.links[name]
            ]


def _parse_rule(table: _RuleTable, shared_sizes: Sizes) -> Rule:
    sources, targets = (
        (names,) if isinstance(names, str) else tuple(names)
        for names in (table.sources, table.targets)
    )
    for names in (sources, targets):
        if not (names and all(names)) or len(set(names)) < len(names):
            raise CheckpointError("`from` and `to` each need one or more different names")
        for name in names:
            rest, count = _PLACEHOLDER.subn("", name)
            if count > _MAX_PLACEHOLDERS or "{" in rest or "}" in rest or "}{" in name:
                raise CheckpointError(f"{name!r:.80} is no name with a few placeholders as {{n}}")
    sizes = {**shared_sizes, **table.sizes}
    for name, size in sizes.items():
        if not 0 <= size < 1 << 40:
            raise CheckpointError(f"{size} is no size for {name!r}")
    sides: list[tuple[Axes, ...]] = [(), ()]
    if table.axes is not None:
        if len(texts := table.axes.split("->")) != 2:
            raise CheckpointError("`axes` needs one arrow, as in 'a b -> b a'")
        sides = [tuple(map(notation.parse_axes, text.split(","))) for text in texts]
    rule = Rule(sources, targets, sides[0], sides[1], sizes)
    rule.check()
    return rule
