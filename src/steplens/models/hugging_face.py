"""Reads a model from a Hugging Face config, whose fields mean what its family says."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from steplens.core.errors import SteplensError, check_type, os_reason
from steplens.core.notes import format_list
from steplens.core.settings import decode_text
from steplens.devices.hardware import expand_user
from steplens.models.blocks import Projections
from steplens.models.families import Family, Scope, family, family_names
from steplens.models.layer import Layer
from steplens.models.ops import Weight, vector

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
_Model = TypeVar("_Model")

# A field that matches one of these adds weights, so a family that reads none like it is refused.
_STRUCTURAL_FIELDS = (
    r"^mamba_|^ssm_|^state_size$",
    r"^linear_(num|attn_config)",
    r"^(num_local|num|n_routed|moe_num)_experts$",
    r"^kv_lora_rank$",
    r"^index_topk$",
    r"^block_configs$",
    r"^is_encoder_decoder$",
    r"^add_cross_attention$",
)
_IRRELEVANT_FIELDS = re.compile(
    r"_token_(id|index)$|drop|_eps|^rope_|^rotary|initializer|pretraining_tp|max_window_layers"
)
_TOWER_FIELDS = ("vision_config", "audio_config")
_MAX_FIELDS_LISTED = 8
_MAX_FILE_BYTES = 2**24
_MAX_LAYERS = 4096


def read_model(source: ConfigSource, make: Callable[..., _Model]) -> _Model:
    """Read a config, and pass the fields of a `ModelSpec` to `make`."""
    check_type("config", source, str | os.PathLike | Mapping, "pass the path of a config.json")
    try:
        config = source if isinstance(source, Mapping) else _read_json(expand_user(source))
        model: _Model = _read(config, make)
    except SteplensError as error:
        where = "the config" if isinstance(source, Mapping) else os.fspath(source)
        raise SteplensError(f"{where}: {error}") from None
    return model


def _model_type(config: Mapping[str, Any], default: str = "") -> str:
    return str(config.get("model_type") or default).strip().lower()


def _read(config: Mapping[str, Any], make: Callable[..., Any], default_type: str = "") -> Any:
    name = _model_type(config, default_type)
    known = family(name) if name in family_names() else None
    if known and "text_type" not in known.formulas:
        return _read_stack(known, config, make)
    if known or isinstance(config.get("text_config"), Mapping):
        return _read_multimodal(known or family("_multimodal"), config, make)
    # Without a family, only a config that has nothing beyond Llama's fields is taken for one.
    plain = replace(family("llama"), defaults={})
    unread = [
        f"`{key}`"
        for key, value in config.items()
        if type(value) is int and value and key not in plain.fields
        if not _IRRELEVANT_FIELDS.search(str(key))
    ]
    if not name and not unread:
        return _read_stack(plain, config, make)
    fields = f", nor what {format_list(unread, _MAX_FIELDS_LISTED)} add to them" if unread else ""
    stated = f"is {name!r:.40}" if name else "is missing"
    raise SteplensError(
        f"`model_type` {stated}, so its layers are not known{fields}; if they are those of a known "
        "family, such as llama, gpt2, mixtral or deepseek_v3, set `model_type` to that"
    )


def _read_multimodal(wrapper: Family, config: Mapping[str, Any], make: Callable[..., Any]) -> Any:
    """Read the language model in `text_config`, and add the towers that the family describes."""
    text_type = Scope(wrapper, config)["text_type"]
    text_config = config.get("text_config")
    if not isinstance(text_config, Mapping):
        if "hidden_size" not in config:
            raise SteplensError("`text_config` is missing; pass the model's whole config.json")
        # Older files keep the language model's fields at the top.
        text_config = {**config, "model_type": text_type}
    text = _read({**text_config, "text_config": None}, make, text_type or _model_type(config))
    scope = Scope(wrapper, config, text=text, **_tower_reader(config, make))
    return replace(
        text,
        tied=scope.flag("tied"),
        towers=text.towers + tuple(scope["towers"]),
        inputs=text.inputs + _weights(scope, "inputs"),
        omitted=_omitted(scope),
    )


def _tower_reader(config: Mapping[str, Any], make: Callable[..., Any]) -> dict[str, Any]:
    def tower(field: str, default_type: str) -> Any:
        part = config.get(field) or {}
        # A tower's own `model_type` is often its parent's.
        name = _model_type(part) if _model_type(part).endswith("_vision_model") else default_type
        if name not in family_names():
            raise SteplensError(f"`{field}` is a {name!r:.40}, which is not known; remove it")
        return _read_stack(family(name), part, make)

    return {"tower": tower}


def _omitted(scope: Scope) -> tuple[str, ...]:
    described = str(scope.family.formulas)
    towers = (key for key in _TOWER_FIELDS if scope.config.get(key) and key not in described)
    return (*towers, *scope["omitted"])


def _weights(scope: Scope, name: str) -> tuple[Weight, ...]:
    weights = tuple(scope[name])
    if not all(type(size) is int and size >= 0 for weight in weights for size in weight[1:3]):
        raise scope.error(name, "must give whole numbers")
    return tuple(weight for weight in weights if weight.parameters)


def _read_stack(family: Family, config: Mapping[str, Any], make: Callable[..., Any]) -> Any:
    scope = Scope(family, config, **_tower_reader(config, make))
    hidden = scope.size("hidden", minimum=1)
    count = scope.size("layers", minimum=1)
    if count > _MAX_LAYERS:
        raise scope.error("layers", f"must give at most {_MAX_LAYERS} layers")
    _refuse_other_layers(scope)
    layers = tuple(_read_layer(family, config, index) for index in range(count))
    mtp_layers = min(scope.size("mtp_depth"), _MAX_LAYERS)
    return make(
        hidden=hidden,
        vocab=scope.size("vocab", minimum=scope.flag("lm_head")),
        layers=layers,
        tied=scope.flag("tied"),
        lm_head=scope.flag("lm_head"),
        embedding_width=scope.size("embedding_width"),
        inputs=_weights(scope, "inputs"),
        outputs=_weights(scope, "outputs"),
        mtp_layers=(_read_mtp_layer(family, config, layers),) * mtp_layers if mtp_layers else (),
        towers=tuple(scope["towers"]),
        omitted=_omitted(scope),
        max_seq_len=scope.size("max_length") or None,
        caps_logits=bool(scope["logit_cap"]),
    )


def _refuse_other_layers(scope: Scope) -> None:
    known = scope.family.fields
    refused = [key for key in scope["refused"] if scope[key]]
    for pattern in _STRUCTURAL_FIELDS:
        if not any(re.search(pattern, key) for key in known):
            stated = (key for key, value in scope.config.items() if value)
            refused += [key for key in stated if re.search(pattern, str(key))]
    if refused:
        raise SteplensError(
            f"`{refused[0]}` implies weights that are not modelled for this `model_type`; check "
            "that, or remove the field to plan without them"
        )


def _layer_scope(family: Family, config: Mapping[str, Any], index: int) -> Scope:
    overrides = config.get("per_layer_config")
    for key, own in overrides.items() if isinstance(overrides, Mapping) else ():
        if str(key).lstrip("0") == str(index).lstrip("0") and isinstance(own, Mapping):
            config = {**config, **own}
    return Scope(family, config, i=index)


def _read_layer(family: Family, config: Mapping[str, Any], index: int) -> Layer:
    scope = _layer_scope(family, config, index)
    if (mixer := f"mixers.{scope['kind']}") not in family.formulas:
        raise scope.error("kind", f"names a layer that is not modelled: {scope['kind']!r:.40}")
    blocks: list[Any] = []
    for name in ("before", mixer, "feed_forward", "after"):
        found = scope[name]
        blocks += found if isinstance(found, tuple) else [found]
    blocks = [block for block in blocks if block and block != Projections(())]
    norms = None if scope["norms"] is None else scope.size("norms")
    return Layer(
        hidden=scope.size("hidden"),
        blocks=tuple(blocks),
        norm=scope["norm"],
        norms=norms,
        streams=scope.size("streams", minimum=1),
    )


def _read_mtp_layer(family: Family, config: Mapping[str, Any], layers: tuple[Layer, ...]) -> Layer:
    """It joins the last hidden state with the next token's embedding, and runs one more layer."""
    last = layers[-1]
    blocks = _layer_scope(family, config, len(layers) - 1)["mtp_blocks"] or last.blocks
    join = Weight("mtp_join", last.hidden, 2 * last.hidden), vector("norm", 3 * last.hidden)
    return replace(last, blocks=(Projections(join), *blocks))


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
