"""The parser of all commands, including those of the packages above `api`."""

import argparse
from argparse import BooleanOptionalAction
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from steplens.api.operation import declared_in
from steplens.api.registry import API_OPERATIONS
from steplens.cli.arguments import (
    add_command,
    add_list,
    add_options,
    add_rules,
    add_trace_command,
    new_parser,
    to_count,
    to_location,
    to_path,
)
from steplens.core.monitoring import DEFAULT_FOLDER, MonitorSettings
from steplens.core.progress import Progress
from steplens.core.recording import RecordOptions

# `steplens --help` follows this order, with the commands that read traces first.
_DECLARED = API_OPERATIONS | declared_in(
    "steplens.monitor.commands",
    "steplens.doctor.commands",
    "steplens.cluster.commands",
    "steplens.web.commands",
    "steplens.api.tensors",
)
_OFFERED = {name: each for name, each in _DECLARED.items() if each.command}
OPERATIONS = {name: each for name, each in _OFFERED.items() if each.takes is not Progress}
"""The commands that read traces."""
TOOLS = {name: each for name, each in _OFFERED.items() if each.takes is Progress}
"""The commands that read no trace."""
OUTPUT_FOLDERS = {"record": "traces", "monitor": DEFAULT_FOLDER}
DEMO_FOLDER = Path(__file__).with_name("demo")
COMMANDS = {name.split()[0] for name in _OFFERED} | {"serve", "mcp", "record", "monitor", "demo"}
_GROUPS = {"checkpoint": "List, verify, compare and convert checkpoints of any format and layout."}


def build_parser() -> argparse.ArgumentParser:
    parser, commands = new_parser()
    about = "The summary of a small recording that ships with steplens."
    demo = add_command(commands, "demo", about)
    demo.set_defaults(path=DEMO_FOLDER)
    add_options(demo, OPERATIONS["summary"])
    about = "Run a PyTorch or JAX job unchanged, record a few steps, and summarise them."
    _add_record(add_command(commands, "record", about))
    about = "Open the runs under a folder in a browser: every analysis, and a timeline."
    _add_serve(add_command(commands, "serve", about))
    about = "Give a coding agent the analyses as MCP tools, over standard input and output."
    _add_mcp(add_command(commands, "mcp", about))
    for operation in OPERATIONS.values():
        add_trace_command(commands, operation)
    about = "Run a PyTorch or JAX job unchanged, time every step, and capture it if it slows down."
    _add_monitor(add_command(commands, "monitor", about))
    _add_tools(commands)
    return parser


def _add_tools(commands: Any) -> None:
    parents = {"": commands}
    for name, tool in TOOLS.items():
        group, _, subcommand = name.rpartition(" ")
        if group not in parents:
            parent = add_command(commands, group, _GROUPS[group])
            parents[group] = parent.add_subparsers(metavar="COMMAND", required=True)
        add_options(add_command(parents[group], subcommand, tool.help), tool)


def _add_serve(command: argparse.ArgumentParser) -> None:
    about = "A folder of runs, or one run; or the URL of either."
    command.add_argument("path", metavar="PATH", type=to_location, help=about)
    about = "0 takes any that is free. Default: %(default)s."
    command.add_argument("--port", metavar="N", type=to_count, default=6007, help=about)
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
    add_rules(command)


def _add_mcp(command: argparse.ArgumentParser) -> None:
    about = "A folder that the agent may read, or one run."
    command.add_argument("roots", metavar="PATH", type=to_path, nargs="+", help=about)
    add_rules(command)


def _add_record(command: argparse.ArgumentParser) -> None:
    _add_launcher(command, "record", "the traces")
    about = (
        "Record the next steps of a job that runs under steplens monitor. Give the monitor's "
        "folder in place of a command. Default: the one in use here."
    )
    command.add_argument("--now", action="store_true", help=about)
    for flag, about in (("steps", "Steps to record"), ("warmup", "Steps to let pass first")):
        default = getattr(RecordOptions, flag)
        about += ". Default: %(default)s."
        command.add_argument(f"--{flag}", metavar="N", type=to_count, default=default, help=about)
    add_list(command, "--rank", "ranks")
    for flag, about in (
        ("shapes", "The shapes of ops' inputs"),
        ("stacks", "Python stacks, which slow the host"),
        ("memory", "Allocations"),
    ):
        default = getattr(RecordOptions, flag)
        about += f". Default: {'on' if default else 'off'}."
        command.add_argument(f"--{flag}", action=BooleanOptionalAction, default=default, help=about)


def _add_monitor(command: argparse.ArgumentParser) -> None:
    _add_launcher(command, "monitor", "logs and captures")
    for each in (each for each in fields(MonitorSettings) if each.metadata):
        type_: Any = next(iter(get_args(each.type)), each.type)
        default = "" if each.default is None else " Default: %(default)s."
        command.add_argument(
            f"--{each.name.replace('_', '-')}",
            metavar="ADDRESS" if type_ is str else "N",
            type=to_count if type_ is int else _to_number if type_ is float else str,
            default=each.default,
            help=f"{each.metadata['about']}.{default}",
        )


def _add_launcher(command: argparse.ArgumentParser, name: str, contents: str) -> None:
    """Adds what `record` and `monitor` share: the folder to write to, and the job's command."""
    command.set_defaults(launcher=name)
    about = f"The folder for {contents}, shared by all nodes. Default: {OUTPUT_FOLDERS[name]}."
    command.add_argument("-o", "--output", metavar="DIR", type=to_path, help=about)
    about = "Such as python train.py."
    command.add_argument("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help=about)


def _to_number(text: str) -> float:
    """A share may be written as 10%."""
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None
