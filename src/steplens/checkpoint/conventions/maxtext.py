"""MaxText: Flax's transposed kernels, layers stacked for a scan, and constants folded in."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from steplens.checkpoint._dtypes import numpy_dtype
from steplens.checkpoint._model import KeyPath
from steplens.checkpoint.conventions.architecture import DEEPSEEK, FAMILIES, GEMMA, Part
from steplens.checkpoint.conventions.base import (
    HALVES,
    INTERLEAVED,
    Convention,
    Place,
    axes_of,
)
from steplens.checkpoint.mapping.notation import split_axes
from steplens.checkpoint.mapping.optimizer import Slot

_ATTENTION = {
    "q": "query",
    "k": "key",
    "v": "value",
    "o": "out",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
    "latent_q": "query",
    "q_a": "wq_a",
    "q_a_norm": "q_norm",
    "q_b": "wq_b",
    "kv_a": "wkv_a",
    "kv_norm": "kv_norm",
    "kv_b": "wkv_b",
}
_NORMS = {
    "attention_norm": "pre_self_attention_layer_norm",
    "mlp_norm": "post_self_attention_layer_norm",
}
_GEMMA_NORMS = {
    "attention_norm": "pre_self_attention_norm",
    "post_attention_norm": "post_self_attention_norm",
    "mlp_norm": "pre_ffw_norm",
    "post_mlp_norm": "post_ffw_norm",
}
_MATRICES = {"gate": "wi_0", "up": "wi_1", "down": "wo"}
_DEEPSEEK_BLOCK = "DeepSeekMoeBlock_0"
_EXPERT_BLOCKS = {
    "mixtral": "MoeBlock_0",
    "qwen3_moe": "moe_block",
    "gpt_oss": "GptOssMlp",
    DEEPSEEK: f"{_DEEPSEEK_BLOCK}.MoeBlock_0",
}
# A scan runs over blocks of this many layers.
_PERIODS = {"gpt_oss": 2, "gemma3_text": 6}
_MOMENTS = {"exp_avg": "mu", "exp_avg_sq": "nu"}


class MaxText(Convention):
    name = "maxtext"
    title = "MaxText"
    format = "orbax"
    families = tuple(family for family in FAMILIES if family != "qwen2_moe")
    known_variants = ("unscanned", "interleaved", "halves")
    sliding_families = ("gpt_oss", "gemma2", "gemma3_text")
    pads_vocab = True
    prefix = "params.params."

    @property
    def _is_interleaved(self) -> bool:
        """MaxText turns neighbours only in the rotary embedding that has Llama 3.1's scaling."""
        config = self.model.config
        stated = (config.get(key) for key in ("rope_parameters", "rope_scaling"))
        is_scaled = any(isinstance(s, Mapping) and s.get("rope_type") == "llama3" for s in stated)
        return "interleaved" in self.variants or (is_scaled and "halves" not in self.variants)

    def places(self, part: Part) -> list[Place]:
        if part.role == "embedding":
            scale = self._embedding_scale()
            return [Place("token_embedder.embedding", "(vocab + pad) hidden", scale=scale)]
        if part.role == "lm_head":
            head = Place("decoder.logits_dense.kernel", "hidden (vocab + pad)")
            return [head._replace(is_optional=self.model.spec.tied)]
        shift = int(self.model.family in GEMMA and part.role.endswith("norm"))
        if part.layer is None:
            return [Place("decoder.decoder_norm.scale", "hidden", shift=shift)]
        if self.model.mtp_index(part) is not None or not (own := self._own_place(part)):
            return []
        if self.model.family == "gemma2":
            module, dot, rest = own.name.partition(".")
            own = own._replace(
                name=f"{module}_{'global' if part.layer % 2 else 'local'}{dot}{rest}"
            )
        first, *others = split_axes(own.axes)
        found = [
            own._replace(
                name=f"decoder.{stem}.{own.name}",
                axes=" ".join([first, "layer", *others]) if stack else own.axes,
                stack=stack,
                shift=shift,
            )
            for stem, stack in self._layer_stems(part.layer)
        ]
        return found[1:] + found[:1] if "unscanned" in self.variants else found

    def lacks(self) -> str | None:
        model = self.model
        if model.biased_roles and model.family not in ("qwen2", "gpt_oss"):
            return "biases"
        if model.family in ("gemma2", "gpt_oss") and len(model.spec.layers) % 2:
            return "an odd number of layers"
        if model.is_mixed and (model.family != DEEPSEEK or model.is_sparse(0)):
            return "dense layers among those with experts"
        return None

    def _layer_stems(self, layer: int) -> Iterator[tuple[str, tuple[int, int] | None]]:
        """A layer's name with its place in a scan, and then its names without a scan."""
        model = self.model
        count = len(model.spec.layers)
        group = "layers"
        if model.family == DEEPSEEK:
            alike = [n for n in range(count) if model.is_sparse(n) == model.is_sparse(layer)]
            group = "moe_layers" if model.is_sparse(layer) else "dense_layers"
            layer = alike.index(layer)
            count = len(alike)
        elif model.family == "gemma2":
            layer //= 2
            count = -(-count // 2)
        period = _PERIODS.get(model.family)
        if period is None:
            yield group, (layer, count)
        elif layer < count - count % period:
            yield f"layers.layers_{layer % period}", (layer // period, count // period)
        else:
            yield f"layers_remainder.layers_{layer % period}", None
        yield f"{group}_{layer}", None
        yield f"{group}.{layer}", None

    def _own_place(self, part: Part) -> Place | None:
        family = self.model.family
        role = part.role
        outputs, inputs = axes_of(role, INTERLEAVED if self._is_interleaved else HALVES)
        leaf = "bias" if part.is_bias else "kernel" if inputs else "scale"
        inputs = "" if part.is_bias else inputs
        attention = "GptOssAttention" if family == "gpt_oss" else "self_attention"
        experts = _EXPERT_BLOCKS.get(family)
        block, _, matrix = role.rpartition("_")
        if role in _ATTENTION:
            name = f"{attention}.{_ATTENTION[role]}.{leaf}"
            axes = f"{_with_head_axis(inputs)} {_with_head_axis(outputs)}"
            return Place(name, axes, scale=self._query_scale() if role == "q" else 1)
        axes = f"{inputs} {outputs}"
        if role == "sinks":
            return Place(f"{attention}.sinks", axes)
        if role in _GEMMA_NORMS:
            return Place(f"{(_GEMMA_NORMS if family in GEMMA else _NORMS)[role]}.scale", axes)
        if role == "router":
            return Place(f"{experts}.gate.{leaf}", axes)
        if role == "router_balance":
            return None if self.model.is_unused(part) else Place(f"{experts}.gate.bias", axes)
        if block == "expert":
            suffix = "_bias" if part.is_bias else ""
            return Place(f"{experts}.{_MATRICES[matrix]}{suffix}", f"expert {axes}")
        module = f"{_DEEPSEEK_BLOCK}.shared_experts" if block else "mlp"
        return Place(f"{module}.{_MATRICES[matrix]}.{leaf}", axes)

    def _query_scale(self) -> float:
        """In these families, MaxText's attention leaves the scaling of the scores to the weight."""
        width = self.model.sizes(0)["dim"]
        if self.model.family == "gemma2":
            width = self.model.config.get("query_pre_attn_scalar") or 256
        elif self.model.family not in ("llama", "mistral", "mixtral", "gemma"):
            return 1
        return 1 / math.sqrt(width)

    def _embedding_scale(self) -> float:
        if self.model.family not in GEMMA:
            return 1
        # As transformers does for weights in bfloat16, MaxText rounds Gemma 3's factor.
        dtype = "bfloat16" if self.model.family == "gemma3_text" else "float32"
        return float(np.array(math.sqrt(self.model.spec.hidden), numpy_dtype(dtype)))

    def slot(self, source: Slot, is_elementwise: bool) -> Slot | None:
        moment = _MOMENTS.get(source.kind)
        return Slot(source.kind, f"opt_state.0.{moment}.params.", "") if moment else None

    def path_of(self, name: str) -> KeyPath:
        return tuple(int(key) if key.isdigit() else key for key in name.split("."))

    def extra_values(self, names: Collection[str]) -> Mapping[str, object]:
        return {"step": 0}

    def advice(self) -> str:
        settings = [f"scan_layers={str('unscanned' not in self.variants).lower()}"]
        if self._is_interleaved:
            settings.append("rope_type=llama3.1")
        if self.model.spec.tied and self.model.family not in GEMMA:
            settings.append("logits_via_embedding=true normalize_embedding_logits=false")
        return f"MaxText loads it as load_parameters_path, with {' '.join(settings)}"


def _with_head_axis(axes: str) -> str:
    """A kernel has one axis for the heads and one for their elements."""
    names = axes.strip("()").split()
    count = sum(name in ("heads", "groups", "per_group") for name in names)
    if count and count < len(names):
        return f"({' '.join(names[:count])}) ({' '.join(names[count:])})"
    return axes
