"""Makes a command of each operation."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from steplens.api.declaration import About, Operation, Request
from steplens.core.errors import SteplensError

_SHARED = [
    ("rank", str | None, None, "Only these ranks, as 3 or 0,4-7."),
    ("steps", str | None, None, "Only these steps, as 3 or 0,4-7."),
    ("json", bool, False, "Print one JSON object, with every row."),
    ("csv", bool, False, "Print CSV, with every row. Notes go to stderr."),
    ("rules", Path | None, None, "A TOML file of rules that name communication kernels."),
]
_PATH = About("A trace, a folder above traces, an archive or a saved run.", positional=True)


def command_for(operation: Operation, fixed_path: Path | None = None) -> Callable[..., None]:
    def command(**given: Any) -> None:
        from steplens.cli.output import print_answer
        from steplens.views.progress import progress_bar

        path, top = fixed_path or given.pop("path"), given.pop("top", None)
        rank, steps, as_json, as_csv, rules = (given.pop(name) for name, *_ in _SHARED)
        if as_json and as_csv:
            raise SteplensError("--json and --csv exclude each other; pass one")
        if top is not None and top < 0:
            raise SteplensError("--top cannot be negative; pass 0 for all rows")
        with progress_bar() as progress:
            answer = operation.function(Request.open(path, rank, steps, rules, progress), **given)
        print_answer(answer, "json" if as_json else "csv" if as_csv else "text", top)

    parameters = [] if fixed_path else [_parameter("path", Path, inspect.Parameter.empty, _PATH)]
    for own in list(inspect.signature(operation.function).parameters.values())[1:]:
        type_, about = get_args(own.annotation)
        parameters.append(_parameter(own.name, type_, own.default, about))
    if operation.default_top is not None:
        about = About("Rows to show in the terminal; 0 for all.")
        parameters.append(_parameter("top", int, operation.default_top, about))
    parameters += [
        _parameter(n, type_, default, About(text)) for n, type_, default, text in _SHARED
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = operation.function.__doc__
    return command


def _parameter(name: str, type_: object, default: object, about: About) -> inspect.Parameter:
    flags = [f"--{name}", *filter(None, [about.short])]
    if about.positional:
        spec = typer.Argument(help=about.help, metavar=name.upper(), readable=False)
    else:
        spec = typer.Option(*flags, help=about.help, readable=False)
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=Annotated[type_, spec])
