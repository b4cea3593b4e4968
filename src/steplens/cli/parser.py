"""Makes a command of each operation, including those of the packages above `api`.

This is argparse because the commands are generated anyway, and importing Typer or Cyclopts takes
longer than summarising a cached gigabyte.
"""

import argparse
from argparse import BooleanOptionalAction
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args

from steplens import __version__
from steplens.api.operation import SCHEDULER_HELP, Operation, Parameter, RunOpener, declared_in
from steplens.api.registry import API_OPERATIONS
from steplens.core.errors import SteplensError
from steplens.core.monitoring import DEFAULT_FOLDER, MonitorSettings
from steplens.core.progress import Progress
from steplens.core.recording import RecordOptions
from steplens.fs.url import Location, parse_location

# `steplens --help` follows this order, with the commands that read traces first.
_DECLARED = API_OPERATIONS | declared_in(
    "steplens.monitor.commands",
    "steplens.cluster.commands",
    "steplens.web.commands",
    "steplens.api.tensors",
)
_OFFERED = {name: each for name, each in _DECLARED.items() if each.command}
OPERATIONS = {name: each for name, each in _OFFERED.items() if each.takes is not Progress}
"""The commands that read traces."""
TOOLS = {name: each for name, each in _OFFERED.items() if each.takes is Progress}
"""The commands that read no trace."""
DEMO_FOLDER = Path(__file__).with_name("demo")
COMMANDS = {name.split()[0] for name in _OFFERED} | {"serve", "record", "monitor", "demo"}
DISPATCH_DEFAULTS = {"operation": None, "launcher": None}
"""The parsed values that say what to run. Every command but `serve` sets one."""
_GROUPS = {"checkpoint": "List, verify, compare and convert checkpoints of any format and layout."}
_TOP_HELP = "Rows to show in the terminal; 0 for all. Default: %(default)s."
_STYLES = {
    "json": "Print one JSON object, with every row.",
    "csv": "Print CSV, notes on stderr, with every row.",
    "markdown": "Print a comment for a pull request.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SteplensError(f"{message}; see {self.prog} --help")


class _JoinWithCommas(argparse.Action):
    """`--rank 0 --rank 1` is `--rank 0,1`."""

    def __call__(self, parser: object, namespace: object, values: object, *_: object) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is None else f"{earlier},{values}")


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parses the command line. A flag may stand between the paths of a command that takes many."""
    parser = build_parser()
    options, rest = parser.parse_known_args(arguments)
    if hasattr(options, "paths") and not any(word.startswith("-") for word in rest):
        options.paths = [*(options.paths or ()), *map(parse_location, rest)]
    elif rest:
        is_tool = options.operation and options.operation.takes is Progress
        is_path = not is_tool and not rest[0].startswith("-")
        advice = "pass one PATH, such as the folder of the traces" if is_path else "see --help"
        raise SteplensError(f"unrecognized arguments: {' '.join(rest)}; {advice}")
    return options


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a new flag must never change what a script's flags mean.
    parser = _Parser(
        prog="steplens",
        description="Where does my training step go? Start with `steplens ./traces`.",
        allow_abbrev=False,
    )
    parser.set_defaults(**DISPATCH_DEFAULTS)
    parser.add_argument("--version", action="version", version=f"steplens {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    about = "The summary of a small recording that ships with steplens."
    demo = _command(commands, "demo", about)
    demo.set_defaults(path=DEMO_FOLDER)
    _add_options(demo, OPERATIONS["summary"])
    about = "Run a PyTorch or JAX job unchanged, record a few steps, and summarise them."
    _add_record(_command(commands, "record", about))
    about = "Open the runs under a folder in a browser: every analysis, and a timeline."
    _add_serve(_command(commands, "serve", about))
    _add_operations(commands)
    about = "Run a PyTorch or JAX job unchanged, time every step, and capture it if it slows down."
    _add_monitor(_command(commands, "monitor", about))
    _add_tools(commands)
    return parser


def _command(commands: Any, name: str, about: str | None) -> argparse.ArgumentParser:
    command: _Parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    return command


def _add_operations(commands: Any) -> None:
    where = "A trace, a folder above traces, an archive or a saved run; or the URL of one."
    for name, operation in OPERATIONS.items():
        command = _command(commands, name, operation.help)
        if operation.takes is not RunOpener:
            command.add_argument("path", metavar="PATH", type=_location, help=where)
        _add_options(command, operation)


def _add_tools(commands: Any) -> None:
    parents = {"": commands}
    for name, tool in TOOLS.items():
        group, _, subcommand = name.rpartition(" ")
        if group not in parents:
            parent = _command(commands, group, _GROUPS[group])
            parents[group] = parent.add_subparsers(metavar="COMMAND", required=True)
        _add_options(_command(parents[group], subcommand, tool.help), tool)


def _add_serve(command: argparse.ArgumentParser) -> None:
    about = "A folder of runs, or one run; or the URL of either."
    command.add_argument("path", metavar="PATH", type=_location, help=about)
    about = "0 takes any that is free. Default: %(default)s."
    command.add_argument("--port", metavar="N", type=_count, default=6007, help=about)
    about = "The address to listen on. Default: %(default)s."
    command.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help=about)
    about = "The path under which a proxy passes requests on, unless it strips it."
    command.add_argument("--prefix", metavar="/PATH", default="", help=about)
    about = "With --no-token, another name under which a proxy reaches this server."
    command.add_argument("--allow-host", metavar="NAME", action="append", default=[], help=about)
    about = "Let every user of this machine in. Only on loopback."
    command.add_argument("--no-token", action="store_true", help=about)
    command.add_argument("--no-browser", action="store_true", help="Only print the link.")
    about = "Also read what links in the folder lead to outside it."
    command.add_argument("--follow-links", action="store_true", help=about)
    _add_rules(command)


def _add_record(command: argparse.ArgumentParser) -> None:
    _add_launcher(command, "record", "the traces", "traces")
    for flag, about in (("steps", "Steps to record"), ("warmup", "Steps to let pass first")):
        default = getattr(RecordOptions, flag)
        about += ". Default: %(default)s."
        command.add_argument(f"--{flag}", metavar="N", type=_count, default=default, help=about)
    _add_list(command, "--rank", "ranks")
    for flag, about in (
        ("shapes", "The shapes of ops' inputs"),
        ("stacks", "Python stacks, which slow the host"),
        ("memory", "Allocations"),
    ):
        default = getattr(RecordOptions, flag)
        about += f". Default: {'on' if default else 'off'}."
        command.add_argument(f"--{flag}", action=BooleanOptionalAction, default=default, help=about)


def _add_monitor(command: argparse.ArgumentParser) -> None:
    _add_launcher(command, "monitor", "logs and captures", DEFAULT_FOLDER)
    for each in (each for each in fields(MonitorSettings) if each.metadata):
        type_: Any = next(iter(get_args(each.type)), each.type)
        default = "" if each.default is None else " Default: %(default)s."
        command.add_argument(
            f"--{each.name.replace('_', '-')}",
            metavar="ADDRESS" if type_ is str else "N",
            type=_count if type_ is int else _number if type_ is float else str,
            default=each.default,
            help=f"{each.metadata['about']}.{default}",
        )


def _add_launcher(command: argparse.ArgumentParser, name: str, contents: str, folder: str) -> None:
    """Adds what `record` and `monitor` share: the folder to write to, and the job's command."""
    command.set_defaults(launcher=name)
    about = f"The folder for {contents}, shared by all nodes. Default: %(default)s."
    command.add_argument("-o", "--output", metavar="DIR", type=_path, default=folder, help=about)
    about = "Such as python train.py."
    command.add_argument("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help=about)


def _add_list(command: argparse.ArgumentParser, flag: str, noun: str) -> None:
    about = f"Only these {noun}, as 3 or 0,4-7."
    command.add_argument(flag, metavar="LIST", action=_JoinWithCommas, help=about)


def _add_options(command: argparse.ArgumentParser, operation: Operation) -> None:
    command.set_defaults(operation=operation, top=operation.default_top, style="text")
    for parameter in operation.parameters:
        _add_parameter(command, parameter)
    reads_traces = operation.takes is not Progress
    if reads_traces:
        _add_list(command, "--rank", "ranks")
        _add_list(command, "--steps", "steps")
    if operation.default_top is not None or operation.top_help:
        about = operation.top_help or _TOP_HELP
        command.add_argument("--top", metavar="N", type=_count, help=about)
    styles = command.add_mutually_exclusive_group()
    for name in ("json", "csv", "markdown") if operation.markdown else ("json", "csv"):
        about = _STYLES[name]
        styles.add_argument(f"--{name}", dest="style", action="store_const", const=name, help=about)
    if reads_traces:
        _add_rules(command)
        command.add_argument("--scheduler", metavar="ADDRESS", help=SCHEDULER_HELP)


def _add_rules(command: argparse.ArgumentParser) -> None:
    about = "A TOML file of rules that name communication kernels."
    command.add_argument("--rules", metavar="FILE", type=_path, help=about)
    about = "Take each range, op, function or kernel with this in its name as the mark of a step."
    command.add_argument("--step-marker", metavar="REGEX", help=about)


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
        settings |= {"type": _location, "nargs": "+", "action": "extend"}
    elif parameter.type == list[str]:
        settings["action"] = "append"
    else:
        settings["type"] = _path if parameter.type is Path else parameter.type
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


def _location(text: str) -> Location:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return parse_location(text)


def _path(text: str) -> Path:
    if not isinstance(path := _location(text), Path):
        raise argparse.ArgumentTypeError(f"{path} is a URL, and this must be a local path")
    return path


def _number(text: str) -> float:
    """A share may be written as 10%."""
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)
