"""Turns the texts of a query string into the values of declared parameters."""

import math
import re

from steplens.api.operation import Parameter
from steplens.core.errors import SteplensError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class FieldError(SteplensError):
    """A parameter's value is refused. The page shows the reason beside that parameter's box."""

    def __init__(self, field: str, cause: object) -> None:
        super().__init__(str(cause))
        self.field = field


def parse(parameter: Parameter, texts: list[str]) -> object:
    name = parameter.name
    if not texts:
        if parameter.is_required:
            raise SteplensError(f"the parameter {name} is missing: {parameter.option.help}")
        return parameter.default
    if parameter.names_runs:
        return texts
    try:
        return convert(parameter, texts[-1])
    except (KeyError, ValueError):
        type_ = parameter.json_schema["type"]
        expected = " or ".join(parameter.choices) or f"a value of type {type_}"
        raise SteplensError(f"{name} cannot be {texts[-1][:40]!r}; pass {expected}") from None


def convert(parameter: Parameter, text: str) -> object:
    if parameter.choices:
        return parameter.choices[parameter.choices.index(text)]
    if parameter.type is bool:
        return _BOOLEANS[text.lower()]
    if parameter.type is int and not _INTEGER.fullmatch(text):
        raise ValueError
    if parameter.type is float and not math.isfinite(float(text)):
        raise ValueError
    return parameter.type(text)
