"""The `config.json` beside a Hugging Face model's weights."""

import json
from collections.abc import Iterator
from typing import Any

from steplens.checkpoint._source import Source

CONFIG = "config.json"
QUANTIZATION_KEY = "quantization_config"
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MAX_BYTES = 1 << 24


def read_config(source: Source) -> dict[str, Any]:
    """Empty if there is none that a library could read."""
    found = source.folder.stat(CONFIG)
    if found is None or found.size > _MAX_BYTES:
        return {}
    try:
        config = json.loads(source.folder.read(CONFIG))
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def values_of(document: Any, key: str) -> Iterator[Any]:
    """Each value other than null that the key has, at any depth."""
    pending = [document]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if node.get(key) is not None:
                yield node[key]
            pending += node.values()


def updated(config: dict[str, Any], dtype: str | None, is_dequantized: bool) -> dict[str, Any]:
    """The config of the model after a cast. A multimodal model has one for each part too."""
    result = {}
    for key, value in config.items():
        if key == QUANTIZATION_KEY:
            if not is_dequantized:
                result[key] = value
        elif dtype and key in _DTYPE_KEYS and isinstance(value, str):
            result[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            result[key] = updated(value, dtype, is_dequantized)
        else:
            result[key] = value
    return result
