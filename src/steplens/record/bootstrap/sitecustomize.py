"""Python imports this at start-up in every process under `steplens record` or `monitor`.

It may be another Python than steplens's, of any version, so this must be modest and never fail.
"""

import importlib
import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path

_OLDEST_PYTHON = (3, 10)
_WATCHERS = {
    "_STEPLENS_RECORD": "steplens.record.recorder",
    "_STEPLENS_MONITOR": "steplens.monitor._monitor",
}


def _watch(here: Path, module: str) -> None:
    # By its path, so that nothing else in steplens's environment comes into the job's.
    if "steplens" not in sys.modules:
        spec = importlib.util.spec_from_file_location("steplens", here.parents[1] / "__init__.py")
        assert spec and spec.loader
        sys.modules["steplens"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["steplens"])
    importlib.import_module(module).watch_this_process()


def _start() -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    modules = [module for variable, module in _WATCHERS.items() if os.environ.get(variable)]
    try:
        if modules and sys.version_info < _OLDEST_PYTHON:
            version = sys.version.split()[0]
            raise RuntimeError(f"it is Python {version}, and steplens needs 3.10 or later")
        for module in modules:
            _watch(here, module)
    except Exception as error:
        with suppress(Exception):
            sys.stderr.write(f"steplens: cannot record in {sys.executable} ({error})\n")
    # This module has taken the place of any that the job's Python has.
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    _start()
