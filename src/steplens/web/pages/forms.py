"""Forms, and what the two pages that have one share. Their values live in the address."""

from collections.abc import Sequence
from typing import Annotated

from rich.console import Group
from rich.text import Text

from steplens.api.declaration import About, Answer
from steplens.core.errors import SteplensError
from steplens.devices.catalogue import catalogue
from steplens.views.table import Indented, TableView
from steplens.web.pages import blocks
from steplens.web.pages.blocks import MAX_ROWS, Block

AS_THE_FLAG = About("As the command's flag.")
Whole = Annotated[int | None, AS_THE_FLAG]
Number = Annotated[float | None, AS_THE_FLAG]


def form(title: str, fields: Sequence[Block], action: str) -> Block:
    return {"type": "form", "title": title, "fields": fields, "action": action}


def field(title: str, name: str, value: object, hint: str = "", **more: object) -> Block:
    """`more` may give `options` to choose from, `suggestions`, or `rows` for a long text."""
    text = "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    return {"title": title, "name": name, "value": text, "hint": hint, **more}


def device_names(count: str = "") -> list[str]:
    return [count + device.name for device in catalogue()]


def link_fields(per_node: int | None, link: float | None, network: float | None) -> list[Block]:
    return [
        field("Devices in a node", "per_node", per_node, "the usual"),
        field("Link, GB/s", "link_gb_s", link, "the usual"),
        field("Network, GB/s", "network_gb_s", network, "the usual"),
    ]


def refusal(error: SteplensError) -> Block:
    """For under the form, which must stay on the page to be mended."""
    return blocks.empty("That cannot be worked out", str(error)) | {"tone": "bad"}


def around_table(answer: Answer) -> tuple[list[str], TableView, list[str]]:
    """What the terminal shows: the lines above its table, the table, and those below."""
    view = answer.view(MAX_ROWS)
    assert isinstance(view, Group)
    parts = view.renderables
    at, table = next((at, part) for at, part in enumerate(parts) if isinstance(part, TableView))
    return _lines(parts[:at]), table, _lines(parts[at + 1 :])


def _lines(parts: Sequence[object]) -> list[str]:
    texts = (" " * p.indent + p.text.plain if isinstance(p, Indented) else p for p in parts)
    return [str(text).strip("\n") for text in texts if isinstance(text, str | Text) and text]
