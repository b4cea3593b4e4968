"""Declared parameters, parsed from a query string and described in OpenAPI."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from steplens.api.operation import Option, Parameter
from steplens.core.errors import SteplensError
from steplens.fs.url import Location

RunName = Annotated[str, Option("A name from the list of runs.")]
RankList = Annotated[str | None, Option("Only these ranks, as 3 or 0,4-7.")]
StepList = Annotated[str | None, Option("Only these steps, as 3 or 0,4-7.")]

_JSON_TYPES: dict[object, str] = {int: "integer", float: "number", bool: "boolean"}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def names_runs(parameter: Parameter) -> bool:
    """Where a command takes a list of paths, a route takes names from the list of runs."""
    return bool(parameter.type == list[Location])


def parse_query(
    parameters: Sequence[Parameter], query: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    names = [parameter.name for parameter in parameters]
    if unknown := sorted(query.keys() - set(names)):
        choices = ", ".join(names) or "none"
        raise SteplensError(f"there is no parameter {unknown[0][:40]!r} here; there are: {choices}")
    return {each.name: _parse(each, query.get(each.name, ())) for each in parameters}


def _parse(parameter: Parameter, texts: Sequence[str]) -> object:
    name = parameter.name
    if not texts:
        if parameter.is_required:
            raise SteplensError(f"the parameter {name} is missing: {parameter.option.help}")
        return parameter.default
    if names_runs(parameter):
        return list(texts)
    try:
        return _convert(parameter, texts[-1])
    except (KeyError, ValueError):
        type_ = _JSON_TYPES.get(parameter.type, "string")
        expected = " or ".join(parameter.choices) or f"a value of type {type_}"
        raise SteplensError(f"{name} cannot be {texts[-1][:40]!r}; pass {expected}") from None


def _convert(parameter: Parameter, text: str) -> object:
    if parameter.choices:
        return parameter.choices[parameter.choices.index(text)]
    if parameter.type is bool:
        return _BOOLEANS[text.lower()]
    if parameter.type is int and not _INTEGER.fullmatch(text):
        raise ValueError
    if parameter.type is float and not math.isfinite(float(text)):
        raise ValueError
    return parameter.type(text)


def openapi_parameter(parameter: Parameter) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": _JSON_TYPES.get(parameter.type, "string")}
    if names_runs(parameter):
        schema = {"type": "array", "items": {"type": "string"}}
    elif parameter.choices:
        schema["enum"] = list(parameter.choices)
    if not parameter.is_required and parameter.default is not None:
        schema["default"] = parameter.default
    where = {"name": parameter.name, "in": "query", "required": parameter.is_required}
    return where | {"description": parameter.option.help, "schema": schema}
