"""Whether the native loops can be used. An install without a compiler has none."""

import os
from functools import cache
from importlib import import_module


def use_native() -> bool:
    return os.environ.get("STEPLENS_SCANNER") != "python" and _is_built()


@cache
def _is_built() -> bool:
    try:
        import_module("steplens.readers._native")
    except ImportError:
        return False
    return True
