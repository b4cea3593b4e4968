"""What a convention tells about a model: where each of its weights may be stored, and how."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from steplens.checkpoint._model import KeyPath
from steplens.checkpoint.conventions.architecture import FAMILIES, Architecture, Part
from steplens.checkpoint.mapping.links import Arguments
from steplens.checkpoint.mapping.optimizer import Slot

# A rotary head turns pairs of its elements. They lie half a head apart, or side by side.
HALVES = "2 pairs"
INTERLEAVED = "pairs 2"


class Place(NamedTuple):
    """One way to store a part."""

    name: str
    """With `{expert}` in it, each expert has a tensor of its own."""
    axes: str
    """In the notation of tensor maps, over `Architecture.sizes`."""
    branch: int = 0
    """Which of the parts that the axes sum up it is."""
    stack: tuple[int, int] | None = None
    """The position on the axis `layer`, and that axis's size."""
    scale: float = 1.0
    shift: float = 0.0
    """The stored values are Hugging Face's times `scale`, plus `shift`."""
    is_optional: bool = False
    """It is read, but written only into a state that has it."""


def axes_of(role: str, head: str) -> tuple[str, str]:
    """The output and input axes of a weight that is stored by itself, with rotary heads `head`.

    A vector has no inputs.
    """
    plain = role.removeprefix("expert_")
    if plain in ("gate", "up", "down", "shared_gate", "shared_up", "shared_down"):
        width = "shared" if role.startswith("shared") else "ffn"
        return ("hidden", width) if role.endswith("down") else (width, "hidden")
    return {
        "q": (f"(groups per_group {head})", "hidden"),
        "k": (f"(groups {head})", "hidden"),
        "q_norm": (f"({head})", ""),
        "k_norm": (f"({head})", ""),
    }.get(role) or _AXES.get(role, ("hidden", ""))


_TABLE = ("(vocab + pad)", "hidden")
_AXES = {
    **dict.fromkeys(("embedding", "lm_head", "mtp_embedding", "mtp_head"), _TABLE),
    "v": ("(groups dim)", "hidden"),
    "o": ("hidden", "(heads dim)"),
    "sinks": ("heads", ""),
    "latent_q": ("(heads qk_dim)", "hidden"),
    "q_a": ("q_rank", "hidden"),
    "q_a_norm": ("q_rank", ""),
    "q_b": ("(heads qk_dim)", "q_rank"),
    "kv_a": ("latent", "hidden"),
    "kv_norm": ("kv_rank", ""),
    "kv_b": ("(heads kv_dim)", "kv_rank"),
    "router": ("expert", "hidden"),
    "router_balance": ("expert", ""),
    "shared_router": ("1", "hidden"),
    "mtp_join": ("hidden", "joined"),
}


def torch_axes(part: Part, head: str = HALVES, outputs: str = "{}") -> str:
    """A part's axes as in `nn.Linear`. `outputs` says how it is fused, with `{}` for its own."""
    own, inputs = axes_of(part.role, head)
    return f"{outputs.format(own)} {'' if part.is_bias else inputs}"


def grouped_qkv(name: str, part: Part, head: str) -> Place:
    """One matrix in which each group of query heads is followed by its key and its value."""
    outputs = f"(groups (per_group {head} + {head} + dim))"
    return Place(name, torch_axes(part, head, outputs), "qkv".index(part.role))


def gate_or_up(part: Part) -> int:
    """The branch of a gated layer's input matrix in a tensor that has both."""
    return int(part.role.endswith("up"))


def preferring(places: Iterable[tuple[Collection[str], Place]], variant: str) -> list[Place]:
    """Places that each come with their variants, with those of one variant first."""
    return [place for _, place in sorted(places, key=lambda each: variant not in each[0])]


@dataclass(frozen=True, eq=False)
class Convention(ABC):
    """A framework's way to store one model."""

    model: Architecture
    variants: frozenset[str] = frozenset()

    name: ClassVar[str]
    title: ClassVar[str]
    format: ClassVar[str]
    """The file format that the framework loads."""
    families: ClassVar[Collection[str]]
    known_variants: ClassVar[tuple[str, ...]] = ()
    pads_vocab: ClassVar[bool] = False
    sliding_families: ClassVar[Collection[str]] = FAMILIES
    """Those whose model in this framework can have a sliding window."""
    prefix: ClassVar[str] = ""
    """What stands before the name of each weight in a checkpoint."""

    @abstractmethod
    def places(self, part: Part) -> list[Place]:
        """Where the part may be. A new checkpoint gets the first. Empty if it has no place."""

    def aliases(self, part: Part) -> list[Place]:
        """Further places for a small weight in a new checkpoint, so that more models load it."""
        return []

    def lacks(self) -> str | None:
        """What the model has and the framework's own cannot. Its loader would pass over that."""
        return None

    def state_places(self, part: Part) -> list[Place]:
        """The same for an optimizer's state, which goes by the names of the parameters."""
        return self.places(part)

    def slot(self, source: Slot, is_elementwise: bool) -> Slot | None:
        """How it names this kind of an optimizer's state. None if it keeps none for each weight."""
        group = "param_groups" if source.before.endswith("param_groups.") else "state"
        return Slot(source.kind, f"optimizer.{group}.", f".{source.kind}")

    def path_of(self, name: str) -> KeyPath:
        """Where an entry sits in the framework's nested state."""
        return (name,)

    def with_arguments(self, arguments: Arguments) -> "Convention":
        """The convention as the arguments that the checkpoint was trained with have it."""
        return self

    def extra_values(self, names: Collection[str]) -> Mapping[str, object]:
        """The values without which the framework does not load a checkpoint of these tensors."""
        return {}

    def extra_files(self) -> Mapping[str, bytes]:
        return {}

    def advice(self) -> str | None:
        """How to load a new checkpoint, if that is not plain."""
        return None
