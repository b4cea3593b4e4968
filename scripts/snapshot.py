"""Records what every command prints for every shared input, to show that a change alters nothing.

    python scripts/snapshot.py take before/        # on the old code
    python scripts/snapshot.py take after/         # on the new code
    python scripts/snapshot.py diff before/ after/

A snapshot holds the exit code, stdout and stderr of each command, as JSON and as text, and a digest
of each table that `sql` reads. `diff` compares the cases that the second folder has, and exits 1
if one differs.
"""

import argparse
import contextlib
import difflib
import hashlib
import io
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
TRACE_COMMANDS = [
    "summary",
    "diagnose",
    "path",
    "path --by kernel",
    "path --what-if matmul --speedup 2",
    "idle",
    "comm",
    "comm --by size",
    "ranks",
    "steps",
    "steps --phases",
    "ops",
    "ops --by shape",
    "ops --by stack",
    "kernels",
    "kernels --by op --copies",
    "modules",
    "roofline",
    "memory",
    "predict --on h100",
    "predict --on 16xa100",
]
PLAN_CLUSTER = "64xh100"
TOOL_COMMANDS = [
    "devices",
    "relayout 4096x4096 dp,* *,tp --mesh dp=2,tp=4",
]
_DIFF_LINES = 14


def cases(shared: Path) -> Iterator[tuple[str, list[list[str]]]]:
    """The name of each case, with its command lines. `{out}` stands for a scratch folder."""
    for group in ("corpus", "recorded", "field", "visualdl/logs", "tensorflow/xplane"):
        folders = sorted(
            path for path in (shared / group).iterdir() if path.is_dir() and path.name != "LICENSES"
        )
        folders = folders or [shared / group]
        for before, folder in zip([folders[-1], *folders], folders, strict=False):
            name, lines = f"{group}/{folder.name}", []
            for command in TRACE_COMMANDS:
                first, *options = command.split()
                lines += _in_both_styles([first, str(folder), *options])
            lines += _in_both_styles(["compare", str(before), str(folder)])
            lines += [
                ["tables", str(folder)],
                ["baseline", str(folder), "-o", "{out}/baseline.json", "--json"],
                ["compare", "{out}/baseline.json", str(folder), "--json"],
                ["export", str(folder), "-o", "{out}/trace.json"],
                ["summary", "{out}/trace.json", "--json"],
            ]
            yield name, lines
    for config in sorted((shared / "measured/models").glob("*.json")):
        yield f"plan/{config.stem}", _in_both_styles(["plan", str(config), "--on", PLAN_CLUSTER])
    for index in sorted((shared / "tensorflow/checkpoints").rglob("*.index")):
        lines = [["checkpoint", name, str(index.with_suffix(""))] for name in ("list", "verify")]
        name = f"checkpoint/{index.parent.name}-{index.stem}"
        yield name, [each for line in lines for each in _in_both_styles(line)]
    yield "tools", [each for line in TOOL_COMMANDS for each in _in_both_styles(line.split())]


def _in_both_styles(line: list[str]) -> list[list[str]]:
    return [[*line, "--json"], line]


def _print_tables(path: str) -> int:
    """A digest of each column of each table, since the tables themselves are large."""
    import steplens

    try:
        run = steplens.open(path)
    except steplens.SteplensError:
        return 2
    for table in run.sql("SHOW TABLES")["name"]:
        for column in run.table(table):
            digest = hashlib.blake2b(repr(column.to_list()).encode(), digest_size=8).hexdigest()
            print(f"{table}.{column.name} {len(column)} {digest}")
    return 0


def _output_of(line: list[str]) -> str:
    from steplens.cli.main import main

    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        try:
            status = _print_tables(line[1]) if line[0] == "tables" else main(line)
        except SystemExit as stop:
            status = stop.code
    text = out.buffer.getvalue().decode()
    if "--json" in line and text.startswith("{"):
        text = json.dumps(json.loads(text), indent=0)
    return f"exit {status}\n{text}"


def take(folder: Path, shared: Path, only: str, commands: str) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(STEPLENS_CACHE=cache, COLUMNS="120")
        for name, lines in cases(shared):
            if not re.search(only, name):
                continue
            outputs = {}
            with tempfile.TemporaryDirectory() as scratch:
                for line in lines:
                    if re.search(commands, line[0]):
                        text = _output_of([word.replace("{out}", scratch) for word in line])
                        outputs[" ".join(line)] = text.replace(scratch, "{out}")
            (folder / f"{name.replace('/', '-')}.json").write_text(json.dumps(outputs))
    return 0


def diff(before: Path, after: Path) -> int:
    compared = different = 0
    for file in sorted(after.glob("*.json")):
        old = json.loads((before / file.name).read_text())
        for line, text in json.loads(file.read_text()).items():
            compared += 1
            if text != old[line]:
                different += 1
                lines = difflib.unified_diff(old[line].splitlines(), text.splitlines(), n=1)
                print(f"$ steplens {line}", *list(lines)[2:_DIFF_LINES], sep="\n")
    print(f"{different:,} of {compared:,} outputs differ")
    return 1 if different or not compared else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    actions = parser.add_subparsers(dest="action", required=True)
    taking = actions.add_parser("take")
    taking.add_argument("folder", type=Path)
    taking.add_argument("--shared", type=Path, default=ROOT.parent / "shared")
    taking.add_argument("--only", default="", help="a regular expression for the cases' names")
    taking.add_argument("--commands", default="", help="a regular expression for the commands")
    comparing = actions.add_parser("diff")
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    options = parser.parse_args()
    if options.action == "diff":
        return diff(options.before, options.after)
    return take(options.folder, options.shared.resolve(), options.only, options.commands)


if __name__ == "__main__":
    sys.exit(main())
