"""Which weight each tensor of a peft LoRA adapter changes, and by peft's rules how much.

Every tensor of the adapter is folded in, or the merge is refused by that tensor's name.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Annotated, Any, NamedTuple

import msgspec

from steplens.checkpoint._casting import CONFIG_FILE, CastPlan, Quantization, read_config
from steplens.checkpoint._computed import is_computed
from steplens.checkpoint._dtypes import is_floating, itemsize_of
from steplens.checkpoint._errors import CheckpointError, parsing
from steplens.checkpoint._lora import AdapterFile, Merged, Replaced, Shifted, Update, WithRows
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Shape
from steplens.checkpoint._storage import PathOrUrl, folder_at
from steplens.checkpoint.selection import prefixes
from steplens.checkpoint.source import CheckpointSource
from steplens.core.notes import Notes, format_list

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
# A state dict that peft did not save itself still has the adapter's name, as in `lora_A.default`.
_PART = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(?:\.base_layer)*)\.(?:"
    r"(?P<factor>lora_[AB])(?:\.default)?\.(?P<leaf>weight|bias)"
    r"|(?P<other>lora_embedding_[AB]|lora_magnitude_vector)(?:\.default)?(?:\.weight)?"
    r"|(?:token_adapter\.)?(?P<tokens>trainable_tokens_delta)(?:\.default)?)"
)
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter|modules_to_save(?:\.default)?)(?=\.)")
# Keys that only wrap a model, and differ between transformers' files and its modules.
_CONTAINERS = {"base_model", "base_layer", "model", "transformer", "language_model", "module"}
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|embed_in|shared)\.weight$")
_HEAD = "lm_head.weight"
_HAS_HEAD = re.compile(r"CausalLM|LMHead|ConditionalGeneration")
# The others take their starting values out of the base's weights, and change those.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_VARIANT_KEY = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
_FOLDABLE_KEYS = {"use_rslora", "use_dora", "eva_config", "runtime_config", "velora_config"}
# These only say how the weights were first set, which `init_lora_weights` says too.
_FOLDABLE_KEYS |= {"loftq_config", "corda_config", "lora_ga_config", "astra_config"}
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
_TRANSPOSED_EXPERTS = ("gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter")
# transformers fuses these when it loads a file that has a weight for each expert.
_EXPERT_WEIGHTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
_MAX_PARAMETERS_OF_A_MODULE = 6
_Rank = Annotated[int, msgspec.Meta(gt=0)]


class _LoraConfig(msgspec.Struct):
    """What of `adapter_config.json` decides a merge, with peft's defaults."""

    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    use_dora: bool | None = False
    fan_in_fan_out: bool | None = False
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool | None = False
    task_type: str | None = None
    peft_version: str | None = None

    def rank_and_scaling(self, name: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, name, self.r)
        alpha = _by_pattern(self.alpha_pattern, name, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _by_pattern(patterns: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    """The value of the first regular expression that matches the name's last keys."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.match(rf"(.*\.)?({pattern})$", name):
                return value
        except re.error:
            raise CheckpointError(
                f"{pattern!r:.60} in {ADAPTER_CONFIG} is no regular expression; correct it"
            ) from None
    return default


def _ends_with(name: str, endings: Iterable[str] | None) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


@dataclass
class Adapter:
    """An open adapter, with its tensors sorted by what they are."""

    label: str
    file: AdapterFile
    config: _LoraConfig
    modules: dict[str, dict[int, dict[str, Tensor]]]
    """For each module, by how deep peft has wrapped it, the adapter's tensors by their role."""
    saved: dict[str, Tensor]
    """Tensors that take the place of the model's, by the model's name for them."""

    @classmethod
    def open(cls, path: PathOrUrl, base: CheckpointSource) -> "Adapter":
        source = open_adapter_weights(path, base)
        adapter = cls(source.label, AdapterFile(source), _read_lora_config(source), {}, {})
        source.stat_files()
        source.require_entries(source.names)
        for name in source.names:
            adapter._add(name.removeprefix(_PREFIX), source.entry(name))
        if not (adapter.modules or adapter.saved):
            raise CheckpointError(f"{source.label} holds no weights; pass a trained adapter")
        return adapter

    def _add(self, name: str, entry: Any) -> None:
        part = _PART.fullmatch(name)
        if not isinstance(entry, Tensor) or not entry.nbytes or (not part and "lora_" in name):
            is_empty = isinstance(entry, Tensor) and not entry.nbytes
            cause = (
                "is empty, as a save of one rank's shards leaves it" if is_empty else "is unknown"
            )
            raise self.refusal(f"its {entry.name!r} {cause}")
        if not part:
            # peft keeps the module that one of `modules_to_save` has taken the place of.
            if ".original_module." not in name:
                self.saved[_WRAPPERS.sub("", name)] = entry
            return
        if not is_floating(entry.dtype):
            raise self.refusal(f"its {entry.name!r} is {entry.dtype}")
        role = part["other"] or part["tokens"] or f"{part['factor']}.{part['leaf']}"
        wrappers = self.modules.setdefault(part["module"], {})
        wrappers.setdefault(part["wrappers"].count("."), {})[role] = entry

    def refusal(self, cause: str, advice: str = "merge it with peft") -> CheckpointError:
        return CheckpointError(f"cannot merge {self.label}: {cause}; {advice}")

    def fits(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the tensors are named as the model that it was trained on names them."""
        modules = _NameIndex(prefix for tensor in tensors for prefix in prefixes(tensor.name))
        return any(map(modules.find, self.modules))


def open_adapter_weights(path: PathOrUrl, base: CheckpointSource) -> CheckpointSource:
    """The adapter's own file. A trainer's folder has others beside it, such as the optimizer's."""
    follow_links = getattr(base.folder, "follow_links", False)
    folder = folder_at(path, None, follow_links)
    name = next((name for name in _ADAPTER_FILES if name in folder.names()), None)
    found = folder.where(name) if name else path
    return CheckpointSource.open(found, None, follow_links, base.checksums)


def _read_lora_config(source: CheckpointSource) -> _LoraConfig:
    where = source.folder.where(ADAPTER_CONFIG)
    if not source.folder.stat(ADAPTER_CONFIG):
        raise CheckpointError(
            f"{where} is missing, and only it tells how to scale the adapter; pass the folder "
            "that peft's save_pretrained wrote"
        )
    with parsing(where, "adapter configuration"):
        stated = json.loads(source.folder.read(ADAPTER_CONFIG))
        kind = stated.get("peft_type", "LORA")
        if kind != "LORA":
            raise CheckpointError(f"{where} is of {kind!r:.40}, and only LoRA is merged; use peft")
        for key, value in stated.items():
            if value and _VARIANT_KEY.fullmatch(key) and key not in _FOLDABLE_KEYS:
                raise CheckpointError(
                    f"{where} sets {key:.40}, which is no plain sum with a weight; use peft"
                )
        if (start := stated.get("init_lora_weights", True)) not in _PLAIN_INITS:
            raise CheckpointError(
                f"{where} has init_lora_weights={start!r:.40}, so it belongs on weights that this "
                "changed; save it with peft's path_initial_model_for_weight_conversion, or if SRC "
                "has those weights, set init_lora_weights to true"
            )
        config = msgspec.convert(stated, _LoraConfig)
        if not all(map(math.isfinite, [config.lora_alpha, *(config.alpha_pattern or {}).values()])):
            raise ValueError("an alpha is not finite")
        return config


class _NameIndex:
    """Finds a model's tensor by the name that peft knew it by."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._by_key: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            self._by_key[self._key(name)].append(name)

    @staticmethod
    def _key(name: str) -> str:
        keys = name.replace("block_sparse_moe", "mlp").split(".")
        return ".".join(key for key in keys if key not in _CONTAINERS)

    def find(self, name: str) -> str | None:
        if name in self._names:
            return name
        if found := self._by_key.get(self._key(name)):
            return found[0] if len(found) == 1 else None
        # A model without a head is saved without its own name, such as `bert`.
        rest = name.partition(".")[2]
        return rest if "." in rest and rest in self._names else None


class _Parameter(NamedTuple):
    """A parameter that `target_parameters` names, and the stored weights that make it."""

    name: str
    shape: Shape
    weights: list[tuple[str, int | None, int]]
    """Each with its expert, or None if it has all, and its first row in the parameter."""


def merge_adapter(
    source: CheckpointSource,
    adapter: Adapter,
    casts: CastPlan,
    notes: Notes,
    model: Mapping[str, Any] | None = None,
) -> CastPlan:
    """The tensors of a conversion with the adapter folded in, and their config's changes.

    `model` is the model's config, if that is not the one beside the source.
    """
    return _Merger(source, adapter, casts, notes, model or read_config(source)).run()


class _Merger:
    def __init__(
        self,
        source: CheckpointSource,
        adapter: Adapter,
        casts: CastPlan,
        notes: Notes,
        model: Mapping[str, Any],
    ) -> None:
        self._adapter = adapter
        self._config = adapter.config
        self._casts = casts
        self._notes = notes
        self._source = source
        self._model = dict(model)
        self._changes: dict[str, Any] = {}
        self._tensors = {tensor.name: tensor for tensor in casts.tensors}
        self._dtypes = dict(zip(self._tensors, casts.dtypes, strict=True))
        self._wanted = set(self._tensors)
        stored = [entry for entry in source.catalog.entries.values() if isinstance(entry, Tensor)]
        # What was not selected is merged too, and then dropped, so that all of it is checked.
        for tensor in stored if adapter.fits(stored) else ():
            self._tensors.setdefault(tensor.name, tensor)
            self._dtypes.setdefault(tensor.name, tensor.dtype)
        self._index = _NameIndex(self._tensors)
        self._modules = _NameIndex(name.rpartition(".")[0] for name in self._tensors)
        self._quantized = Quantization(source).weights
        self._changed: set[str] = set()

    def run(self) -> CastPlan:
        self._untie()
        for name, saved in self._adapter.saved.items():
            self._replace(name, saved)
        for module, wrappers in self._adapter.modules.items():
            if parameters := self._parameters(module):
                self._merge_parameters(module, wrappers, parameters)
            elif len(wrappers) > 1:
                raise self._adapter.refusal(f"it has several adapters for {module!r}")
            else:
                self._merge_module(module, dict(*wrappers.values()))
        message = f"folds {self._adapter.label} into {{n}} {{tensor|tensors}}"
        self._notes.info("merged", message, len(self._changed & self._wanted))
        tensors = [tensor for name, tensor in self._tensors.items() if name in self._wanted]
        return replace(
            self._casts,
            tensors=tensors,
            dtypes=[self._dtypes[tensor.name] for tensor in tensors],
            config_changes=self._casts.config_changes | self._changes,
        )

    def _weight(self, name: str) -> Tensor:
        """The model's tensor that the adapter knows by this name."""
        found = self._index.find(name) or self._index.find(f"{name}_blocks")
        if found is None:
            raise self._adapter.refusal(
                f"{self._source.label} has no {name!r}", "pass the model that it was trained on"
            )
        tensor = self._tensors[found]
        is_narrow = not is_floating(tensor.dtype) or itemsize_of(self._dtypes[found]) == 1
        if is_narrow or (found in self._quantized and not is_computed(tensor)):
            raise self._adapter.refusal(
                f"{found!r} is quantized", "add --cast bf16, or pass the unquantized model"
            )
        return tensor

    def _set(self, old: Tensor, kind: Any, **fields: Any) -> None:
        """Makes a tensor the result of a recipe, of which it is by default the input."""
        name = old.name
        common = {"name": name, "shape": old.shape, "dtype": self._dtypes[name], "inputs": (old,)}
        recipe = kind(file=self._adapter.file, **common | fields)
        self._tensors[name] = recipe.tensor(old.path)
        self._changed.add(name)

    def _is_module_to_save(self, name: str) -> bool:
        modules = self._config.modules_to_save or ()
        return any(f"{module}." in name for module in modules)

    def _untie(self) -> None:
        """Gives a tied head a weight of its own if the adapter makes it differ from the embedding.

        peft's own merge adds to both through the tie, which is not the model that was trained.
        """
        embeddings = [name for name in self._tensors if _EMBEDDING.search(name)]
        stored_head = self._index.find(_HEAD)
        stated = self._model.get("text_config")
        stated = (stated if isinstance(stated, dict) else {}) | self._model
        is_tied = stated.get("tie_word_embeddings", not stored_head)
        saved = self._adapter.saved
        apart = () if self._config.ensure_weight_tying else saved
        trained = [name for name in apart if self._is_module_to_save(name)]
        trained += [
            f"{module}.weight"
            for module, wrappers in self._adapter.modules.items()
            if any(role.startswith("lora_") for roles in wrappers.values() for role in roles)
        ]
        names_head = any(_ends_with(name, [_HEAD]) for name in (*trained, *saved))
        is_language_model = self._config.task_type in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
        has_head = is_language_model and _HAS_HEAD.search(str(self._model.get("architectures")))
        if not (is_tied and embeddings and (stored_head or names_head or has_head)):
            return
        # What is loaded into one of two tied weights is in both.
        shared = next((t for n, t in saved.items() if _is_tied(n) and n not in trained), None)
        for name in [name for name in saved if _is_tied(name) and name not in trained]:
            del saved[name]
        if shared:
            for name in filter(None, [*embeddings, stored_head]):
                self._replace(name, shared)
        if not any(map(_is_tied, trained)):
            return
        if len(embeddings) > 1 or self._model.get("is_encoder_decoder"):
            raise self._adapter.refusal(f"it changes one of the weights tied to {embeddings[0]!r}")
        if not stored_head:
            embedding = self._tensors[embeddings[0]]
            self._add(_HEAD, embedding, self._dtypes[embedding.name])
            if embedding.name not in self._wanted:
                self._wanted.remove(_HEAD)
        self._changes["tie_word_embeddings"] = False
        self._notes.warn(
            "untied",
            f"the adapter makes {_HEAD} differ from the embedding that it was tied to, so both "
            f"are written; {CONFIG_FILE} must say that tie_word_embeddings is false",
        )

    def _add(self, name: str, like: Tensor, dtype: str) -> None:
        self._tensors[name] = replace(like, name=name, path=(name,))
        self._dtypes[name] = dtype
        self._wanted.add(name)
        self._index = _NameIndex(self._tensors)

    def _replace(self, name: str, saved: Tensor) -> None:
        is_new = not (self._index.find(name) or self._modules.find(name.rpartition(".")[0]))
        if is_new and self._is_module_to_save(name):
            general = self._casts.general if is_floating(saved.dtype) else None
            self._add(name, saved, general or saved.dtype)
            self._notes.warn(
                "new_tensor",
                "{n} {tensor|tensors} of the adapter's modules_to_save {is|are} new to the model, "
                "so load the output with the class that was trained",
            )
        found = self._index.find(name)
        is_number = found is not None and "int" in saved.dtype and found not in self._quantized
        old = self._tensors[found] if found and is_number else self._weight(name)
        if old.shape != saved.shape:
            is_vocabulary = _is_tied(old.name) or _ends_with(old.name, ["lm_head.bias"])
            if is_vocabulary and old.shape[1:] == saved.shape[1:] and saved.shape:
                self._changes["vocab_size"] = saved.shape[0]
            else:
                raise self._mismatch(saved, old.name, old.shape)
        self._set(old, Replaced, shape=saved.shape, inputs=(), saved=saved)

    def _mismatch(self, tensor: Tensor, name: str, shape: Shape) -> CheckpointError:
        return self._adapter.refusal(
            f"its {tensor.name!r} of shape {list(tensor.shape)} does not fit {name!r} of shape "
            f"{list(shape)}",
            "pass the model that it was trained on",
        )

    def _factors(
        self, name: str, roles: dict[str, Tensor], experts: int = 1
    ) -> tuple[Tensor, Tensor, float]:
        """Takes A and B out of a module's tensors, and gives their scaling too."""
        is_embedding = "lora_embedding_A" in roles or "lora_embedding_B" in roles
        keys = [f"lora_embedding_{x}" if is_embedding else f"lora_{x}.weight" for x in "AB"]
        if absent := [key for key in keys if key not in roles]:
            raise self._adapter.refusal(f"{name!r} lacks its {absent[0]}", "copy it again")
        a, b = map(roles.pop, keys)
        rank, scaling = self._config.rank_and_scaling(name)
        stored = (*a.shape[:1], *b.shape[1:2])
        if stored != (rank * experts,) * 2 or len(a.shape) < 2 or math.prod(b.shape[2:]) != 1:
            raise self._adapter.refusal(
                f"{ADAPTER_CONFIG} gives {name!r} the rank {rank}, but its A and B have the shapes "
                f"{list(a.shape)} and {list(b.shape)}",
                "put back the configuration that was saved with them",
            )
        return a, b, scaling

    def _merge_module(self, module: str, roles: dict[str, Tensor]) -> None:
        if rows := roles.pop("trainable_tokens_delta", None):
            self._set_tokens(module, rows)
            if not roles:
                return
        weight = self._weight(f"{module}.weight")
        is_embedding = "lora_embedding_A" in roles
        a, b, scaling = self._factors(module, roles)
        product = (b.shape[0], *a.shape[1:])
        is_transposed = is_embedding or product != weight.shape
        if product == product[::-1] and len(product) == 2 and not is_embedding:
            is_transposed = self._is_conv1d(module)
        if weight.shape != (product[::-1] if is_transposed and len(product) == 2 else product):
            is_a_wrong = a.shape[1] not in weight.shape
            raise self._mismatch(a if is_a_wrong else b, weight.name, weight.shape)
        magnitude = roles.pop("lora_magnitude_vector", None)
        if bool(magnitude) != bool(self._config.use_dora):
            raise self._adapter.refusal(
                f"use_dora in {ADAPTER_CONFIG} does not agree with the tensors of {module!r}",
                "put back the configuration that was saved with them",
            )
        if magnitude and magnitude.box.size != b.shape[0]:
            raise self._mismatch(magnitude, weight.name, weight.shape)
        self._set(weight, Merged, update=Update(a, b, scaling, is_transposed), magnitude=magnitude)
        if added := roles.pop("lora_B.bias", None):
            bias = self._weight(f"{module}.bias")
            if bias.shape != added.shape:
                raise self._mismatch(added, bias.name, bias.shape)
            self._set(bias, Shifted, bias=added, scaling=scaling)
        self._require_none_left(roles)

    def _require_none_left(self, roles: Mapping[str, Tensor]) -> None:
        for tensor in roles.values():
            raise self._adapter.refusal(f"its {tensor.name!r} is unknown")

    def _is_conv1d(self, module: str) -> bool:
        """Whether a square weight is transposed. peft saves the answer for its last layer only."""
        if self._model.get("model_type") in _CONV1D_MODELS:
            return _ends_with(module, _CONV1D_MODULES)
        return bool(self._config.fan_in_fan_out)

    def _set_tokens(self, module: str, rows: Tensor) -> None:
        stated = self._config.trainable_token_indices
        if isinstance(stated, dict):
            stated = next((own for key, own in stated.items() if module.endswith(key)), None)
        weight = self._weight(f"{module}.weight")
        tokens = tuple(stated or ())
        fits = len(weight.shape) == 2 and rows.shape == (len(tokens), weight.shape[1])
        if not (fits and all(0 <= token < weight.shape[0] for token in tokens)):
            raise self._mismatch(rows, weight.name, weight.shape)
        self._set(weight, WithRows, rows=rows, tokens=tokens)
        # peft gives a tied head the same rows.
        head = self._index.find(_HEAD)
        if head and head != weight.name and self._model.get("tie_word_embeddings"):
            self._set(self._tensors[head], WithRows, rows=rows, tokens=tokens)

    def _parameters(self, module: str) -> list[_Parameter]:
        """The module's parameters that are adapted directly, with the down projection last."""
        targets = self._config.target_parameters or ()
        leaves = {target.rpartition(".")[2] for target in targets}
        names = [f"{module}.{leaf}" for leaf in sorted(leaves, key=lambda n: ("down" in n, n))]
        found = (self._parameter(name) for name in names if _ends_with(name, targets))
        return list(filter(None, found))

    def _parameter(self, name: str) -> _Parameter | None:
        if self._index.find(name) or self._index.find(f"{name}_blocks"):
            weight = self._weight(name)
            return _Parameter(name, weight.shape, [(name, None if weight.shape[2:] else 0, 0)])
        module, _, leaf = name.rpartition(".")
        for parts in _EXPERT_WEIGHTS.get(leaf, ()):
            experts = 0
            while self._index.find(f"{module}.{experts}.{parts[0]}.weight"):
                experts += 1
            names = [f"{module}.{n}.{part}.weight" for n in range(experts) for part in parts]
            shapes = {self._weight(each).shape for each in names}
            if len(shapes) == 1 and len(shape := shapes.pop()) == 2:
                places = (divmod(n, len(parts)) for n in range(len(names)))
                pairs = zip(names, places, strict=True)
                weights = [(each, expert, part * shape[0]) for each, (expert, part) in pairs]
                return _Parameter(name, (experts, len(parts) * shape[0], shape[1]), [*weights])
        return None

    def _merge_parameters(
        self,
        module: str,
        wrappers: Mapping[int, dict[str, Tensor]],
        parameters: Sequence[_Parameter],
    ) -> None:
        # peft wraps a module once for each parameter, so the first one's adapter is the deepest.
        nested = [dict(wrappers[depth]) for depth in sorted(wrappers, reverse=True)]
        orders = list(_fitting_orders(nested, parameters))
        is_known = all(each.name.rpartition(".")[2] in _EXPERT_WEIGHTS for each in parameters)
        if not orders or (len(orders) > 1 and not is_known):
            names = format_list(f"{each.name!r} {list(each.shape)}" for each in parameters)
            raise self._adapter.refusal(
                f"its tensors for {module!r} do not tell how they fit {names}"
            )
        pairs = list(zip(orders[0], nested, strict=True))
        evidence = {
            each.shape[-2] != roles["lora_B.weight"].shape[0]
            for each, roles in pairs
            if each.shape[-2] != each.shape[-1] and len(each.shape) == 3
        }
        for parameter, roles in pairs:
            *outer, rows, columns = parameter.shape
            a, b, scaling = self._factors(parameter.name, roles, math.prod(outer))
            self._require_none_left(roles)
            is_transposed = rows != b.shape[0]
            if rows == columns and outer:
                is_transposed = min(evidence) if evidence else self._are_experts_transposed()
            for name, expert, row in parameter.weights:
                update = Update(a, b, scaling, is_transposed, math.prod(outer), expert, row)
                self._set(self._weight(name), Merged, update=update)

    def _are_experts_transposed(self) -> bool:
        """Before 0.19, peft took the second axis of any stack of experts for their inputs."""
        version = tuple(map(int, re.findall(r"[0-9]{1,9}", self._config.peft_version or "")[:2]))
        if version < (0, 19):
            return True
        if "model_type" not in self._model:
            raise self._adapter.refusal(
                "only the model's type tells which way its square experts lie",
                f"put its {CONFIG_FILE} beside the weights",
            )
        return self._model["model_type"] in _TRANSPOSED_EXPERTS


def _is_tied(name: str) -> bool:
    return bool(_EMBEDDING.search(name)) or _ends_with(name, [_HEAD])


def _fitting_orders(
    nested: Sequence[Mapping[str, Tensor]], parameters: Sequence[_Parameter]
) -> Iterator[tuple[_Parameter, ...]]:
    """The orders of the parameters in which each has the shape of its adapter's product."""
    if len(nested) != len(parameters) or len(parameters) > _MAX_PARAMETERS_OF_A_MODULE:
        return
    products = []
    for roles in nested:
        a = roles.get("lora_A.weight")
        b = roles.get("lora_B.weight")
        products.append(sorted([*a.shape[1:], *b.shape[:1]]) if a and b else None)
    for order in permutations(parameters):
        if [sorted(p.shape[-2:]) if len(p.shape) in (2, 3) else () for p in order] == products:
            yield order
