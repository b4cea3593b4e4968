"""The table of model families, and the evaluation of its formulas against a config.

`families.toml` says how the formulas are written. They ship with the package, and a config only
ever supplies values to them. `family_defaults.toml` has what transformers takes for absent fields.
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache, partial
from importlib.resources import files
from types import CodeType
from typing import Any

from steplens.core.errors import SteplensError
from steplens.core.versions import loads_toml
from steplens.models.attention import Attention, CompressedAttention, Indexer, LatentAttention
from steplens.models.blocks import MLP, Experts, Projections
from steplens.models.layer import Norm
from steplens.models.ops import Weight, vector
from steplens.models.recurrent import GatedConvolution, LinearAttention, Mamba, Mamba2

_PARTS: dict[str, Any] = {
    "attention": Attention,
    "latent": LatentAttention,
    "compressed": CompressedAttention,
    "indexer": Indexer,
    "linear": LinearAttention,
    "mamba": Mamba,
    "mamba2": Mamba2,
    "convolution": GatedConvolution,
    "mlp": MLP,
    "experts": Experts,
}
_FUNCTIONS: dict[str, Any] = {
    **{function.__name__: function for function in (int, len, max, min, isinstance, list, Norm)},
    "matrix": lambda role, outputs, inputs, bias=False: Weight(role, outputs, inputs, bias=bias),
    "table": partial(Weight, kind="table"),
    "idle": partial(Weight, kind="idle"),
    "vector": vector,
    "extra": lambda *weights: Projections(tuple(w for w in weights if w.parameters)),
    "first": lambda *values: next((value for value in values if value is not None), None),
    "round_up": lambda size, multiple: int(-(-size // multiple) * multiple),
}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_MAX_SIZE = 2**40


@cache
def _load(name: str) -> dict[str, Any]:
    return loads_toml(files(__package__).joinpath(name).read_text("utf-8"))


@cache
def _compile(formula: str) -> CodeType:
    return compile(f"({formula})", "families.toml", "eval")


@dataclass(frozen=True)
class Family:
    formulas: dict[str, Any]
    """By name, where a part's field is as in `attention.heads`."""
    defaults: dict[str, Any]
    aliases: dict[str, str]
    """Other names of fields, each with the name that it stands for."""

    @property
    def fields(self) -> set[str]:
        """The config's fields that its formulas mention."""
        texts = (formula for formula in self.formulas.values() if isinstance(formula, str))
        names = {name for text in texts for name in _compile(text).co_names}
        return names - {*self.formulas, *_PARTS, *_FUNCTIONS}


def family_names() -> list[str]:
    return [name for name in _load("families.toml") if not name.startswith("_")]


@cache
def family(name: str) -> Family:
    """Return a family, with what it takes from those that it is `like`."""
    own = dict(_load("families.toml")[name])
    parents = own.pop("like", "").split()
    formulas: dict[str, Any] = {}
    for parent in parents:
        formulas |= family(parent).formulas
    for key, value in own.items():
        is_part = isinstance(value, dict)
        formulas |= {f"{key}.{field}": value[field] for field in value} if is_part else {key: value}
    if parents and name not in _load("family_defaults.toml"):
        return Family(formulas, family(parents[0]).defaults, family(parents[0]).aliases)
    defaults = dict(_load("family_defaults.toml").get(name, {}))
    aliases = defaults.pop("aliases", {})
    return Family(formulas, defaults, aliases)


class Scope:
    """The value of each name in a family's formulas, for one config and perhaps one layer."""

    def __init__(self, family: Family, config: Mapping[str, Any], **given: Any) -> None:
        self.family = family
        self.config = config
        self._values = _FUNCTIONS | given
        self._sources: dict[str, list[str]] = {}
        """For each name, the config's fields that it came from."""
        self._read: list[str] = []

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            outer = self._read
            self._read = self._sources[name] = []
            try:
                self._values[name] = self._evaluate(name)
            except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError):
                raise self.error(name, "cannot describe a layer") from None
            finally:
                self._read = outer
        self._read += self._sources.get(name, ())
        return self._values[name]

    def size(self, name: str, minimum: int = 0) -> int:
        """Return the value of a name that must be a whole number. If it is unset, that is 0."""
        value = self[name] or 0
        if type(value) not in (int, float, bool) or not minimum <= value < _MAX_SIZE or value % 1:
            raise self.error(name, f"must give a whole number from {minimum}")
        return int(value)

    def flag(self, name: str) -> bool:
        word = str(self[name] or False).strip().lower()
        if word not in _BOOLEANS:
            raise self.error(name, "must be true or false")
        return _BOOLEANS[word]

    def error(self, name: str, problem: str) -> SteplensError:
        """Blame the fields that `name` came from."""
        keys = list(dict.fromkeys(self._sources.get(name, ())))
        values = {key: self._field(key) for key in keys}
        stated = {key: value for key, value in values.items() if value is not None}
        parts = [f"`{key}` is {value!r:.40}" for key, value in stated.items()][:4]
        parts += [f"`{key}` is missing" for key in keys if key not in stated][: 2 - bool(stated)]
        subject = "this" if len(parts) == 1 else "these"
        return SteplensError(f"{', '.join(parts)}; {subject} {problem}")

    def _evaluate(self, name: str) -> Any:
        formulas = self.family.formulas
        if name in _PARTS:
            return self._part(name)
        if name not in formulas:
            self._read.append(name)
            return self._field(name)
        if not isinstance(formulas[name], str):
            return formulas[name]
        return eval(_compile(formulas[name]), {"__builtins__": {}}, self)  # type: ignore[arg-type]

    def _field(self, name: str) -> Any:
        aliases = self.family.aliases
        own = aliases.get(name, name)
        keys = [*(alias for alias in aliases if aliases[alias] == own), own]
        stated = [self.config[key] for key in keys if key in self.config]
        stated = stated or [self.family.defaults.get(key) for key in keys]
        return next((value for value in stated if value is not None), None)

    def _part(self, name: str) -> Any:
        values = {}
        for field in fields(_PARTS[name]):
            if (key := f"{name}.{field.name}") not in self.family.formulas:
                continue
            if field.type is int:
                values[field.name] = self.size(key, minimum=int(field.default is MISSING))
            else:
                values[field.name] = self.flag(key) if field.type is bool else self[key]
        try:
            return _PARTS[name](**values)
        except SteplensError as error:
            key = f"{name}.{str(error).split()[0]}"
            raise self.error(key, f"cannot be right, as {error}") from None
