"""Sorts a checkpoint's names into the model's weights, an optimizer's state, and the rest."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from steplens.checkpoint._pieces import Shape
from steplens.checkpoint.conventions.base import Convention, Place
from steplens.checkpoint.mapping.links import Shapes
from steplens.checkpoint.mapping.optimizer import MASTER_WEIGHTS, Slot, is_elementwise, slot_of
from steplens.checkpoint.selection import prefixes

WEIGHTS = Slot(MASTER_WEIGHTS, "", "")
# What torch.compile, activation checkpointing, FSDP 1 and Flax's variables add to a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.|\.value$")
# Buffers that a model makes anew, and Megatron's records of its own run.
_DERIVED = re.compile(
    r"(^|\.)(inv_freq|freqs_cis|rope_cache|rope\.(cache|freqs)|(local_)?tokens_per_expert(_E)?)$"
    r"|\._extra_state\b|/shard_[\d.]+_[\d.]+$|^args(\.|$)|^(iteration|checkpoint_version)$"
)
_TRAINING = re.compile(
    r"(^|\.)(optim|optimizers?|optimizer_states?|opt_state|(lr_)?schedulers?|(data)?loaders?|sampler"
    r"|train_state|rngs?|rng_state|random_states?|scaler|zero|extra_state)[./]|(^|\.)rng(_state)?$"
)
_IN_A_LAYER = re.compile(r"(^|\.)layers[._]")


def is_derived(name: str) -> bool:
    return bool(_DERIVED.search(name))


def is_optimizer_state(name: str) -> bool:
    return bool(re.search(r"(^|\.)opt", name) or slot_of(name))


def is_training_state(name: str, shape: Shape | None) -> bool:
    """Whether an entry is no part of the model: an optimizer's, a loader's, a step count."""
    is_number = shape == () and not _IN_A_LAYER.search(name)
    return shape is None or is_number or bool(_TRAINING.search(name) or slot_of(name))


@dataclass
class NameGroup:
    """The weights, or one kind of an optimizer's state for them, under the convention's names."""

    slot: Slot
    shapes: Shapes
    names: dict[str, str] = field(default_factory=dict)
    """The checkpoint's own name for each of the convention's."""
    prefix: str = ""

    @cached_property
    def is_elementwise(self) -> bool:
        return any(is_elementwise(self.shapes[name]) for name in self.names.values())

    def find(self, places: list[Place]) -> Place | None:
        return next((place for place in places if first_name(place) in self.names), None)

    def name_for(self, name: str) -> str:
        return self.names.get(name) or self.slot.name_for(self.prefix + name)


def first_name(place: Place) -> str:
    return place.name.replace("{expert}", "0")


def _by_slot(shapes: Shapes) -> dict[Slot, dict[str, str]]:
    """The names of each slot, by the weight's name without wrappers."""
    slots: dict[Slot, dict[str, str]] = defaultdict(dict)
    for name in shapes:
        slot, weight = slot_of(_WRAPPERS.sub("", name)) or (WEIGHTS, _WRAPPERS.sub("", name))
        if slot != WEIGHTS or shapes[name] is not None:
            slots[slot].setdefault(weight, name)
    return slots


def _known_names(convention: Convention) -> set[str]:
    parts = convention.model.parts
    return {first_name(place) for part in parts for place in convention.places(part)}


def _best_prefix(names: Mapping[str, str], known: set[str]) -> tuple[int, str]:
    """The prefix after which most names are known ones, with their number."""
    votes = Counter(
        prefix
        for name in names
        for prefix in ("", *(f"{each}." for each in prefixes(name)))
        if name[len(prefix) :] in known
    )
    # Of a model and its moving average, the one under `model` or with the shorter name is meant.
    best = max(votes, key=lambda p: (votes[p], p.startswith("model"), -len(p)), default="")
    return votes[best], best


def group_names(shapes: Shapes, convention: Convention) -> dict[Slot, NameGroup]:
    known = _known_names(convention)
    groups = {}
    for slot, names in _by_slot(shapes).items():
        count, prefix = _best_prefix(names, known)
        if count:
            under = {
                n.removeprefix(prefix): own for n, own in names.items() if n.startswith(prefix)
            }
            groups[slot] = NameGroup(slot, shapes, under, prefix)
    return groups


def weights_in(shapes: Shapes, convention: Convention) -> int:
    """How many of the names are those of the convention's weights, under any one prefix."""
    return _best_prefix(_by_slot(shapes)[WEIGHTS], _known_names(convention))[0]
