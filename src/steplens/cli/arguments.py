"""Makes a command of an operation: its arguments and flags follow from the declaration.

This is argparse because the commands are generated anyway, and importing Typer or Cyclopts takes
longer than summarising a cached gigabyte.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from steplens import __version__
from steplens.api.operation import SCHEDULER_HELP, STEP_MARKER_HELP, Operation, Parameter, RunOpener
from steplens.core.errors import SteplensError
from steplens.core.progress import Progress
from steplens.fs.url import Location, parse_location

DISPATCH_DEFAULTS = {"operation": None, "launcher": None}
"""The parsed values that say what to run. Every command but `serve` and `mcp` sets one."""
_TOP_HELP = "Rows to show in the terminal; 0 for all. Default: %(default)s."
_STYLES = {
    "json": "Print one JSON object, with every row.",
    "csv": "Print CSV, notes on stderr, with every row.",
    "markdown": "Print a comment for a pull request.",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # Each new argument makes a formatter, and finding the terminal's width takes an import.
        super().__init__(formatter_class=partial(argparse.HelpFormatter, width=80), **settings)

    def format_help(self) -> str:
        self.formatter_class = argparse.HelpFormatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise SteplensError(f"{message}; see {self.prog} --help")


class _JoinWithCommas(argparse.Action):
    """`--rank 0 --rank 1` is `--rank 0,1`."""

    def __call__(self, parser: object, namespace: object, values: object, *_: object) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is None else f"{earlier},{values}")


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parses the command line. A flag may stand between the paths of a command that takes many."""
    options, rest = parser.parse_known_args(arguments)
    if getattr(options, "now", False) and not options.output and options.command:
        # `record --now DIR` has a folder where the job's command would begin.
        folder, *flags = options.command
        if folder != "--":
            return parse(parser, [*arguments[: -len(options.command)], "-o", folder, *flags])
    if hasattr(options, "paths") and not any(word.startswith("-") for word in rest):
        options.paths = [*(options.paths or ()), *map(parse_location, rest)]
    elif rest:
        is_tool = options.operation and options.operation.takes is Progress
        is_path = not is_tool and not rest[0].startswith("-")
        advice = "pass one PATH, such as the folder of the traces" if is_path else "see --help"
        raise SteplensError(f"unrecognized arguments: {' '.join(rest)}; {advice}")
    return options


def new_parser() -> tuple[argparse.ArgumentParser, Any]:
    """Returns the parser of `steplens` without any command, and the group to add them to."""
    # No abbreviations: a new flag must never change what a script's flags mean.
    parser = _Parser(
        prog="steplens",
        description="Where does my training step go? Start with `steplens ./traces`.",
        allow_abbrev=False,
    )
    parser.set_defaults(**DISPATCH_DEFAULTS)
    parser.add_argument("--version", action="version", version=f"steplens {__version__}")
    return parser, parser.add_subparsers(title="commands", metavar="COMMAND")


def add_command(commands: Any, name: str, about: str | None) -> argparse.ArgumentParser:
    command: _Parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    return command


def add_trace_command(commands: Any, operation: Operation) -> None:
    """Adds the command of an operation that reads traces."""
    command = add_command(commands, operation.name, operation.help)
    if operation.takes is not RunOpener:
        where = "A trace, a folder above traces, an archive or a saved run; or the URL of one."
        command.add_argument("path", metavar="PATH", type=to_location, help=where)
    add_options(command, operation)


def add_list(command: argparse.ArgumentParser, flag: str, noun: str) -> None:
    about = f"Only these {noun}, as 3 or 0,4-7."
    command.add_argument(flag, metavar="LIST", action=_JoinWithCommas, help=about)


def add_options(command: argparse.ArgumentParser, operation: Operation) -> None:
    command.set_defaults(operation=operation, top=operation.default_top, style="text")
    for parameter in operation.parameters:
        _add_parameter(command, parameter)
    reads_traces = operation.takes is not Progress
    if reads_traces:
        add_list(command, "--rank", "ranks")
        add_list(command, "--steps", "steps")
    if operation.default_top is not None or operation.top_help:
        about = operation.top_help or _TOP_HELP
        command.add_argument("--top", metavar="N", type=to_count, help=about)
    styles = command.add_mutually_exclusive_group()
    for name in ("json", "csv", "markdown") if operation.markdown else ("json", "csv"):
        about = _STYLES[name]
        styles.add_argument(f"--{name}", dest="style", action="store_const", const=name, help=about)
    if reads_traces:
        add_rules(command)
        command.add_argument("--scheduler", metavar="ADDRESS", help=SCHEDULER_HELP)


def add_rules(command: argparse.ArgumentParser) -> None:
    about = "A TOML file of rules that name communication kernels."
    command.add_argument("--rules", metavar="FILE", type=to_path, help=about)
    command.add_argument("--step-marker", metavar="REGEX", help=STEP_MARKER_HELP)


def _add_parameter(command: argparse.ArgumentParser, parameter: Parameter) -> None:
    option = parameter.option
    # argparse reads help as a format string.
    about = option.help.replace("%", "%%")
    settings: dict[str, Any] = {"metavar": option.metavar}
    if parameter.type is bool:
        settings = {"action": "store_true"}
    elif parameter.choices:
        settings = {"choices": parameter.choices, "type": str.lower}
        if isinstance(parameter.default, str) and "Default" not in about:
            about += " Default: %(default)s."
    elif parameter.type == list[Location]:
        settings |= {"type": to_location, "nargs": "+", "action": "extend"}
    elif parameter.type == list[str]:
        settings["action"] = "append"
    else:
        settings["type"] = to_path if parameter.type is Path else parameter.type
    if not parameter.is_required:
        settings["default"] = parameter.default
    if option.positional:
        names = [parameter.name]
        settings["metavar"] = option.metavar or parameter.name.upper()
        if not parameter.is_required:
            settings["nargs"] = "*" if "nargs" in settings else "?"
    else:
        names = [*filter(None, [option.short]), f"--{parameter.name.replace('_', '-')}"]
        settings["required"] = parameter.is_required
    command.add_argument(*names, help=about, **settings)


def to_location(text: str) -> Location:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return parse_location(text)


def to_path(text: str) -> Path:
    if not isinstance(path := to_location(text), Path):
        raise argparse.ArgumentTypeError(f"{path} is a URL, and this must be a local path")
    return path


def to_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)
