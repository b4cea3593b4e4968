"""A function's annotated parameters, as a query string and as OpenAPI."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from steplens.api.declaration import About, declared
from steplens.core.errors import SteplensError
from steplens.fs.url import Location

RunName = Annotated[str, About("A name from the list of runs.")]
Ranks = Annotated[str | None, About("Only these ranks, as 3 or 0,4-7.")]
StepNumbers = Annotated[str | None, About("Only these steps, as 3 or 0,4-7.")]

_TYPES: dict[object, str] = {int: "integer", float: "number", bool: "boolean"}
_WHOLE = re.compile(r"-?[0-9]{1,18}")


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    help: str
    default: object
    REQUIRED: ClassVar[object] = inspect.Parameter.empty

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> Self:
        type_, about = declared(parameter)
        return cls(parameter.name, type_, about.help, parameter.default)

    @property
    def names_runs(self) -> bool:
        return bool(self.type == list[Location])

    def parse(self, texts: Sequence[str]) -> object:
        if not texts:
            if self.default is self.REQUIRED:
                raise SteplensError(f"the parameter {self.name} is missing: {self.help}")
            return self.default
        if self.names_runs:
            return list(texts)
        try:
            return self._converted(texts[-1])
        except (KeyError, ValueError):
            schema = self.described()["schema"]
            wanted = " or ".join(schema.get("enum", [f"a value of type {schema['type']}"]))
            raise SteplensError(
                f"{self.name} cannot be {texts[-1][:40]!r}; pass {wanted}"
            ) from None

    def _converted(self, text: str) -> object:
        if get_origin(self.type) is Literal:
            return {choice: choice for choice in get_args(self.type)}[text]
        if self.type is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if self.type is int and not _WHOLE.fullmatch(text):
            raise ValueError
        if self.type is float and not math.isfinite(float(text)):
            raise ValueError
        return self.type(text)

    def described(self) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": _TYPES.get(self.type, "string")}
        if self.names_runs:
            schema = {"type": "array", "items": {"type": "string"}}
        elif get_origin(self.type) is Literal:
            schema["enum"] = list(get_args(self.type))
        if self.default not in (self.REQUIRED, None):
            schema["default"] = self.default
        where = {"name": self.name, "in": "query", "required": self.default is self.REQUIRED}
        return where | {"description": self.help, "schema": schema}


def parameters_of(function: Any) -> list[Parameter]:
    """Those after the first, which is what the function works on."""
    every = list(inspect.signature(function).parameters.values())[1:]
    return [Parameter.of(each) for each in every if each.kind != each.VAR_KEYWORD]


def parsed(parameters: Sequence[Parameter], query: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    names = [parameter.name for parameter in parameters]
    if unknown := sorted(query.keys() - set(names)):
        choices = ", ".join(names) or "none"
        raise SteplensError(f"there is no parameter {unknown[0][:40]!r} here; there are: {choices}")
    return {each.name: each.parse(query.get(each.name, ())) for each in parameters}
