"""Refuses a renaming that gives one framework's weights the names of another's layout."""

import re
from collections.abc import Mapping

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint.conventions.translation import CONVENTIONS

# The names of the matrices that make queries and keys.
_QUERIES = {
    "hf": re.compile(r"self_attn\.(q|k|q_b|qkv)_proj\.weight$"),
    "torchtitan": re.compile(r"attention\.(qkv_linear\.)?w(q|k|q_b|qkv)\.weight$"),
    "megatron": re.compile(r"self_attention\.linear_(qkv|q_proj|q_up_proj)\.weight$"),
    "maxtext": re.compile(r"[aA]ttention(_local|_global)?\.(query|key|wq_b)\.kernel(\.value)?$"),
}
# Qwen 3's norms, gpt-oss's sinks and DeepSeek's latent show a torchtitan model that is no Llama.
_NOT_LLAMA = re.compile(r"(attention|self_attn)\.(q_norm|sinks|wkv_a|kv_a_proj)")
_EXPERTS = re.compile(r"experts\.")


def _convention_of(name: str) -> str | None:
    return next((key for key, pattern in _QUERIES.items() if pattern.search(name)), None)


def require_same_layout(new_names: Mapping[str, str], all_names: list[str]) -> None:
    """Raises if the renaming would pass weights off as laid out in a way that they are not."""
    for old, new in new_names.items():
        if old == new or not (source := _convention_of(old)):
            continue
        if (target := _convention_of(new)) in (None, source):
            continue
        if cause := _difference({source, target}, f"{old} {new}", all_names):
            raise CheckpointError(
                f"renaming {old!r} to {new!r} would give a wrong model, as "
                f"{CONVENTIONS[source].title} and {CONVENTIONS[target].title} {cause}; pass "
                f"--to {target} --config config.json in place of --rename"
            )


def _difference(pair: set[str | None], names: str, all_names: list[str]) -> str | None:
    if "maxtext" in pair:
        return "order the axes of a matrix differently"
    is_llama = not any(map(_NOT_LLAMA.search, all_names))
    if "torchtitan" in pair and is_llama:
        return "order the rows of rotary heads differently"
    if "megatron" in pair or re.search(r"qkv(_proj)?\.weight", names):
        return "join their matrices differently"
    return "lay out their experts differently" if any(map(_EXPERTS.search, all_names)) else None
