"""The parameters of a request, as strictly and as leniently as VisualDL reads them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from steplens.compat.visualdl.figures import NS_PER_UNIT, Unit
from steplens.core.errors import SteplensError

# What the browser sends for a choice that has not been made.
UNDEFINED = "undefined"


@dataclass(frozen=True)
class Query:
    params: Mapping[str, str]

    def text(self, name: str) -> str:
        return self.params.get(name, "")

    def required(self, name: str) -> str:
        if name not in self.params:
            raise SteplensError(f"the parameter {name} is missing; add it to the request")
        return self.params[name]

    def bound(self, name: str, default: float) -> float:
        try:
            return default if math.isnan(number := float(self.text(name))) else number
        except ValueError:
            return default

    @property
    def unit(self) -> Unit:
        return Unit(NS_PER_UNIT.get(self.text("time_unit"), 1))

    @property
    def topk(self) -> int | None:
        """None for all."""
        text = self.required("topk")
        try:
            return count if (count := int(text)) > 0 else None
        except ValueError:
            raise SteplensError(f"topk is {text!r}; pass a whole number, or 0 for all") from None

    @property
    def on_gpu(self) -> bool:
        return self.required("device_type").lower() != "cpu"

    @property
    def search(self) -> str:
        return self.text("search_name")
