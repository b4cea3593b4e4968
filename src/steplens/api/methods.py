"""Makes a method of `Run` from each declared analysis."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args, get_origin

from steplens.api.operation import Operation, RunContext, parameters_of
from steplens.api.registry import API_OPERATIONS
from steplens.api.results import Diagnosis, ResultFrame, Summary
from steplens.core.errors import SteplensWarning, one_of
from steplens.core.notes import Note, Notes
from steplens.core.numbers import Numbers
from steplens.core.progress import Progress

# Every other analysis returns a `ResultFrame`.
_REPORT_TYPES = {"summary": Summary, "diagnose": Diagnosis}


def issue_warnings(notes: Iterable[Note]) -> None:
    """Issues each warning note as a Python warning, at the line that called our caller."""
    for note in notes:
        if note.level == "warning":
            warnings.warn(note.message, SteplensWarning, stacklevel=3)


def _signature(analysis: Operation) -> inspect.Signature:
    """`self`, the declared parameters with their plain types, and then `rank` and `steps`."""
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    keyword = inspect.Parameter.KEYWORD_ONLY
    declared = inspect.signature(analysis.function).parameters
    parameters = [inspect.Parameter("self", positional)]
    for each in parameters_of(analysis.function, "method"):
        kind = positional if each.option.positional else keyword
        type_ = get_args(declared[each.name].annotation)[0]
        parameters.append(declared[each.name].replace(kind=kind, annotation=type_))
    for name in ("rank", "steps"):
        parameters.append(inspect.Parameter(name, keyword, default=None, annotation=Numbers))
    returns = _REPORT_TYPES.get(analysis.name, ResultFrame)
    return inspect.Signature(parameters, return_annotation=returns)


def _method(analysis: Operation) -> Callable[..., object]:
    signature = _signature(analysis)

    def method(*args: Any, **kwargs: Any) -> object:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"Run.{analysis.name}() {error}") from None
        for name, value in arguments.items():
            if get_origin(type_ := signature.parameters[name].annotation) is Literal:
                one_of(value, get_args(type_))
        narrowing = arguments.pop("rank", None), arguments.pop("steps", None)
        run = RunContext(arguments.pop("self")._dataset.select(*narrowing), Progress())
        result = analysis.function(run, **arguments)
        if report_type := _REPORT_TYPES.get(analysis.name):
            return report_type(run.with_run_notes(result), result.fallback_top)
        # A printed frame does not show its notes, so those that cast doubt on it also warn.
        issue_warnings(Notes(result.notes).worded())
        return ResultFrame._of(run.with_run_notes(result), analysis.default_top or 0)

    method.__name__ = analysis.name
    method.__qualname__ = f"Run.{analysis.name}"
    method.__doc__ = analysis.function.__doc__
    vars(method)["__signature__"] = signature
    return method


METHODS = {name: _method(each) for name, each in API_OPERATIONS.items() if each.is_analysis}
