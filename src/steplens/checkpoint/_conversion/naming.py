"""The name of a safetensors output's files. Libraries find a model's weights by that name."""

import re

from steplens.checkpoint._model_config import CONFIG, read_config
from steplens.checkpoint._source import Source

ADAPTER = "adapter_model"
_DIFFUSERS = "diffusion_pytorch_model"
# Of transformers, peft, diffusers, Mistral's own format and OpenCLIP.
_STEMS = (
    *("model", ADAPTER, _DIFFUSERS, "pytorch_lora_weights", "learned_embeds"),
    *("consolidated", "open_clip_model"),
)
_RENAMED = {"pytorch_model": "model", "open_clip_pytorch_model": "open_clip_model"}
_FILE = re.compile(
    r"(?P<stem>\w+)(?P<variant>\.\w+)??(-\d{5}-of-\d{5})?(?P<late_variant>\.\w+)??"
    r"\.(safetensors|bin)(\.index(?P<index_variant>\.\w+)?\.json)?"
)


def stem_for(source: Source) -> str:
    """What comes before `.safetensors`, with a variant such as `.fp16` if the source has one."""
    found = _FILE.fullmatch(next(iter(source.catalogue.index_files), ""))
    if found and (stem := _RENAMED.get(found["stem"], found["stem"])) in _STEMS:
        return stem + (found["variant"] or found["late_variant"] or found["index_variant"] or "")
    # A format with names of its own still has the library's configuration beside it.
    others = source.other_files()
    if CONFIG in others:
        return _DIFFUSERS if "_diffusers_version" in read_config(source) else "model"
    return ADAPTER if "adapter_config.json" in others else "model"
