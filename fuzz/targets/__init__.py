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
    "scanners": "readers/scan/* readers/xplane/scan core/wire core/unpickling",
    "chrome": "readers/chrome/* readers/builder/* readers/resolve/* costs/formulas/*",
    "xplane": "readers/xplane/* core/wire readers/resolve/phases taxonomy/events",
    "paddle": "readers/paddlepaddle core/wire",
    "nsight": "readers/nsight_systems/* readers/sqlite readers/databases readers/ranges",
    "rocm": "readers/rocm/* readers/scan/cursor readers/sqlite",
    "perfetto": "readers/perfetto/* readers/wire_columns",
    "dumps": "readers/dumps/* core/unpickling",
    "archives": "readers/streams readers/registry ingest/parse/documents",
    "monitor": "readers/monitor_log monitor/folder monitor/_health monitor/job monitor/_stacks "
    "metrics/_slots metrics/_definition metrics/_sharing metrics/_exposition",
    "stored": "store/* export/baseline ingest/assemble/saved analysis/compare/*",
    "pickled_checkpoints": "checkpoint/_readers/torch_* checkpoint/_readers/d* core/unpickling",
    "rank_checkpoints": "checkpoint/_readers/megatron* checkpoint/_readers/rank_files "
    "checkpoint/_readers/torch_[ors]*",
    "weights": "checkpoint/_adapters checkpoint/_lora checkpoint/_casting checkpoint/_quantized "
    "checkpoint/_computed checkpoint/_sync/fetching checkpoint/_sync/server",
    "plain_checkpoints": "checkpoint/_readers/[osz]* checkpoint/_readers/tensorflow "
    "checkpoint/_extras checkpoint/_dtypes checkpoint/conversion/draft",
    "settings": "sharding/_layout sharding/_mesh sharding/_topology devices/* "
    "models/hugging_face readers/rules core/units core/numbers core/settings",
}
_PACKAGE = Path(steplens.__file__).parent
# Nothing that could be taken for a URL, or for a path that leads out of a folder.
_WORD = re.compile(r"(?!.*(://|\.\.))(/device|/host|[^/~\s])[^\n]{0,47}")


def load(name: str) -> ModuleType:
    return import_module(f"fuzz.targets.{name}")


def _sources(name: str) -> list[Path]:
    matches = {pattern: list(_PACKAGE.glob(f"{pattern}.py")) for pattern in CODE[name].split()}
    assert all(matches.values()), f"CODE names a module that has moved: {matches}"
    return sorted(path for paths in matches.values() for path in paths)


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
