"""Whether the native loops can be used. An install without a compiler has none."""

import os
from functools import cache
from importlib import import_module

from steplens.core.errors import SteplensError


def use_native() -> bool:
    scanner = os.environ.get("STEPLENS_SCANNER", "").strip().lower()
    if scanner not in ("", "python", "native", "c"):
        raise SteplensError(f"STEPLENS_SCANNER is {scanner!r}; set it to python, or unset it")
    return scanner != "python" and _is_built()


@cache
def _is_built() -> bool:
    try:
        import_module("steplens.core._native")
    except ImportError:
        return False
    return True
