"""The tensor map from one convention to another, with the source's detected from its names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._pieces import Shape
from steplens.checkpoint.conventions.architecture import EMBEDDING, Architecture, Part
from steplens.checkpoint.conventions.base import Convention, Place
from steplens.checkpoint.conventions.hugging_face import HuggingFace
from steplens.checkpoint.conventions.maxtext import MaxText
from steplens.checkpoint.conventions.megatron import Megatron
from steplens.checkpoint.conventions.names import (
    WEIGHTS,
    NameGroup,
    first_name,
    group_names,
    is_derived,
    is_optimizer_state,
    is_training_state,
    weights_in,
)
from steplens.checkpoint.conventions.torchtitan import Torchtitan
from steplens.checkpoint.mapping import notation
from steplens.checkpoint.mapping.links import Arguments, MapPlan, Shapes
from steplens.checkpoint.mapping.optimizer import is_elementwise
from steplens.core.notes import format_list

CONVENTIONS: dict[str, type[Convention]] = {
    each.name: each for each in (HuggingFace, Torchtitan, Megatron, MaxText)
}

_USUAL_PADDING = 1024
_MAX_PADDING = 1 << 16


class _Stored(NamedTuple):
    """One tensor of a place, and where the part lies in it."""

    name: str
    shape: Shape
    branch: notation.Branch


@dataclass(frozen=True)
class Translation:
    model: Architecture
    target: str
    source: str | None
    variants: frozenset[str]
    vocab: int | None
    """The rows to pad the target's embedding to."""
    weights_only: bool

    def __post_init__(self) -> None:
        for name in filter(None, (self.target, self.source)):
            if name not in CONVENTIONS:
                raise CheckpointError(
                    f"{name!r:.40} is no convention; choose from {', '.join(CONVENTIONS)}"
                )
            self._require_family(CONVENTIONS[name])
        if lacking := self.convention.lacks():
            raise CheckpointError(
                f"{self.convention.title} cannot give a {self.model.family} {lacking}, as "
                f"{self.model.label} does; for a model of your own there, pass --map"
            )
        if self.vocab is not None and not 0 <= self.vocab - self.model.spec.vocab <= _MAX_PADDING:
            raise CheckpointError(
                f"{self.vocab} rows are no padding for the {self.model.spec.vocab:,} tokens of "
                f"{self.model.label}; correct --vocab"
            )
        if self.vocab is not None and not CONVENTIONS[self.target].pads_vocab:
            raise CheckpointError(f"{self.target} pads no embedding; leave --vocab out")

    @property
    def label(self) -> str:
        return f"{self.model.family} from {self.source or 'any convention'} to {self.target}"

    @property
    def convention(self) -> Convention:
        return CONVENTIONS[self.target](self.model, self.variants)

    def inverse(self) -> "Translation":
        if self.source is None:
            raise CheckpointError("a map that detects its source has no inverse; pass source=")
        return replace(self, target=self.source, source=self.target, vocab=None)

    def _require_family(self, kind: type[Convention]) -> None:
        if self.model.family not in kind.families:
            raise CheckpointError(
                f"{kind.title} has no {self.model.family} model; it has "
                f"{format_list(kind.families, 16)}"
            )
        if kind is not HuggingFace and self.model.config.get("rope_interleave") is False:
            raise CheckpointError(
                f"{self.model.label} sets `rope_interleave` to false, which {kind.title} has no "
                "layout for; pass a tensor map of your own with --map"
            )

    def _detect(self, shapes: Shapes, arguments: Arguments) -> Convention:
        kinds = [CONVENTIONS[self.source]] if self.source else list(CONVENTIONS.values())
        usable = (kind for kind in kinds if self.model.family in kind.families)
        counts = {k: weights_in(shapes, k(self.model)) for k in usable}
        kind = max(counts, key=counts.__getitem__)
        # One or two names, such as `lm_head.weight`, are common to several.
        if counts[kind] < 3:
            titles = format_list((each.title for each in counts), 4)
            raise CheckpointError(
                f"names such as {format_list(map(repr, [*shapes][:2])) or 'these'} are not "
                f"those of a {self.model.family} in {titles}; pass a tensor map with --map"
            )
        self._require_family(kind)
        known = (*CONVENTIONS[self.target].known_variants, *kind.known_variants)
        if unknown := sorted(self.variants.difference(known)):
            raise CheckpointError(
                f"{unknown[0]!r:.40} is no variant here; choose from "
                f"{', '.join(dict.fromkeys(known))}"
            )
        # A word that both know describes the output.
        is_shared = self.source is None and kind.name != self.target
        own = self.variants.difference(CONVENTIONS[self.target].known_variants if is_shared else ())
        return kind(self.model, own).with_arguments(arguments)

    def plan(self, shapes: Shapes, wanted: Shapes | None, arguments: Arguments) -> MapPlan:
        return _Planner(self, self._detect(shapes, arguments), shapes, wanted or {}).run()


class _Planner:
    def __init__(
        self, translation: Translation, source: Convention, shapes: Shapes, wanted: Shapes
    ) -> None:
        self._translation = translation
        self._model = translation.model
        self._source = source
        self._target = translation.convention
        self._shapes = shapes
        self._wanted = group_names(wanted, self._target)
        self._wanted_names = wanted.keys()
        self._plan = MapPlan()
        self._used: set[str] = set()
        self._lacking: list[str] = []
        self._kept: set[str] = set()
        # A state or a second checkpoint says for itself how much it wants.
        has_state = not wanted or any(is_training_state(*each) for each in wanted.items())
        self._keeps_state = has_state and not translation.weights_only
        self._keeps_optimizer = self._keeps_state and (
            not wanted or any(map(is_optimizer_state, wanted))
        )

    def run(self) -> MapPlan:
        plan = self._plan
        groups = group_names(self._shapes, self._source)
        weights = groups.pop(WEIGHTS)
        states = list(groups.values()) if self._keeps_optimizer else []
        prefix = (
            "model." if states and isinstance(self._target, HuggingFace) else self._target.prefix
        )
        target = self._wanted.get(WEIGHTS) or NameGroup(WEIGHTS, {}, prefix=prefix)
        self._translate(weights, target)
        self._require_complete()
        written = [name.removeprefix(target.prefix) for name in plan.shapes]
        followed = 0
        for group in states:
            if new := self._state_group(group):
                self._translate(group, new)
                followed += group.is_elementwise
            else:
                self._used.update(group.names.values())
        self._place_the_rest()
        for name, value in self._target.extra_values(written).items():
            if name not in plan.shapes and (not self._wanted or name in self._wanted_names):
                plan.values[name] = value
        plan.paths = {
            name: self._target.path_of(name) for name in plan.shapes if name not in self._kept
        }
        self._add_notes(followed)
        return plan

    def _add_notes(self, followed: int) -> None:
        plan = self._plan
        plan.notes.info(
            "convention",
            f"reads a {self._model.family} as {self._source.title} stores it, and writes it as "
            f"{self._target.title} does",
        )
        plan.notes.info(
            "optimizer",
            "{n} {kind|kinds} of the optimizer's state {follows|follow} the weights; its "
            "settings and the schedule are not translated",
            followed,
        )
        if self._model.window and self._model.family not in self._target.sliding_families:
            plan.notes.warn(
                "sliding_window",
                f"{self._target.title}'s {self._model.family} has no sliding window, so it is "
                f"another model beyond {self._model.window:,} tokens",
            )

    def _state_group(self, source: NameGroup) -> NameGroup | None:
        for slot, group in self._wanted.items():
            if slot != WEIGHTS and slot.kind == source.slot.kind:
                return group
        new = self._target.slot(source.slot, source.is_elementwise)
        return new and NameGroup(new, {})

    def _translate(self, source: NameGroup, target: NameGroup) -> None:
        is_weights = source.slot == WEIGHTS
        parts = self._model.parts
        found = {part: place for part in parts if (place := source.find(self._source.places(part)))}
        has_mtp = any(self._model.mtp_index(part) is not None for part in found)
        plain = next((p for part, p in found.items() if part.role == "o"), None)
        for part in parts:
            if self._model.mtp_index(part) is not None and not has_mtp:
                continue
            places = self._target.places(part) if is_weights else self._target.state_places(part)
            new = target.find(places) or next((p for p in places[:1] if not p.is_optional), None)
            old = found.get(part)
            if is_weights:
                old = self._weight_place(source, found, part, target, new)
            elif old and not new:
                self._used.update(each.name for each in self._stored(source, part, old, False))
            if old and new:
                aliases = self._target.aliases(part) if is_weights else []
                if self._wanted:
                    aliases = [each for each in aliases if each != new and target.find([each])]
                for place in (new, *aliases):
                    self._link(source, part, old, target, place, plain)

    def _weight_place(
        self,
        source: NameGroup,
        found: Mapping[Part, Place],
        part: Part,
        target: NameGroup,
        new: Place | None,
    ) -> Place | None:
        """Where a weight comes from. One that is tied or unused needs no place of its own."""
        old = found.get(part)
        if old and (alias := source.find(self._source.aliases(part))) and alias != old:
            self._used.add(name := source.name_for(alias.name))
            self._plan.twins.append((name, source.name_for(old.name)))
        if twin := self._model.twin_of(part):
            if old and twin in found and old.axes == found[twin].axes:
                (own,) = self._stored(source, part, old, False)
                self._used.add(own.name)
                self._plan.twins.append((own.name, source.name_for(found[twin].name)))
            return found.get(twin, old)
        if self._model.is_unused(part):
            if old and not new:
                name = source.name_for(old.name)
                self._used.add(name)
                self._plan.zeros.append(name)
            elif new and not old:
                (made,) = self._stored(target, part, new, False, is_new=True)
                self._plan.shapes[made.name] = made.shape
                self._plan.links[made.name] = []
            return old
        if part == EMBEDDING and not old:
            # Of tied tensors, safetensors may have kept either.
            old = next((p for each, p in found.items() if self._model.twin_of(each) == part), None)
        if not old:
            self._lacking.append(self._expected_name(source, found, part))
        return old

    def _expected_name(self, source: NameGroup, found: Mapping[Part, Place], part: Part) -> str:
        """The name that a missing part would have, by the layout of the same in another layer."""
        places = self._source.places(part)
        for other, place in found.items():
            if other._replace(layer=part.layer) == part:
                places = places[self._source.places(other).index(place) :] or places
                break
        return source.name_for(first_name(places[0])) if places else part.role

    def _link(
        self,
        source: NameGroup,
        part: Part,
        old: Place,
        target: NameGroup,
        new: Place,
        plain: Place | None,
    ) -> None:
        is_apart = "{expert}" in old.name + new.name
        pairs = zip(
            self._stored(source, part, old, is_apart),
            self._stored(target, part, new, is_apart, is_new=True),
            strict=True,
        )
        scale = new.scale / old.scale
        for a, b in pairs:
            self._used.add(a.name)
            if a.name not in self._shapes:
                self._lacking.append(a.name)
                continue
            if source.slot != WEIGHTS:
                self._plan.add_parameter(_weight_name(source, a.name), _weight_name(target, b.name))
            if not source.is_elementwise:
                if b.name not in self._plan.shapes:
                    self._plan.copy(b.name, a.name, self._shapes[a.name])
                continue
            link = notation.link_branches(a.name, a.branch, b.name, b.branch)
            link = link._replace(scale=scale, shift=new.shift - old.shift * scale)
            self._plan.link(source.slot.follow(link), a.shape, b.shape)
            if plain and link.changes_values and (new.scale, new.shift) == (1, 0):
                self._plan.dtypes_like[b.name] = source.name_for(plain.name)

    def _stored(
        self, group: NameGroup, part: Part, place: Place, is_apart: bool, is_new: bool = False
    ) -> Iterator[_Stored]:
        """The place's tensor, or with `is_apart` one for each expert. Their shapes are checked."""
        axes = notation.parse_axes(place.axes)
        sizes = dict(self._model.sizes(part.layer))
        position = {}
        if place.stack:
            position["layer"], sizes["layer"] = place.stack
        if "pad" in notation.names_in(axes):
            sizes["pad"] = self._padding(group, place, axes, sizes, is_new)
        shape = notation.shape_of(axes, sizes)
        branch = notation.fix(notation.branches_of(axes, sizes)[place.branch], position)
        for expert in range(sizes["expert"] if is_apart or "{expert}" in place.name else 1):
            name = group.name_for(place.name.replace("{expert}", str(expert)))
            if not is_new and group.is_elementwise and self._shapes.get(name, shape) != shape:
                is_weight = group.slot == WEIGHTS
                advice = "the config of this model" if is_weight else "--weights-only"
                raise CheckpointError(
                    f"{name!r} is {list(self._shapes[name] or ())}, where {self._model.label} "
                    f"gives {list(shape)}; pass {advice}"
                )
            yield _Stored(
                name, shape, notation.fix(branch, {"expert": expert}) if is_apart else branch
            )

    def _padding(
        self,
        group: NameGroup,
        place: Place,
        axes: notation.Axes,
        sizes: notation.Sizes,
        is_new: bool,
    ) -> int:
        vocab = self._model.spec.vocab
        shape = group.shapes.get(group.name_for(place.name))
        if not shape:
            return (self._translation.vocab or vocab) - vocab if is_new else 0
        known = {name: size for name, size in sizes.items() if name != "pad"}
        rows = notation.solve(known, [(axes, shape)]).get("pad", 0)
        if is_new:
            return rows
        if not self._source.pads_vocab or rows > _MAX_PADDING:
            return 0
        message = (
            f"leaves out the {rows:,} rows of padding after the {vocab:,} tokens of the config"
        )
        if rows and not any(note.kind == "padding" for note in self._plan.notes.templates()):
            # More than a trainer pads with may be tokens that were added.
            add = self._plan.notes.warn if rows > _USUAL_PADDING else self._plan.notes.info
            add("padding", message)
        return rows

    def _require_complete(self) -> None:
        if lacking := list(dict.fromkeys(self._lacking)):
            raise CheckpointError(
                f"the checkpoint lacks {format_list(map(repr, lacking))}, which "
                f"{self._model.label} calls for; pass the config of this model"
            )

    def _place_the_rest(self) -> None:
        """Keeps a trainer's other state as it is, and refuses tensors that would be lost."""
        self._require_complete()
        unplaced = []
        unfollowed = []
        for name, shape in self._shapes.items():
            if name in self._used or is_derived(name):
                continue
            is_optimizer = is_optimizer_state(name)
            if not is_training_state(name, shape):
                unplaced.append(name)
            elif not (self._keeps_optimizer if is_optimizer else self._keeps_state):
                continue
            elif is_optimizer and is_elementwise(shape):
                unfollowed.append(name)
            elif name not in self._plan.shapes:
                self._plan.copy(name, name, shape)
                self._kept.add(name)
        if unplaced:
            raise CheckpointError(
                f"{self._target.title} has no place for {format_list(map(repr, unplaced))} in the "
                f"{self._model.family} of {self._model.label}; pass the config of this model, or "
                "leave that out with --drop"
            )
        if unfollowed:
            raise CheckpointError(
                f"the optimizer's {format_list(map(repr, unfollowed))} cannot follow any one "
                "weight; pass --weights-only"
            )


def _weight_name(group: NameGroup, name: str) -> str:
    """The parameter's name in that of its state."""
    return name.removeprefix(group.slot.before).removesuffix(group.slot.after)
