"""A model's weights by their roles, with the sizes that conventions write their axes in."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from steplens.checkpoint._errors import CheckpointError
from steplens.core.errors import SteplensError
from steplens.core.notes import format_list
from steplens.core.settings import decode_text
from steplens.devices.hardware import expand_user
from steplens.models.attention import Attention, LatentAttention
from steplens.models.blocks import MLP, Experts
from steplens.models.hugging_face import ConfigSource
from steplens.models.layer import Layer
from steplens.models.spec import ModelSpec

DEEPSEEK = "deepseek_v3"
GEMMA = ("gemma", "gemma2", "gemma3_text")
FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gpt_oss"),
    DEEPSEEK,
    *GEMMA,
)
_MAX_FAMILIES_LISTED = 16
_MAX_WEIGHTS = 1 << 20
# The norms of a layer. Gemma 2 and 3 have the last two as well.
_NORMS = ("attention_norm", "mlp_norm", "post_attention_norm", "post_mlp_norm")


class Part(NamedTuple):
    """One weight or bias of the model. That of routed experts stands for all of them."""

    role: str
    """A role of `models.ops.Weight`, or one of its norms."""
    layer: int | None = None
    """Layers for multi-token prediction follow the others."""
    is_bias: bool = False

    @property
    def kind(self) -> str:
        return "bias" if self.is_bias else "weight"


EMBEDDING = Part("embedding")
LM_HEAD = Part("lm_head")


@dataclass(frozen=True, eq=False)
class Architecture:
    family: str
    config: Mapping[str, Any] = field(repr=False)
    """The language model's config."""
    spec: ModelSpec
    path: Path | None
    """The config's file, if it came from one."""

    @classmethod
    def read(cls, source: ConfigSource) -> "Architecture":
        try:
            spec = ModelSpec.from_config(source)
        except SteplensError as error:
            raise CheckpointError(str(error)) from None
        if isinstance(source, Mapping):
            path = None
            config = source
        else:
            path = expand_user(source)
            path = path / "config.json" if path.is_dir() else path
            config = json.loads(decode_text(path.read_bytes()))
        label = path or "the config"
        stated = str(config.get("model_type") or "llama").strip().lower()
        family = "gemma3_text" if stated == "gemma3" else stated
        if family not in FAMILIES:
            raise CheckpointError(
                f"{label} describes a {stated!r:.40}, and the layouts of only "
                f"{format_list(FAMILIES, _MAX_FAMILIES_LISTED)} are known; pass a tensor map of "
                "your own with --map"
            )
        if isinstance(text := config.get("text_config"), Mapping):
            shared = {key: value for key, value in config.items() if key.endswith("_token_id")}
            config = {**shared, **text, "model_type": family, "tie_word_embeddings": spec.tied}
        if len(spec.layers) * max(1, spec.experts) > _MAX_WEIGHTS:
            raise CheckpointError(f"{label} has an absurd number of experts; correct it")
        return cls(family, config, spec, path)

    @property
    def label(self) -> str:
        return str(self.path or "the config")

    @property
    def stated_config(self) -> dict[str, Any]:
        """The config with its family, and the class by which servers choose their own."""
        stem = self.family.removesuffix("_text").title().replace("_", "")
        classes = self.config.get("architectures") or [f"{stem}ForCausalLM"]
        return {**self.config, "model_type": self.family, "architectures": classes}

    def changed(self, fields: Mapping[str, Any]) -> "Architecture":
        """The model with other values for some fields of its config."""
        return replace(self.read({**self.config, **fields}), path=self.path) if fields else self

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """With those for multi-token prediction, which only DeepSeek's checkpoints have."""
        return self.spec.layers + (self.spec.mtp_layers if self.family == DEEPSEEK else ())

    def mtp_index(self, part: Part) -> int | None:
        """The number of the part's layer among those for multi-token prediction, or None."""
        count = len(self.spec.layers)
        return part.layer - count if part.layer is not None and part.layer >= count else None

    def is_sparse(self, layer: int | None) -> bool:
        return layer is not None and "expert" in self.sizes(layer)

    @cached_property
    def is_latent(self) -> bool:
        return any(isinstance(block, LatentAttention) for block in self.spec.blocks())

    @cached_property
    def is_mixed(self) -> bool:
        """Whether some of its layers have experts, and others do not."""
        return len(set(map(self.is_sparse, range(len(self.spec.layers))))) > 1

    @cached_property
    def biased_roles(self) -> set[str]:
        return {part.role for part in self.parts if part.is_bias}

    @cached_property
    def window(self) -> int:
        """The shortest sliding window of its attention, or 0 if it has none."""
        windows = (block.window for block in self.spec.blocks() if isinstance(block, Attention))
        return min(filter(None, windows), default=0)

    def sizes(self, layer: int | None) -> Mapping[str, int]:
        """The size of each name that the axes of a layer's weights may use."""
        return self._sizes[None if layer is None else self.layers[layer]]

    @cached_property
    def _sizes(self) -> dict[Layer | None, Mapping[str, int]]:
        common = {"hidden": self.spec.hidden, "vocab": self.spec.vocab, "pad": 0}
        common["joined"] = 2 * self.spec.hidden
        return {None: common} | {layer: common | _block_sizes(layer) for layer in set(self.layers)}

    @cached_property
    def parts(self) -> list[Part]:
        """All that a checkpoint of it may have, in the model's order."""
        found = [EMBEDDING]
        for index in range(len(self.spec.layers)):
            found += self._layer_parts(index)
        found += [Part("final_norm"), LM_HEAD]
        for index in range(len(self.spec.layers), len(self.layers)):
            found += self._layer_parts(index)
            own = ("mtp_embedding_norm", "mtp_hidden_norm", "mtp_norm", "mtp_embedding", "mtp_head")
            found += [Part(role, index) for role in own]
        return found

    def _layer_parts(self, index: int) -> Iterator[Part]:
        layer = self.layers[index]
        yield from (Part(role, index) for role in _NORMS[: layer.norms or 2])
        for weight in layer.weights:
            role = "latent_q" if weight.role == "q" and self.is_latent else weight.role
            if role == "qk_norm":
                yield from (Part("q_norm", index), Part("k_norm", index))
            elif role == "latent_norm":
                yield from [Part("q_a_norm", index)] if self.sizes(index)["q_rank"] else []
                yield Part("kv_norm", index)
            elif role != "norm":
                yield Part(role, index)
                yield from [Part(role, index, is_bias=True)] if weight.bias else []
            if role == "router":
                yield Part("router_balance", index)

    def twin_of(self, part: Part) -> Part | None:
        """The part that this one is tied to, if it is no weight of its own."""
        if part.role == "mtp_head" and not self.spec.tied:
            return LM_HEAD
        is_tied = part.role in ("mtp_embedding", "mtp_head") or (part == LM_HEAD and self.spec.tied)
        return EMBEDDING if is_tied else None

    def is_unused(self, part: Part) -> bool:
        """Whether the model lacks it, though a trainer may keep one: the bias of the routing."""
        return part.role == "router_balance" and self.family != DEEPSEEK


def _block_sizes(layer: Layer) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for block in layer.blocks:
        if isinstance(block, Attention):
            if block.head_dim % 2:
                raise CheckpointError(f"rotary heads cannot be {block.head_dim} wide; correct that")
            sizes |= {"heads": block.heads, "groups": block.kv_heads, "dim": block.head_dim}
            sizes |= {"per_group": block.heads // block.kv_heads, "pairs": block.head_dim // 2}
        elif isinstance(block, LatentAttention):
            sizes |= {"heads": block.heads, "dim": block.v_dim}
            sizes |= {"q_rank": block.q_rank, "kv_rank": block.kv_rank}
            sizes["latent"] = block.kv_rank + block.rope_dim
            sizes["qk_dim"] = block.head_dim + block.rope_dim
            sizes["kv_dim"] = block.head_dim + block.v_dim
        elif isinstance(block, MLP):
            sizes["ffn"] = block.width
        elif isinstance(block, Experts):
            sizes |= {"expert": block.count, "ffn": block.width, "shared": block.shared_width}
    return sizes
