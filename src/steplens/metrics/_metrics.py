"""The metrics: a name, and a cell for each set of labels."""

from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

from steplens.metrics import _cells
from steplens.metrics._buckets import Buckets
from steplens.metrics._definition import MAX_TEXT_LENGTH, Definition, Kind
from steplens.metrics._registry import MAX_CELLS, REGISTRY, Series

_Cell = TypeVar("_Cell")


class _Metric(Generic[_Cell]):
    _kind: ClassVar[Kind]
    _new_cell: Callable[[Series], _Cell]
    _limits: tuple[float, ...] = ()

    def __init__(
        self, name: str, description: str, *labels: str, max_cells: int = MAX_CELLS
    ) -> None:
        if max_cells < 1:
            raise ValueError(f"max_cells must be 1 or more, not {max_cells}")
        names = tuple(_exportable_text(label, "a label's name") for label in labels)
        definition = Definition(_exportable_text(name, "a name"), self._kind, names, self._limits)
        about = _exportable_text(description, "a description")
        self._family = REGISTRY.declare(definition, about, max_cells)
        self._cells: dict[tuple[object, ...], _Cell] = {}
        if not labels:
            self.get_cell()

    def get_cell(self, *labels: str | bytes) -> _Cell:
        """The cell with these values for the labels. Keep it, to spare the look-up."""
        try:
            return self._cells[labels]
        except (KeyError, TypeError):
            pass
        name, _, names, _ = self._family.definition
        if len(labels) != len(names):
            raise ValueError(
                f"The {self._kind} expects taking {len(names)} labels: {name!r} has {names}, and "
                f"got {len(labels)}"
            )
        texts = tuple(_exportable_text(label, f"a label of {name!r}") for label in labels)
        series = self._family.series_for(texts)
        if series.labels in self._cells:
            return self._cells[series.labels]
        return self._cells.setdefault(series.labels, self._new_cell(series))


class Counter(_Metric[_cells.CounterCell]):
    """Counts that only rise. Those of all processes add up."""

    _kind = "Counter"
    _new_cell = _cells.CounterCell


class IntGauge(_Metric[_cells.IntGaugeCell]):
    """Whole numbers. Of several processes' values, the one set last is exported."""

    _kind = "IntGauge"
    _new_cell = _cells.IntGaugeCell


class FloatGauge(_Metric[_cells.FloatGaugeCell]):
    """Numbers. Of several processes' values, the one set last is exported."""

    _kind = "FloatGauge"
    _new_cell = _cells.FloatGaugeCell


class BoolGauge(_Metric[_cells.BoolGaugeCell]):
    """Flags, exported as 0 and 1."""

    _kind = "BoolGauge"
    _new_cell = _cells.BoolGaugeCell


class StringGauge(_Metric[_cells.StringGaugeCell]):
    """Texts, each exported as the label `value` of a gauge that is 1."""

    _kind = "StringGauge"
    _new_cell = _cells.StringGaugeCell


class Sampler(_Metric[_cells.SamplerCell]):
    """Histograms. Those of all processes add up."""

    _kind = "Sampler"
    _new_cell = _cells.SamplerCell

    def __init__(
        self,
        name: str,
        buckets: Buckets,
        description: str,
        *labels: str,
        max_cells: int = MAX_CELLS,
    ) -> None:
        if not isinstance(buckets, Buckets):
            raise TypeError(f"{name!r} needs Buckets or ExponentialBuckets, not {buckets!r:.40}")
        self._limits = buckets.limits
        super().__init__(name, description, *labels, max_cells=max_cells)


def _exportable_text(value: object, what: str) -> str:
    return _cells.as_text(value, what).encode(errors="backslashreplace").decode()[:MAX_TEXT_LENGTH]
