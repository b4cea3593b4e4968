"""Each module is a target, with two functions.

`seeds(scratch)` gives sound inputs. `run(data, scratch)` raises only if it has found a fault, and
says whether the input was accepted.
"""

import ast
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

import steplens

# The code that each is aimed at. Its coverage guides the search, and its words go into inputs.
CODE = {
    "scanners": "readers/scan/* readers/xplane/proto core/opcodes",
    "chrome": "readers/chrome/* readers/builder/* readers/resolve/* costs/*",
    "xplane": "readers/xplane/* core/wire readers/resolve/phases",
    "paddle": "readers/paddle/* core/wire",
    "nsight": "readers/nsight/*",
    "dumps": "readers/dumps/* core/unpickling",
    "archives": "readers/streams readers/archives readers/registry ingest/read",
    "monitor": "readers/monitor_log monitor/_folder monitor/_health monitor/_job monitor/_recent "
    "monitor/_stacks metrics/_slots metrics/_definition metrics/_merging metrics/_exposition",
    "stored": "store/* export/baseline ingest/recordings analysis/compare/*",
    "pickled_checkpoints": "checkpoint/_readers/torch_* checkpoint/_readers/d* core/unpickling",
    "plain_checkpoints": "checkpoint/_readers/[bosz]* checkpoint/_extras checkpoint/_dtypes "
    "checkpoint/_conversion/journal",
    "settings": "sharding/_devices sharding/_layout sharding/_mesh sharding/_t[eo]* devices/* "
    "cluster/_transformers/hugging_face readers/rules core/units core/numbers core/settings",
}
_PACKAGE = Path(steplens.__file__).parent
# Nothing that could be taken for a URL, or for a path that leads out of a folder.
_WORD = re.compile(r"(?!.*(://|\.\.))(/device|/host|[^/~\s])[^\n]{0,47}")


def load(name: str) -> ModuleType:
    return import_module(f"fuzz.targets.{name}")


def _sources(name: str) -> list[Path]:
    return sorted(path for each in CODE[name].split() for path in _PACKAGE.glob(f"{each}.py"))


def other_modules(name: str) -> list[str]:
    others = set(_PACKAGE.rglob("*.py")) - set(_sources(name))
    paths = (path.relative_to(_PACKAGE.parent).with_suffix("") for path in others)
    return [".".join(path.parts).removesuffix(".__init__") for path in paths]


def words(name: str) -> list[str]:
    """The short texts in that code: the keys and names that it looks for."""
    nodes = (node for path in _sources(name) for node in ast.walk(ast.parse(path.read_bytes())))
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    return sorted(
        text
        for text in filter(str.isprintable, texts)
        if _WORD.fullmatch(text) and text.count(" ") < 4
    )
