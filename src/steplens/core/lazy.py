"""Loads a package's public names on first use, so that declaring its commands costs nothing."""

from collections.abc import Callable
from importlib import import_module


def lazy_exports(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package whose names are in its `_exports` module."""

    def names() -> list[str]:
        return list(import_module(f"{package}._exports").__all__)

    def attribute(name: str) -> object:
        # The import system asks for a private submodule here before it loads it.
        if name == "__all__" or (not name.startswith("_") and name in names()):
            return getattr(import_module(f"{package}._exports"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute, names
