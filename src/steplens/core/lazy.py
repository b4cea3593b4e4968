"""Imports that wait for their first use: a package's public names, and the C extension."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module

from steplens.core.errors import SteplensError


def lazy_exports(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Returns the `__getattr__` and `__dir__` of a package whose names are in its `_exports`.

    Importing the package, for example to declare its commands, then costs nothing.
    """

    def names() -> list[str]:
        return list(import_module(f"{package}._exports").__all__)

    def attribute(name: str) -> object:
        # The import system asks for a private submodule here before it loads it.
        if name == "__all__" or (not name.startswith("_") and name in names()):
            return getattr(import_module(f"{package}._exports"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute, names


def use_native() -> bool:
    """Whether to use the C extension. An install without a compiler has none."""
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
