"""The `steplens` command. The one place where expected failures become a line and an exit code."""

import io
import os
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import typer

from steplens import __version__
from steplens.api.operations import OPERATIONS
from steplens.cli.commands import command_for
from steplens.core.errors import SteplensError, os_reason
from steplens.views.names import printable

DEMO_FOLDER = Path(__file__).with_name("demo")
_BAD_INPUT = 2
_COMMANDS = (*OPERATIONS, "demo")


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )

    @app.callback(invoke_without_command=True)
    def steplens(
        version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    ) -> None:
        """Where does my training step go? Start with `steplens ./traces` or `steplens demo`."""
        if version:
            print(f"steplens {__version__}")
            raise typer.Exit

    for name, operation in OPERATIONS.items():
        app.command(name, short_help=operation.function.__doc__)(command_for(operation))
    about = "The summary of a small recording that ships with steplens."
    app.command("demo", help=about)(command_for(OPERATIONS["summary"], DEMO_FOLDER))
    return app


def _with_command(arguments: list[str]) -> list[str]:
    """`steplens PATH` means `steplens summary PATH`."""
    if not arguments or arguments[0] in (*_COMMANDS, "-h", "--help", "--version"):
        return arguments
    first = arguments[0]
    if first.isalpha() and not os.path.lexists(first):
        hint = "".join(
            f"did you mean `{name}`? " for name in get_close_matches(first, _COMMANDS, 1)
        )
        raise SteplensError(f"{first} is neither a command nor a path; {hint}see steplens --help")
    return ["summary", *arguments]


def main() -> None:
    # Nothing here multiplies matrices, and starting BLAS's threads slows NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        build_app()(_with_command(sys.argv[1:]), prog_name="steplens")
    except SteplensError as error:
        _fail(str(error))
    except OSError as error:
        # Inputs report their own failures, so what is left here is the output.
        if error.filename or error.strerror is None:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _fail(f"cannot write the output: {os_reason(error)}; send it somewhere else")


def _fail(message: str) -> None:
    print(f"steplens: {printable(message)}", file=sys.stderr)
    sys.exit(_BAD_INPUT)
