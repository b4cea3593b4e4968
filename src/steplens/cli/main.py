"""The `steplens` command. The one place where expected failures become a line and an exit code."""

import argparse
import atexit
import codecs
import gc
import io
import os
import sys
from collections.abc import Collection
from contextlib import ExitStack

from steplens import __version__
from steplens.api.operation import Operation, RunContext, RunOpener
from steplens.api.registry import API_OPERATIONS
from steplens.cli.arguments import DISPATCH_DEFAULTS, add_trace_command, new_parser, parse
from steplens.cli.startup import exit_at_once, import_numpy
from steplens.core.errors import SteplensError
from steplens.core.progress import Progress
from steplens.core.redaction import redact
from steplens.views.result import Result
from steplens.views.text import printable

_GATE_FAILED = 1
_BAD_INPUT = 2
_UNCONFIRMED = 3
_INTERRUPTED = 130
_ASCII = {"µ": "u", "…": "~", "→": "->", "×": "x"}


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit code. Without `arguments` it is the whole program, which must end next."""
    codecs.register_error("steplens", _ascii_fallback)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="steplens")
    if arguments is not None:
        return _exit_code(arguments)
    codes: list[int] = []
    # It is registered first, and so runs after whatever the command registers.
    atexit.register(exit_at_once, codes)
    codes.append(_exit_code(sys.argv[1:]))
    return codes[0]


def _exit_code(arguments: list[str]) -> int:
    try:
        return _run(arguments)
    except SteplensError as error:
        print(f"steplens: {printable(redact(str(error)))}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(arguments: list[str]) -> int:
    # Imports and parsing make many objects and few cycles.
    gc.set_threshold(250_000)
    options = _parse(arguments or ["--help"])
    if options.launcher:
        from steplens.cli.launching import launch_job

        return launch_job(options)
    # Nothing here multiplies matrices, and BLAS's threads would spin on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if options.operation is None:
        serve = _serve_mcp if "roots" in options else _serve
        serve(options)
        return 0

    import_numpy()
    from steplens.cli.output import print_result
    from steplens.views.progress import progress_bar

    with progress_bar() as progress, ExitStack() as stack:
        if getattr(options, "scheduler", None):
            import logging

            # Dask would log a traceback for a lost connection, which we report in a line.
            logging.disable()
            stack.callback(logging.disable, logging.NOTSET)
        result = _run_operation(options.operation, options, progress)
    if result.live and options.style == "text" and sys.stdout.isatty():
        from steplens.cli.screen import show_live

        result = show_live(result, options.top)
    print_result(result, options.style, options.top)
    if result.failed:
        return _GATE_FAILED
    return _UNCONFIRMED if result.unconfirmed else 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    """Declares every command only if it must, since that takes longer than many an analysis."""
    first = arguments[0]
    is_word = first[:1].isalpha() and first.replace("-", "").isalpha()
    if not is_word and first not in ("-h", "--help", "--version"):
        # `steplens PATH` means `steplens summary PATH`.
        return _parse(["summary", *arguments])
    parser, commands = new_parser()
    if first in API_OPERATIONS and API_OPERATIONS[first].command:
        add_trace_command(commands, API_OPERATIONS[first])
    elif first != "--version":
        from steplens.cli.parser import COMMANDS, build_parser

        if is_word and first not in COMMANDS:
            _require_path(first, COMMANDS)
            return _parse(["summary", *arguments])
        parser = build_parser()
    return parse(parser, arguments)


def _require_path(word: str, commands: Collection[str]) -> None:
    if word.isalpha() and not os.path.lexists(word):
        from difflib import get_close_matches

        hint = "".join(f"did you mean `{name}`? " for name in get_close_matches(word, commands, 1))
        raise SteplensError(f"{word} is neither a command nor a path; {hint}see steplens --help")


def _run_operation(operation: Operation, options: argparse.Namespace, progress: Progress) -> Result:
    arguments = {each.name: getattr(options, each.name) for each in operation.parameters}
    if operation.takes is Progress:
        return operation.run(progress, **arguments)
    opener = RunOpener(
        options.rank, options.steps, options.rules, progress, options.scheduler, options.step_marker
    )
    if operation.takes is RunOpener:
        return operation.run(opener, **arguments)
    run = RunContext(opener.open(options.path), progress)
    opener.require_rules_used()
    return operation.run(run, **arguments)


def _serve(options: argparse.Namespace) -> None:
    from steplens.compat.routes import visualdl_routes
    from steplens.web.server import serve

    flags = {key: value for key, value in vars(options).items() if key not in DISPATCH_DEFAULTS}
    serve(**flags, more_routes=visualdl_routes, version=__version__)


def _serve_mcp(options: argparse.Namespace) -> None:
    from importlib.util import find_spec

    if not find_spec("mcp_types"):
        raise SteplensError("this needs version 2 of the MCP SDK; pip install 'steplens[mcp]'")
    from steplens.mcp.server import serve

    serve(options.roots, options.rules, options.step_marker, __version__)


def _ascii_fallback(error: UnicodeError) -> tuple[str, int]:
    """Replaces a character that the terminal's encoding lacks."""
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return _ASCII.get(error.object[error.start], "?"), error.start + 1
