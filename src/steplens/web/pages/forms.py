"""Forms whose values live in the address as they were typed, so that a wrong one stays in view."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from steplens.api.operation import Operation, Parameter
from steplens.core.errors import SteplensError
from steplens.views.text import printable
from steplens.web.pages.blocks import PageBlock
from steplens.web.pages.wording import reword
from steplens.web.parameters import convert

_GROUPED_DIGITS = re.compile(r"[0-9]{1,3}(?:[,_ ][0-9]{3})+(?:\.[0-9]+)?")
_EXPECTED: dict[object, str] = {int: "a whole number", float: "a number", bool: "true or false"}


class Field(NamedTuple):
    """A control for the parameter of an operation that has this name."""

    name: str
    title: str
    hint: str = ""
    """What holds if it is left empty."""
    default: str = ""
    """What it is filled with until the address gives it."""
    suggestions: Sequence[str] = ()
    options: Sequence[str] = ()
    """Only these can be chosen. By default, the parameter's own choices."""
    rows: int = 0
    """For a long text."""


class Form:
    """Parses what was typed, and keeps each reason for a refusal beside its field."""

    def __init__(
        self, operation: Operation, groups: Mapping[str, Sequence[Field]], typed: Mapping[str, str]
    ) -> None:
        self._groups = groups
        self._parameters = {each.name: each for each in operation.parameters}
        self._fields = {field.name: field for fields in groups.values() for field in fields}
        self._typed = {name: typed.get(name) or f.default for name, f in self._fields.items()}
        self.errors: dict[str, str] = {}
        """By field, or under an empty name for the form as a whole."""
        self.values: dict[str, Any] = {}
        """Only those that were given."""
        for name, text in self._typed.items():
            if text.strip():
                with self.blaming(name):
                    self.values[name] = _parse(self._parameters[name], text.strip())

    @property
    def titles(self) -> dict[str, str]:
        """The title of each field, by its flag."""
        return {name.replace("_", "-"): field.title for name, field in self._fields.items()}

    @contextmanager
    def blaming(self, name: str = "") -> Iterator[None]:
        """Keeps a refusal for that field or, by default, for the first that the message names."""
        try:
            yield
        except SteplensError as error:
            self.errors[name or self._first_named(str(error))] = str(error)

    def _first_named(self, message: str) -> str:
        words = (word.replace("-", "_") for word in re.findall(r"--([\w-]+)", message))
        spelled = re.findall(r"^\w+|\w+_\w+|\w+(?==)", message)
        return next((word for word in (*spelled[:1], *words, *spelled) if word in self._fields), "")

    def block(self, title: str, action: str) -> PageBlock:
        groups = [
            {"title": heading, "fields": list(map(self._control, fields))}
            for heading, fields in self._groups.items()
        ]
        form = {"type": "form", "title": title, "groups": groups, "action": action}
        return form | {"error": self._reason("")}

    def _reason(self, name: str) -> str | None:
        return printable(reword(self.errors[name], self.titles)) if name in self.errors else None

    def _control(self, field: Field) -> dict[str, object]:
        parameter = self._parameters[field.name]
        return field._asdict() | {
            "value": self._typed[field.name],
            "options": field.options or parameter.choices,
            "is_flag": parameter.type is bool,
            "error": self._reason(field.name),
        }


def _parse(parameter: Parameter, text: str) -> object:
    if parameter.type not in _EXPECTED and not parameter.choices:
        return text
    digits = re.sub("[,_ ]", "", text) if _GROUPED_DIGITS.fullmatch(text) else text
    try:
        return convert(parameter, digits)
    except (KeyError, ValueError):
        expected = _EXPECTED.get(parameter.type) or f"one of {', '.join(parameter.choices)}"
        raise SteplensError(f"{text[:40]!r} is not {expected}") from None
