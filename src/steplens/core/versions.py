"""The supported versions of Python, PyTorch and JAX, and what the oldest Python lacks.

This is loaded into users' jobs, so it needs only the standard library. What differs between
versions of a framework is in `torch_compat` and `jax_compat`.
"""

import re
import sys
from collections.abc import Callable
from enum import Enum
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from steplens.core.errors import SteplensError

__all__ = [
    "FRAMEWORKS",
    "Self",
    "StrEnum",
    "dataclass_transform",
    "loads_toml",
    "parse_version",
    "python_command",
    "require_supported",
    "unsupported_reason",
]


class VersionRange(NamedTuple):
    """An older version than `oldest` is refused. A newer one than `newest` is only untested."""

    title: str
    oldest: tuple[int, ...]
    newest: tuple[int, ...]

    def __str__(self) -> str:
        oldest, newest = (".".join(map(str, version)) for version in (self.oldest, self.newest))
        return f"{self.title} {oldest} or later (tested up to {newest})"


FRAMEWORKS = {
    "torch": VersionRange("PyTorch", (2, 4), (2, 16)),
    "jax": VersionRange("JAX", (0, 6, 2), (0, 12)),
}


def parse_version(text: str) -> tuple[int, ...] | None:
    """The leading numbers of a version such as `2.4.0a0+3bcc3cd.nv24.07`, or None."""
    found = re.match(r"\d{1,9}(\.\d{1,9}){1,2}", text)
    return tuple(map(int, found[0].split("."))) if found else None


def unsupported_reason(framework: str) -> str | None:
    """One line that names the range, if the imported `"torch"` or `"jax"` is too old."""
    text = str(getattr(sys.modules.get(framework), "__version__", ""))
    supported = FRAMEWORKS[framework]
    if (version := parse_version(text)) is None or version >= supported.oldest:
        return None
    return f"{supported.title} {text} is too old; steplens needs {supported}"


def require_supported(framework: str) -> None:
    """Imports the framework, and raises if it is too old."""
    import_module(framework)
    if reason := unsupported_reason(framework):
        raise SteplensError(reason)


def python_command(python: str, code: str) -> list[str]:
    """A command that runs `code` without the working folder on its path, like 3.11's `-P`."""
    return [python, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {code}"]


def loads_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    table: dict[str, Any] = tomllib.loads(text)
    return table


if sys.version_info >= (3, 11):
    from enum import StrEnum
else:

    class StrEnum(str, Enum):
        __str__ = str.__str__


if sys.version_info >= (3, 11):
    from typing import Self, dataclass_transform
elif TYPE_CHECKING:
    from typing_extensions import Self, dataclass_transform
else:
    Self = TypeVar("Self")

    def dataclass_transform(**_: object) -> Callable[[Any], Any]:
        return lambda decorator: decorator
