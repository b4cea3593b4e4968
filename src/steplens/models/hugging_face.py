"""Reads a transformer's shape from a Hugging Face config, whose keys differ by family."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import format_list
from steplens.core.settings import decode_text
from steplens.devices.hardware import expand_user

_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "electra", "deberta-v2")
_ENCODERS = (*_LIKE_BERT, "modernbert")
_UNGATED = (
    *_LIKE_BERT,
    *("arcee", "jais2", "nanochat", "apertus"),
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "mpt", "falcon"),
    *("phi", "starcoder2", "nemotron", "persimmon", "codegen"),
)
# Each count was compared with the model that transformers builds. A family that is in neither
# list is refused, as a config does not say whether its MLP is gated or what else a layer holds.
_GATED = (
    *("llama", "llama4_text", "mistral", "ministral", "ministral3", "mixtral", "phi3", "phimoe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl"),
    *("qwen2_5_vl_text", "qwen3_vl_text", "deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2"),
    *("gemma", "gemma2", "gemma3_text", "vaultgemma", "gpt_oss", "glm", "glm4", "glm4_moe"),
    *("glm4_moe_lite", "olmo", "olmo2", "olmo3", "olmoe", "flex_olmo", "granite", "granitemoe"),
    *("granitemoeshared", "cohere", "cohere2", "smollm3", "stablelm", "exaone4", "ernie4_5"),
    *("internlm3", "minimax_m2", "seed_oss", "bitnet", "cwm", "diffllama"),
    "modernbert",
)
# A saved config leaves `tie_word_embeddings` out when it has the family's default.
_TIED_BY_DEFAULT = (
    *_ENCODERS,
    *("gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "mpt", "falcon", "starcoder2", "smollm3"),
    *("gemma", "gemma2", "gemma3_text", "vaultgemma", "cohere", "cohere2", "ernie4_5"),
)
_EMBEDDING_WIDTHS = ("word_embed_proj_dim", "embedding_size")
_IRRELEVANT_KEYS = re.compile(
    r"_token_(id|index)$|drop|_eps|^rope_|^rotary|initializer|pretraining_tp|max_window_layers"
)
_MAX_FIELDS_LISTED = 8
# Where these are left out, transformers does not take the hidden size over the heads.
_HEAD_DIMS = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "vaultgemma"), 256),
    **dict.fromkeys(("qwen3", "qwen3_vl_text", "llama4_text", "ministral3", "minimax_m2"), 128),
    **dict.fromkeys(("glm", "glm4", "ernie4_5", "seed_oss", "cwm", "internlm3"), 128),
    "gpt_oss": 64,
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
# Keys that a config must have, by a pattern for its family: transformers would not default to 0.
_REQUIRED_BY_FAMILY = {
    ("num_key_value_heads",): (
        r"gemma|qwen|mi[sx]tral|ministral|glm(4|4_moe)?$|llama4|gpt_oss|phimoe|minimax|smollm3"
        r"|stablelm|starcoder2|seed_oss|internlm3|ernie|exaone|bitnet|cwm"
    ),
    _EXPERT_COUNTS: r"moe|mixtral|deepseek|kimi|llama4|gpt_oss|minimax|flex_olmo",
    ("kv_lora_rank",): r"deepseek|kimi|moe_lite",
    ("q_lora_rank",): r"deepseek|kimi|moe_lite",
    ("v_head_dim",): r"deepseek|kimi|moe_lite",
    ("n_shared_experts",): r"deepseek|kimi|glm4_moe",
    ("first_k_dense_replace", "mlp_layer_types"): r"deepseek_v3|kimi|glm4_moe",
    ("moe_intermediate_size",): r"deepseek|kimi|glm4_moe|qwen._moe",
    ("shared_expert_intermediate_size",): r"qwen2_moe",
}
_NOT_ATTENTION = ("mamba", "ssm_", "linear_num_", "linear_attn")
_MAX_FILE_BYTES = 2**24


class _HuggingFaceConfig:
    """Checked access to a config's values, which remembers the keys that were read."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.table = table
        self._read_keys: set[str] = set()

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.table.get(key)
        if value is None:
            return default
        word = str(value).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise SteplensError(f"`{key}` is {value!r:.40}; give true or false")
        return word in ("true", "1")

    def unread_sizes(self) -> list[str]:
        """List the whole-number fields that nothing has read, and that may shape a layer."""
        return [
            f"`{key}`"
            for key, value in self.table.items()
            if type(value) is int and value and key not in self._read_keys
            if not _IRRELEVANT_KEYS.search(str(key))
        ]

    def optional(self, *keys: str) -> int:
        """Return the value of the first key that is set, or 0."""
        self._read_keys.update(keys)
        key = next((key for key in keys if self.table.get(key) is not None), None)
        if key is None:
            return 0
        value = self.table[key]
        if type(value) not in (int, float) or not 0 <= value < 2**40 or value % 1:
            raise SteplensError(f"`{key}` is {value!r:.40}; give a whole number")
        return int(value)

    def required(self, *keys: str) -> int:
        if value := self.optional(*keys):
            return value
        raise SteplensError(f"`{keys[0]}` is missing or 0; pass the config.json of a transformer")


def read_shape(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Transformer`. A multimodal model gives its language model's."""
    table = dict(source) if isinstance(source, Mapping) else _read_json(expand_user(source))
    is_tied_outside = _HuggingFaceConfig(table).flag("tie_word_embeddings")
    for part in ("text_config", "attn_config", "ffn_config"):
        if isinstance(table.get(part), Mapping):
            table |= {key: value for key, value in table[part].items() if value not in (None, "")}
    if is_tied_outside:
        table["tie_word_embeddings"] = True
    family = str(table.get("model_type") or "").strip().lower()
    config = _HuggingFaceConfig(table)
    if config.flag("is_encoder_decoder"):
        raise SteplensError("`is_encoder_decoder` is set; only a single stack is modelled")
    if other := next((key for key in table if str(key).startswith(_NOT_ATTENTION)), None):
        raise SteplensError(f"`{other}` implies layers without attention, which are not modelled")
    if not family or family in (*_GATED, *_UNGATED):
        shape = _shape(config, family)
        for keys, families in _REQUIRED_BY_FAMILY.items():
            if re.search(families, family) and not table.keys() & keys:
                raise SteplensError(f"`{keys[0]}` is missing, which {family} models have; add it")
        if family or not config.unread_sizes():
            return shape
    raise _unknown_family_error(config, family)


def _unknown_family_error(config: _HuggingFaceConfig, family: str) -> SteplensError:
    with suppress(SteplensError):
        _shape(config, family)
    unread = config.unread_sizes()
    fields = f", nor what {format_list(unread, _MAX_FIELDS_LISTED)} add to them" if unread else ""
    stated = f"is {family!r:.40}" if family else "is missing"
    return SteplensError(
        f"`model_type` {stated}, so its layers are not known{fields}; if they are those of a known "
        "family, such as llama, gpt2, mixtral or deepseek_v3, set `model_type` to that"
    )


def _shape(config: _HuggingFaceConfig, family: str) -> dict[str, Any]:
    table = config.table
    hidden = config.required("hidden_size", "n_embd", "d_model", "n_embed")
    heads = config.required("num_attention_heads", "n_head", "n_heads", "num_heads")
    layers = config.required("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    kv_heads = config.optional("num_key_value_heads", "num_kv_heads", "kv_n_heads") or heads
    has_multi_query = family in ("falcon", "gpt_bigcode")
    if config.flag("new_decoder_architecture"):
        kv_heads = config.optional("num_kv_heads") or heads
    elif config.flag("multi_query", has_multi_query):
        kv_heads = 1
    elif has_multi_query:
        kv_heads = heads
    widths = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
    if family in _UNGATED:
        ffn = config.optional(*widths) or hidden * (config.optional("expansion_ratio") or 4)
    else:
        ffn = config.optional("intermediate_size_mlp") or config.required(*widths)
    # This adds weights that `Transformer` has no field for.
    if config.flag("add_cross_attention"):
        raise SteplensError("`add_cross_attention` is set, and those weights are not modelled")
    for key in _EMBEDDING_WIDTHS:
        if config.optional(key) not in (0, hidden):
            raise SteplensError(f"`{key}` differs from the hidden size, which is not modelled")
    max_seq_len = config.optional("max_position_embeddings", "n_positions", "max_seq_len")
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": config.optional("v_head_dim", "head_dim")
        or _HEAD_DIMS.get(family, hidden // heads),
        "ffn": ffn,
        "vocab": config.required("vocab_size"),
        "gated": family not in _UNGATED,
        "tied": config.flag("tie_word_embeddings", family in _TIED_BY_DEFAULT),
        "causal": family not in _ENCODERS,
        "activation": str(table.get("hidden_act") or table.get("activation_function") or "silu"),
        "window": _window(config, family),
        "max_seq_len": max_seq_len or None,
        "q_rank": config.optional("q_lora_rank"),
        "kv_rank": config.optional("kv_lora_rank"),
        "rope_dim": config.optional("qk_rope_head_dim"),
        **_experts(config, family, layers),
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            table = json.loads(decode_text(file.read(_MAX_FILE_BYTES)))
    except OSError as error:
        raise SteplensError(f"{os_reason(error)}; pass a config.json on this machine") from None
    except (ValueError, RecursionError) as error:
        raise SteplensError(f"not JSON ({error}); pass the model's config.json") from None
    if not isinstance(table, dict):
        raise SteplensError("not a JSON object; pass the model's config.json")
    return table


def _window(config: _HuggingFaceConfig, family: str) -> int | None:
    """Return the attention window if all layers have it. Any other model counts as having none."""
    table = config.table
    is_mixed = "full_attention" in str(table.get("layer_types")) or family.startswith("gemma")
    if is_mixed or not config.flag("use_sliding_window", True) or "sliding_window_pattern" in table:
        return None
    return config.optional("sliding_window") or None


def _experts(config: _HuggingFaceConfig, family: str, layers: int) -> dict[str, int]:
    count = config.optional(*_EXPERT_COUNTS)
    if count < 2:
        return {}
    width = config.required("moe_intermediate_size", "intermediate_size", "ffn_hidden_size")
    shared = config.optional("n_shared_experts", "num_shared_experts") or int("llama4" in family)
    return {
        "experts": count,
        "active_experts": config.required("num_experts_per_tok", "moe_top_k", "experts_per_token"),
        "expert_ffn": width,
        "shared_ffn": config.optional("shared_expert_intermediate_size", "shared_intermediate_size")
        or shared * width,
        "dense_layers": layers - _sparse_layers(config, layers),
    }


def _sparse_layers(config: _HuggingFaceConfig, layers: int) -> int:
    """Count the layers with experts. A list of them overrules the rule that it was made from."""
    every = config.optional("decoder_sparse_step", "interleave_moe_layer_step") or 1
    first = config.optional("first_k_dense_replace")
    if isinstance(kinds := config.table.get("mlp_layer_types"), list):
        return kinds[:layers].count("sparse")
    if isinstance(positions := config.table.get("moe_layers"), list):
        return sum(type(layer) is int and layer < layers for layer in positions)
    dense = config.table.get("mlp_only_layers")
    sparse = layers // every - min(first, layers) // every
    for layer in dense if isinstance(dense, list) else ():
        sparse -= type(layer) is int and first <= layer < layers and not (layer + 1) % every
    return sparse
