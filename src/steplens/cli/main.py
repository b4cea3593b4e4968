"""The `steplens` command. The one place where expected failures become a line and an exit code."""

import codecs
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches

from steplens.api.declaration import Opener, Operation
from steplens.cli.parser import COMMANDS, parse
from steplens.core.errors import SteplensError
from steplens.core.redaction import without_secrets
from steplens.views.names import printable

_GATE_FAILED = 1
_BAD_INPUT = 2
_UNCONFIRMED = 3
_INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> int:
    codecs.register_error("steplens", _spell_plainly)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="steplens")
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except SteplensError as error:
        print(f"steplens: {printable(without_secrets(str(error)))}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(arguments: list[str]) -> int:
    options = parse(_with_command(arguments))
    if options.operation is None and options.launcher:
        from steplens.cli.launching import launch_job

        return launch_job(options)
    # Nothing here multiplies matrices, and BLAS's threads would spin on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and parsing make many objects and few cycles.
    gc.set_threshold(250_000)
    if options.operation is None:
        from steplens.web.server import serve

        where = (options.host, options.port, options.prefix, options.allow_host)
        what = (options.follow_links, options.rules, options.step_marker)
        serve(options.path, *where, *what, no_token=options.no_token, no_browser=options.no_browser)
        return 0

    from steplens.cli.output import print_answer
    from steplens.views.progress import progress_bar

    operation: Operation = options.operation
    own = {parameter.name: getattr(options, parameter.name) for parameter in operation.parameters}
    with progress_bar() as progress, _without_logs(getattr(options, "scheduler", None)):
        if operation.reads_traces:
            narrowing = (options.rank, options.steps, options.rules)
            opener = Opener(
                *narrowing, progress, scheduler=options.scheduler, step_marker=options.step_marker
            )
            answer = operation.answer(opener, options.path, **own)
        else:
            answer = operation.function(progress, **own)
    if answer.live and options.style == "text" and sys.stdout.isatty():
        from steplens.cli.live import follow

        answer = follow(answer, options.top)
    print_answer(answer, options.style, options.top)
    if answer.failed:
        return _GATE_FAILED
    return _UNCONFIRMED if answer.unconfirmed else 0


@contextmanager
def _without_logs(scheduler: str | None) -> Iterator[None]:
    """What matters of a lost connection is said in one line, where Dask would log a traceback."""
    with ExitStack() as stack:
        if scheduler:
            import logging

            logging.disable()
            stack.callback(logging.disable, logging.NOTSET)
        yield


def _spell_plainly(error: UnicodeError) -> tuple[str, int]:
    """For a terminal that lacks some character."""
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return {"µ": "u", "…": "~", "→": "->", "×": "x"}.get(
        error.object[error.start], "?"
    ), error.start + 1


def _with_command(arguments: list[str]) -> list[str]:
    """`steplens PATH` means `steplens summary PATH`."""
    if not arguments or arguments[0] in (*COMMANDS, "-h", "--help", "--version"):
        return arguments or ["--help"]
    first = arguments[0]
    if first.isalpha() and not os.path.lexists(first):
        hint = "".join(f"did you mean `{name}`? " for name in get_close_matches(first, COMMANDS, 1))
        raise SteplensError(f"{first} is neither a command nor a path; {hint}see steplens --help")
    return ["summary", *arguments]
