"""Limits that a change must stay under."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from steplens.core.errors import SteplensError
from steplens.core.units import SIZE_SPELLINGS, TIME_UNITS

_AMOUNT = re.compile(r"\s*\+?(\d{1,15}(?:\.\d+)?|\.\d+)\s*(\S+)\s*")
_UNITS = {"time": TIME_UNITS, "memory": SIZE_SPELLINGS}
_EXAMPLES = {"time": "2% or 3ms", "memory": "5% or 500MB"}


@dataclass(frozen=True)
class Gate:
    name: str
    limit: str
    status: str
    """`failed`, `passed`, or `undecided` if the data cannot tell."""
    unconfirmed: bool = False
    """It is undecided, and the estimate is over the limit or there is none. That is no pass."""


@dataclass(frozen=True)
class Limit:
    name: str
    text: str
    amount: Decimal
    is_share: bool

    @classmethod
    def parse(cls, name: str, text: str) -> Self:
        units = {unit.lower(): Decimal(size) for unit, size in _UNITS[name].items()}
        units["%"] = Decimal("0.01")
        match = _AMOUNT.fullmatch(text) if isinstance(text, str) else None
        if not match or match[2].lower() not in units:
            raise SteplensError(f"{text!r} is no limit on {name}; write it as {_EXAMPLES[name]}")
        return cls(name, text.strip(), Decimal(match[1]) * units[match[2].lower()], match[2] == "%")

    def judge(self, old: int | None, delta: int | None, high: int | None, is_real: bool) -> Gate:
        """`high` is the most that the change may be. `is_real` says that it is no noise."""
        if old is None or delta is None:
            return Gate(self.name, self.text, "undecided", unconfirmed=True)
        most = self.amount * old if self.is_share else self.amount
        if is_real and delta > most:
            return Gate(self.name, self.text, "failed")
        if high is not None and high <= most:
            return Gate(self.name, self.text, "passed")
        return Gate(self.name, self.text, "undecided", unconfirmed=delta > most)
