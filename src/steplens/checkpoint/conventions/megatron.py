"""Megatron Core, by the keys and global shapes of its distributed checkpoints."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._readers.detect import MEGATRON_ARGUMENTS
from steplens.checkpoint._writers.dcp import value_archive
from steplens.checkpoint.conventions.architecture import FAMILIES, GEMMA, LM_HEAD, Part
from steplens.checkpoint.conventions.base import (
    HALVES,
    INTERLEAVED,
    Convention,
    Place,
    gate_or_up,
    grouped_qkv,
    torch_axes,
)
from steplens.checkpoint.mapping.links import Arguments
from steplens.checkpoint.mapping.optimizer import Slot

BACKENDS_FILE = "metadata.json"
_OUTSIDE = {
    "embedding": "embedding.word_embeddings",
    "final_norm": "decoder.final_layernorm",
    "lm_head": "output_layer",
}
_MTP = {
    "mtp_join": "eh_proj",
    "mtp_embedding_norm": "enorm",
    "mtp_hidden_norm": "hnorm",
    "mtp_norm": "final_layernorm",
}
_MODULES = {
    "o": "self_attention.linear_proj",
    "q_norm": "self_attention.q_layernorm",
    "k_norm": "self_attention.k_layernorm",
    "latent_q": "self_attention.linear_q_proj",
    "q_a": "self_attention.linear_q_down_proj",
    "q_b": "self_attention.linear_q_up_proj",
    "kv_a": "self_attention.linear_kv_down_proj",
    "kv_b": "self_attention.linear_kv_up_proj",
    "post_attention_norm": "self_attention.linear_proj.post_layernorm",
    "post_mlp_norm": "mlp.linear_fc2.post_layernorm",
    "router": "mlp.router",
}
_PARAMETERS = {
    "sinks": "self_attention.core_attention.softmax_offset",
    "router_balance": "mlp.router.expert_bias",
    "shared_router": "mlp.shared_experts.gate_weight",
}
# A norm is fused into the matrix after it, or is a module of its own.
_NORMS = {
    "attention_norm": ("self_attention.linear_qkv", "input_layernorm"),
    "mlp_norm": ("mlp.linear_fc1", "pre_mlp_layernorm"),
    "q_a_norm": ("self_attention.linear_q_up_proj", "self_attention.q_layernorm"),
    "kv_norm": ("self_attention.linear_kv_up_proj", "self_attention.kv_layernorm"),
}
_BLOCKS = {"": "mlp", "shared": "mlp.shared_experts", "expert": "mlp.experts.experts"}
_HALF_SUFFIXES = {"gate": "_w", "up": "_v", "down": ""}
_LAYER = re.compile(r"(decoder\.layers(?:\.\d+)?|mtp\.layers\.\d+\.transformer_layer)\.(.+)")
# Without this version, Megatron reorders the rows of each qkv matrix as it loads them.
_COMMON_STATE = {"checkpoint_version": 3.0, "iteration": 0}
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


class Megatron(Convention):
    name = "megatron"
    title = "Megatron"
    format = "dcp"
    families = FAMILIES
    known_variants = (
        "te",
        "local",
        "stacked",
        "unstacked",
        "interleaved",
        "zero-centered",
        "one-centered",
    )
    pads_vocab = True

    @property
    def _is_stacked(self) -> bool:
        """Megatron stacks its layers unless they differ, or `moe_layer_freq` is a list."""
        if self.model.is_mixed or "unstacked" in self.variants:
            return False
        return "stacked" in self.variants or not self.model.is_latent

    def lacks(self) -> str | None:
        """It has biases for queries, keys and values, for all matrices, or for none."""
        roles = self.model.biased_roles
        others = roles - {"q", "k", "v"}
        is_everywhere = {"q", "o"} <= roles and not roles.isdisjoint(("down", "expert_down"))
        return "biases on only these matrices" if others and not is_everywhere else None

    def places(self, part: Part) -> list[Place]:
        found = [place._replace(shift=self._shift(part)) for place in self._own_places(part)]
        if part.layer is None:
            return found
        if (mtp := self.model.mtp_index(part)) is not None:
            inner = ("",) if part.role in _MTP else ("transformer_layer.", "mtp_model_layer.")
            stems = [f"mtp.layers.{mtp}.{each}" for each in inner]
            return [place._replace(name=stem + place.name) for stem in stems for place in found]
        stack = (part.layer, len(self.model.spec.layers))
        stacked = [
            place._replace(
                name=f"decoder.layers.{place.name}", axes=f"layer {place.axes}", stack=stack
            )
            for place in found
        ]
        apart = [
            place._replace(name=f"decoder.layers.{part.layer}.{place.name}") for place in found
        ]
        return stacked + apart if self._is_stacked else apart + stacked

    def aliases(self, part: Part) -> list[Place]:
        """Some norms have another name in Megatron's own layers. A loader skips the unused one."""
        if part.role not in _NORMS or not self.variants.isdisjoint(("local", "te")):
            return []
        own = replace(self, variants=self.variants | {"local"}).places(part)[0]
        return [] if own == self.places(part)[0] else [own]

    def _shift(self, part: Part) -> float:
        """Gemma's norms multiply by one plus their weight, as Megatron's do when zero-centered."""
        if not part.role.endswith("norm"):
            return 0
        if self.model.family in GEMMA:
            return int("one-centered" in self.variants)
        return -int("zero-centered" in self.variants)

    def _own_places(self, part: Part) -> Iterator[Place]:
        head = INTERLEAVED if "interleaved" in self.variants else HALVES
        role = part.role
        axes = torch_axes(part, head)
        block, _, matrix = role.rpartition("_")
        if module := _OUTSIDE.get(role) or _MTP.get(role) or _MODULES.get(role):
            is_optional = part == LM_HEAD and self.model.spec.tied
            yield Place(f"{module}.{part.kind}", axes, is_optional=is_optional)
        elif role in _PARAMETERS:
            yield Place(_PARAMETERS[role], axes, is_optional=self.model.is_unused(part))
        elif role in _NORMS:
            fused, own = _NORMS[role]
            names = [f"{fused}.layer_norm_weight", f"{own}.weight"]
            yield from (Place(name, axes) for name in names[:: 1 if self._is_fused(part) else -1])
        elif role in ("q", "k", "v"):
            yield grouped_qkv(f"self_attention.linear_qkv.{part.kind}", part, head)
        elif matrix in ("gate", "up", "down"):
            name = f"{_BLOCKS[block]}.linear_fc{1 + (matrix == 'down')}.{part.kind}"
            axes = torch_axes(part, outputs="{}" if matrix == "down" else "({0} + {0})")
            yield Place(name, f"expert {axes}" if block == "expert" else axes, gate_or_up(part))
            if block == "expert":
                # A model's own state dict, with sequential or with grouped experts.
                apart = name.replace("experts.experts", "experts.local_experts.{expert}")
                grouped = name.replace("experts.experts", "experts") + "{expert}"
                yield from (Place(each, axes, gate_or_up(part)) for each in (apart, grouped))
            # With `singleton_local_shards`, each expert, and each half, has a tensor of its own.
            name = name.replace("experts.experts", "experts.experts.{expert}")
            if block == "expert" or matrix != "down":
                yield Place(name + _HALF_SUFFIXES[matrix], torch_axes(part))

    def _is_fused(self, part: Part) -> bool:
        """Whether a norm has the name of one that Transformer Engine fuses with a matrix.

        Megatron's own layers use those names for the two norms of every layer.
        """
        is_local = "local" in self.variants
        if part.role == "attention_norm":
            return not self.model.is_latent
        if part.role == "mlp_norm":
            is_own = self.model.is_latent if is_local else self.model.is_sparse(part.layer)
            return not is_own
        return not is_local

    def slot(self, source: Slot, is_elementwise: bool) -> Slot | None:
        return Slot(source.kind, f"optimizer.state.{source.kind}.", "") if is_elementwise else None

    def with_arguments(self, arguments: Arguments) -> Convention:
        heads = arguments.get("num_attention_heads")
        if heads is not None and heads != (expected := self.model.sizes(0)["heads"]):
            raise CheckpointError(
                f"the checkpoint was trained with {heads!r:.20} attention heads, but "
                f"{self.model.label} has {expected}; pass its own config"
            )
        for name in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
            if arguments.get(name):
                raise CheckpointError(
                    f"the checkpoint was trained with `{name}`, which orders its experts' rows "
                    "differently; pass a tensor map of your own with --map"
                )
        stated = set()
        if arguments.get("rotary_interleaved"):
            stated.add("interleaved")
        centered = [
            arguments.get("apply_layernorm_1p"),
            arguments.get("layernorm_zero_centered_gamma"),
        ]
        if centered != [None, None]:
            stated.add("zero-centered" if any(centered) else "one-centered")
        return replace(self, variants=self.variants | stated)

    def extra_values(self, names: Collection[str]) -> Mapping[str, object]:
        """An empty `_extra_state` for each module that may ask for one. Others are not read."""
        layers = len(self.model.spec.layers)
        keys = {}
        for name in names:
            module = name.rpartition(".")[0]
            grid: list[tuple[tuple[int, ...], tuple[int, ...]]] = [((), ())]
            modules = [module]
            if found := _LAYER.fullmatch(name):
                if found[1] == "decoder.layers":
                    grid = [((layer,), (layers,)) for layer in range(layers)]
                if ".experts.experts." in name:
                    count = self.model.spec.experts
                    grid = [((*at, n), (*size, count)) for at, size in grid for n in range(count)]
                modules.append(f"{found[1]}.self_attention.core_attention")
            for each in modules[: 1 if ".experts." in name else 2]:
                for at, size in grid:
                    shard = "_".join(".".join(map(str, part)) for part in (at or [0], size or [1]))
                    keys[f"{each}._extra_state/shard_{shard}"] = [None]
        return keys

    def extra_files(self) -> Mapping[str, bytes]:
        backends = json.dumps(_BACKENDS).encode()
        return {MEGATRON_ARGUMENTS: value_archive(_COMMON_STATE), BACKENDS_FILE: backends}

    def advice(self) -> str:
        return (
            "Megatron loads it as DIR/release with --load DIR --finetune, once "
            "DIR/latest_checkpointed_iteration.txt says `release`"
        )
