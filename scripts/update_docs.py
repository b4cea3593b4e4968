"""Rewrites the generated parts of the docs: the table reference, and the README's demo output."""

import contextlib
import inspect
import io
import os
import re
from dataclasses import fields
from pathlib import Path

from steplens.cli.main import main
from steplens.store.capture import TABLE_TYPES

ROOT = Path(__file__).resolve().parents[1]


def table_reference() -> str:
    lines = []
    for name, table in TABLE_TYPES.items():
        lines += [f"### `{name}`", "", inspect.getdoc(table) or "", ""]
        for column in fields(table):
            type_, doc = column.metadata["type"], column.metadata["doc"]
            if type_.choices:
                doc += ": " + ", ".join(f"`{choice.name.lower()}`" for choice in type_.choices)
            shown = f"`{type_.refers_to}.id`" if type_.refers_to else type_.name
            lines.append(f"- `{column.name}` ({shown}): {doc}")
        lines.append("")
    return "\n".join(lines)


def demo_output() -> str:
    os.environ["COLUMNS"] = "96"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["demo"])
    screen = re.sub(r"(?m)^.*demo, (?=4 ranks)", "./traces, ", output.getvalue())
    return f"```text\n$ steplens ./traces\n{screen.partition(chr(10) + 'note:')[0].rstrip()}\n```\n"


def updated_pages() -> dict[Path, str]:
    pages = {}
    for name, part in (("docs/outputs.md", table_reference()), ("README.md", demo_output())):
        before, _, rest = (ROOT / name).read_text("utf-8").partition("<!-- generated -->\n")
        after = rest.partition("<!-- end -->")[2]
        pages[ROOT / name] = f"{before}<!-- generated -->\n{part}<!-- end -->{after}"
    return pages


if __name__ == "__main__":
    for path, text in updated_pages().items():
        path.write_text(text, "utf-8")
