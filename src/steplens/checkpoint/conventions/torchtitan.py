"""torchtitan, whose releases have moved and fused its weights more than once."""

from collections.abc import Iterator

from steplens.checkpoint.conventions.architecture import DEEPSEEK, Part
from steplens.checkpoint.conventions.base import (
    HALVES,
    INTERLEAVED,
    Convention,
    Place,
    gate_or_up,
    grouped_qkv,
    preferring,
    torch_axes,
)

_Tagged = tuple[tuple[str, ...], Place]
"""A place, with the releases that use it. One with none was used only between releases."""

_FIRST = ("0.2",)
_SECOND = ("0.3",)
_LATEST = ("0.4", "0.5")
_RELEASES = (*_FIRST, *_SECOND, *_LATEST)
_MODULES = {
    "embedding": "tok_embeddings",
    "final_norm": "norm",
    "attention_norm": "attention_norm",
    "mlp_norm": "ffn_norm",
    "o": "attention.wo",
    "q_norm": "attention.q_norm",
    "k_norm": "attention.k_norm",
    "latent_q": "attention.wq",
    "q_a": "attention.wq_a",
    "q_a_norm": "attention.q_norm",
    "q_b": "attention.wq_b",
    "kv_a": "attention.wkv_a",
    "kv_norm": "attention.kv_norm",
    "down": "feed_forward.w2",
    "mtp_join": "eh_proj",
    "mtp_embedding_norm": "enorm",
    "mtp_hidden_norm": "hnorm",
    "mtp_norm": "mtp_norm",
}
_MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}
_INNER_EXPERTS = "moe.routed_experts.inner_experts"


class Torchtitan(Convention):
    name = "torchtitan"
    title = "torchtitan"
    format = "dcp"
    families = ("llama", "mistral", "qwen3", "qwen3_moe", "gpt_oss", DEEPSEEK)
    sliding_families = ("gpt_oss",)
    known_variants = _RELEASES

    @property
    def _release(self) -> str:
        return max(self.variants.intersection(_RELEASES) or _LATEST)

    def places(self, part: Part) -> list[Place]:
        found = preferring(self._tagged(part), self._release)
        if part.layer is None:
            return found
        mtp = self.model.mtp_index(part)
        stem = f"layers.{part.layer}" if mtp is None else f"mtp_layers.{mtp}"
        return [place._replace(name=f"{stem}.{place.name}") for place in found]

    def lacks(self) -> str | None:
        if self.model.family != "gpt_oss" and self.model.biased_roles:
            return "biases"
        is_mixed = self.model.is_mixed and self.model.family != DEEPSEEK
        return "dense layers among those with experts" if is_mixed else None

    def state_places(self, part: Part) -> list[Place]:
        # Release 0.3 trains a fused matrix, and splits it only in the model's state dict.
        found = self.places(part)
        is_fused = self._release in _SECOND
        return sorted(found, key=lambda place: ".wqkv." not in place.name) if is_fused else found

    def advice(self) -> str:
        return (
            f"the names are those of torchtitan {self._release}, which loads them as its initial "
            "load path; --variant chooses another release"
        )

    def _tagged(self, part: Part) -> Iterator[_Tagged]:
        # Only its Llama turns neighbours, as Meta's own code does.
        head = INTERLEAVED if self.model.family in ("llama", "mistral") else HALVES
        role = part.role
        axes = torch_axes(part, head)

        def module(name: str) -> Place:
            return Place(f"{name}.{part.kind}", axes)

        if role in _MODULES:
            yield _RELEASES, module(_MODULES[role])
        elif role == "lm_head":
            yield _FIRST, module("output")
            yield (*_SECOND, *_LATEST), module("lm_head")
        elif role in ("q", "k", "v"):
            yield _FIRST, module(f"attention.w{role}")
            yield _SECOND, module(f"attention.qkv_linear.w{role}")
            yield _LATEST, grouped_qkv(f"attention.qkv_linear.wqkv.{part.kind}", part, head)
        elif role == "kv_b":
            yield (*_FIRST, *_SECOND), module("attention.wkv_b")
            yield _LATEST, module("attention.inner_attention.wkv_b")
        elif role == "sinks":
            yield _RELEASES, Place("attention.sinks", axes)
        elif role == "router":
            yield (*_FIRST, *_SECOND), module("moe.router.gate")
            yield _LATEST, module("feed_forward.router.gate")
        elif role == "router_balance":
            yield _FIRST, Place("moe.expert_bias", axes)
            yield _SECOND, Place("moe.expert_bias_E", axes)
            is_optional = self.model.is_unused(part)
            yield _LATEST, Place("feed_forward.expert_bias_E", axes, is_optional=is_optional)
        elif role in ("gate", "up"):
            yield (*_FIRST, *_SECOND), module(f"feed_forward.{_MATRICES[role]}")
            yield _LATEST, _fused("feed_forward", part)
        elif role in ("shared_gate", "shared_up", "shared_down"):
            matrix = _MATRICES[role.removeprefix("shared_")]
            yield (*_FIRST, *_SECOND), module(f"moe.shared_experts.{matrix}")
            yield _LATEST, _fused("feed_forward.shared_experts", part)
            yield (), _fused("moe.shared_experts", part)
        elif role.startswith("expert_"):
            yield from _gpt_oss_experts(part) if self.model.family == "gpt_oss" else _experts(part)
            yield _LATEST, _fused("feed_forward.routed_experts", part, "expert")
            yield (), _fused("moe.routed_experts", part, "expert")


def _fused(block: str, part: Part, leading: str = "") -> Place:
    """`w13` has the gate and the other input matrix on an axis of their own."""
    if part.role.endswith("down"):
        return Place(f"{block}.w2.{part.kind}", f"{leading} {torch_axes(part)}")
    axes = f"{leading} (1 + 1) {torch_axes(part)}"
    return Place(f"{block}.w13.{part.kind}", axes, gate_or_up(part))


def _experts(part: Part) -> Iterator[_Tagged]:
    matrix = _MATRICES[part.role.removeprefix("expert_")]
    suffix = "EDF" if matrix == "w2" else "EFD"
    axes = f"expert {torch_axes(part)}"
    yield _FIRST, Place(f"moe.experts.{matrix}", axes)
    yield _SECOND, Place(f"{_INNER_EXPERTS}.{matrix}_{suffix}", axes)
    yield (), Place(f"moe.experts.{matrix}_{suffix}", axes)


def _gpt_oss_experts(part: Part) -> Iterator[_Tagged]:
    is_down = part.role == "expert_down"
    name = f"mlp{1 + is_down}_{part.kind}"
    suffix = ("EDF" if is_down else "EGD")[: 2 if part.is_bias else 3]
    axes = "expert " + torch_axes(part, outputs="{}" if is_down else "({} (1 + 1))")
    yield _FIRST, Place(f"moe.experts.{name}", axes, gate_or_up(part))
    yield _SECOND, Place(f"{_INNER_EXPERTS}.{name}_{suffix}", axes, gate_or_up(part))
    yield (), Place(f"moe.experts.{name}_{suffix}", axes, gate_or_up(part))
