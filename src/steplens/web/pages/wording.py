"""Results are worded for the terminal. On a page, their flags and commands become its controls.

`static/dom.js` makes a link of "the Findings page", and of "the “Steps” box".
"""

import re
from collections.abc import Mapping
from itertools import chain
from typing import get_args

from steplens.core.training import Method, Optimizer, Precision, SoftwareName, WeightPrecision

_PAGES = {
    "diagnose": "Findings",
    "idle": "Findings",
    "path": "Findings",
    "steps": "Overview",
    "ops": "Operators",
    "regions": "Operators",
    "kernels": "Kernels",
    "roofline": "Kernels",
    "ranks": "Distributed",
    "memory": "Memory",
    "serving": "Serving",
    "plan": "Plan",
}
_BOXES = {
    "rank": "Ranks",
    "steps": "Steps",
    "step-marker": "Step marker",
    "device": "Peaks of",
    "source": "Recorded on",
}
_COMMAND = f"(?:{'|'.join(_PAGES)})"
_COMMANDS = re.compile(
    rf"(?:(?<=[Ss]ee )(?:steplens )?|`?steplens |(?<=run )(?=diagnose))"
    rf"({_COMMAND}(?:(?:, | and ){_COMMAND})*)\b(?: config\.json)?`?(?! [a-z]+ed\b)"
)
_PHRASES = {
    r"with no --rank": "with --rank empty",
    r"pass (--device|--source) with a name or a TOML spec file": r"choose a like device in \1",
    r"pass (--device|--source) with a (?:TOML )?spec file[^;.]*": r"or choose a device in \1",
    r"with (--source), as in": r"in \1, as in",
    r"--by op splits them": "“Kernel and op” splits them",
    r"(--chunked-loss|--optimizer [\w-]+) (?=--(?:optimizer|method) )": r"\1 and ",
    r"for (the other|another), add to the path: .*": r"choose \1 in the “Run” box",
    r"pass a name that `?path`? lists": "use a name from the critical path above",
    r"; --by outlier lists them": "",
    r"\brun (?=diagnose)": "see ",
    r"record with --\w+ \(([^)]*)\)": r"record with \1",
    r"record with --(stacks|shapes|memory)\b": r"record with steplens record --\1",
}
_CHOICES = (
    get_args(each) for each in (Method, Optimizer, Precision, SoftwareName, WeightPrecision)
)
_VALUE = rf"(?:[0-9][0-9,.]*[0-9]|[0-9]|{'|'.join(chain(*_CHOICES))})(?![\w-])"
_FLAG = re.compile(
    r"(?:\b([Pp]ass) )?(?<![\w-])--([a-z]+(?:-[a-z]+)*)(?![\w=-])"
    rf"(?: ({_VALUE}(?: or {_VALUE})*))?"
)


def reword(text: str, boxes: Mapping[str, str] = {}) -> str:
    """`boxes` has the titles of a form's fields, by their flags. Other programs' flags stay."""
    titles = {**_BOXES, **boxes}

    def pages(match: re.Match[str]) -> str:
        names = dict.fromkeys(_PAGES[name] for name in re.findall(_COMMAND, match[1]))
        return " and ".join(f"the {name} page" for name in names)

    def box(match: re.Match[str]) -> str:
        verb, flag, value = match.groups()
        if flag not in titles:
            return match[0]
        opening = {"Pass": "Use ", "pass": "use ", None: ""}[verb]
        return f"{opening}{f'{value} in ' if value else ''}the “{titles[flag]}” box"

    for pattern, replacement in _PHRASES.items():
        text = re.sub(pattern, replacement, text)
    return _FLAG.sub(box, _COMMANDS.sub(pages, text))
