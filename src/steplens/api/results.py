"""The analysis methods of `Run`, and what they return: notes, a figure and a notebook view."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import is_dataclass
from inspect import Parameter
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
import polars as pl

from steplens.analysis.findings import Finding
from steplens.analysis.summary import Category, KindSummary, TopItem
from steplens.api.operation import Operation, RunContext, parameters_of
from steplens.api.registry import API_OPERATIONS
from steplens.core.errors import SteplensWarning, require_choice
from steplens.core.notes import Note, Notes
from steplens.core.numbers import Numbers
from steplens.core.progress import Progress
from steplens.views.blocks import BLANK, MAX_NOTES, Block, Display, Figure, Paragraph, note_lines
from steplens.views.charts import escape_label
from steplens.views.notebook import NotebookView, display_outputs, render_html, render_outputs
from steplens.views.result import Result
from steplens.views.serialization import to_json
from steplens.views.terminal import render_text

_WIDTH_CHARS = 100
_MAX_RANK_BARS = 32
_TITLE_PIXELS = 64
_TITLE_POSITION = {"y": 1, "yanchor": "top", "pad": {"t": 8}}
_SUMMARY_TEXT_COLUMNS = ("device", "device_name", "step_source", "step_kind")
_DTYPES = {int: pl.Int64, float: pl.Float64, str: pl.String, bool: pl.Boolean}


class ResultView(NotebookView):
    """Shows a result in a console or a notebook, with at most `top` rows, or all if that is 0."""

    def __init__(self, result: Result, top: int = 0) -> None:
        self._result = result
        self._top = top

    @property
    def notes(self) -> tuple[Note, ...]:
        """Everything that was skipped, repaired, inferred or missing."""
        return self._result.notes

    def figure(self) -> Any:
        """The result as a Plotly figure: the page's own, where the page has one."""
        return self._figure(self._top)

    def _figure(self, top: int, with_title: bool = False) -> Any:
        from plotly import graph_objects

        for block in self._result.blocks(Display(top)):
            if isinstance(block, Figure) and (chart := block.draw()):
                figure = graph_objects.Figure(chart.spec)
                if with_title:
                    title = _TITLE_POSITION | {"text": escape_label(chart.title)}
                    height = figure.layout.height + _TITLE_PIXELS
                    figure.update_layout(title=title, height=height, margin_t=_TITLE_PIXELS)
                return figure
        hidden = {"visible": False}
        empty = graph_objects.Figure(layout={"height": 200, "xaxis": hidden, "yaxis": hidden})
        return empty.add_annotation(text="Nothing to draw.", showarrow=False)

    def _blocks(self) -> list[Block]:
        return list(self._result.blocks(Display(self._top, _WIDTH_CHARS)))

    def __repr__(self) -> str:
        notes = note_lines(self.notes, MAX_NOTES, ".notes")
        blocks = self._result.blocks(Display(self._top, _WIDTH_CHARS))
        return render_text([*blocks, BLANK, *notes], _WIDTH_CHARS).rstrip()


class ResultFrame(pl.DataFrame):
    """The rows of an analysis: a Polars frame that also has `notes` and `figure()`.

    A notebook shows it as the page does. A frame that is derived from it, copied or unpickled
    is a plain `pl.DataFrame`.
    """

    _view: ResultView
    _original: pl.DataFrame

    @classmethod
    def _of(cls, result: Result, top: int) -> "ResultFrame":
        if isinstance(rows := result.source, tuple):
            rows = records_to_frame(*rows)
        elif rows is None:
            rows = pl.DataFrame(list(result.rows()), infer_schema_length=None)
        frame = cls(rows.clone())
        frame._view = ResultView(result, top)
        frame._original = rows
        return frame

    @classmethod
    def _from_pydf(cls, py_df: Any) -> Any:
        # Polars makes derived frames with this, and the view would not describe their rows.
        return pl.DataFrame._from_pydf(py_df)

    def __reduce__(self) -> tuple[Any, ...]:
        return pl.DataFrame, (), self.__getstate__()

    @property
    def notes(self) -> tuple[Note, ...]:
        """Everything that was skipped, repaired, inferred or missing."""
        return self._view.notes

    def figure(self) -> Any:
        """The analysis as a Plotly figure: the page's own, where the page has one."""
        return self._view._figure(self._view._top, with_title=True)

    def _repr_html_(self, **options: Any) -> str:
        if self._is_changed():
            return super()._repr_html_(**options)
        return render_html(self._blocks(), self.notes)

    def _ipython_display_(self) -> None:
        if self._is_changed():
            display_outputs([{"text/html": self._repr_html_()}], repr(self))
        else:
            display_outputs(render_outputs(self._blocks(), self.notes), repr(self))

    def _is_changed(self) -> bool:
        """A frame can be changed in place, and the view would then not describe its rows."""
        return not self.equals(self._original)

    def _blocks(self) -> list[Block]:
        shape = f"A Polars frame of shape {self.shape}: {', '.join(self.columns)}"
        return [*self._view._blocks(), Paragraph(shape, "dim")]


class Summary(ResultView):
    """Where a typical step goes, with the top three findings."""

    @property
    def ranks(self) -> pl.DataFrame:
        """A row per rank and device."""
        names = self._result.columns
        schema = {name: pl.String if name in _SUMMARY_TEXT_COLUMNS else pl.Int64 for name in names}
        return pl.DataFrame(list(self._result.rows()), schema)

    @property
    def kinds(self) -> pl.DataFrame:
        """A row for each kind of step, the one that takes the most time first, and for pauses."""
        return records_to_frame(KindSummary, self._result.scalars["kinds"])

    @property
    def categories(self) -> pl.DataFrame:
        """What the typical step is spent on, the largest first. The rows add up to it."""
        return records_to_frame(Category, self._result.scalars["categories"])

    @property
    def top(self) -> pl.DataFrame:
        """The kernels, or on a CPU-only run the ops, that take the most time."""
        return records_to_frame(TopItem, self._result.scalars["top"])

    @property
    def findings(self) -> pl.DataFrame:
        """A row per finding, the largest first."""
        return records_to_frame(Finding, self._result.scalars["findings"])

    def figure(self) -> Any:
        """The page's bars of each rank's step, as a Plotly figure."""
        return self._figure(_MAX_RANK_BARS)

    def _blocks(self) -> list[Block]:
        # A terminal's summary is cut to fit one screen.
        return list(self._result.blocks(Display(_MAX_RANK_BARS, _WIDTH_CHARS)))


class Diagnosis(ResultView):
    """What costs the most, and what to do about it."""

    @property
    def findings(self) -> pl.DataFrame:
        """A row per finding, the largest first."""
        return records_to_frame(Finding, list(self._result.rows()))


def records_to_frame(record_type: type, records: Sequence[object]) -> pl.DataFrame:
    """Dataclass instances as a frame whose schema follows from the type, not from the values."""
    return pl.DataFrame(msgspec.json.decode(to_json(records)), _schema(record_type))


def _schema(record_type: Any) -> dict[str, Any]:
    return {name: _dtype(hint) for name, hint in get_type_hints(record_type).items()}


def _dtype(hint: Any) -> Any:
    if get_origin(hint) is UnionType:
        return _dtype(get_args(hint)[0])
    if get_origin(hint) is tuple:
        return pl.List(_dtype(get_args(hint)[0]))
    return pl.Struct(_schema(hint)) if is_dataclass(hint) else _DTYPES[hint]


# Every other analysis returns a `ResultFrame`.
_REPORT_TYPES = {"summary": Summary, "diagnose": Diagnosis}


def issue_warnings(notes: Iterable[Note]) -> None:
    """Issues each warning note as a Python warning, at the line that called our caller."""
    for note in notes:
        if note.level == "warning":
            warnings.warn(note.message, SteplensWarning, stacklevel=3)


def _signature(analysis: Operation) -> inspect.Signature:
    """`self`, the declared parameters with their plain types, and then `rank` and `steps`."""
    declared = inspect.signature(analysis.function).parameters
    parameters = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
    for each in parameters_of(analysis.function, "method"):
        kind = Parameter.POSITIONAL_OR_KEYWORD if each.option.positional else Parameter.KEYWORD_ONLY
        type_ = get_args(declared[each.name].annotation)[0]
        parameters.append(declared[each.name].replace(kind=kind, annotation=type_))
    for name in ("rank", "steps"):
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Numbers))
    returns = _REPORT_TYPES.get(analysis.name, ResultFrame)
    return inspect.Signature(parameters, return_annotation=returns)


def _method(analysis: Operation) -> Callable[..., object]:
    name = analysis.name.replace("-", "_")
    signature = _signature(analysis)

    def method(*args: Any, **kwargs: Any) -> object:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"Run.{name}() {error}") from None
        for key, value in arguments.items():
            if get_origin(type_ := signature.parameters[key].annotation) is Literal:
                require_choice(value, get_args(type_))
        narrowing = arguments.pop("rank", None), arguments.pop("steps", None)
        run = RunContext(arguments.pop("self")._dataset.select(*narrowing), Progress())
        result = analysis.function(run, **arguments)
        if report_type := _REPORT_TYPES.get(analysis.name):
            return report_type(run.with_run_notes(result), result.fallback_top)
        # A printed frame does not show its notes, so those that cast doubt on it also warn.
        issue_warnings(Notes(result.notes).formatted())
        return ResultFrame._of(run.with_run_notes(result), analysis.default_top or 0)

    method.__name__ = name
    method.__qualname__ = f"Run.{name}"
    method.__doc__ = analysis.function.__doc__
    vars(method)["__signature__"] = signature
    return method


_ANALYSES = [_method(each) for each in API_OPERATIONS.values() if each.is_analysis]
METHODS = {method.__name__: method for method in _ANALYSES}
