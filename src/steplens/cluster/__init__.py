"""A step's time and memory, measured here or modelled anywhere, and the best way to spread it."""

from typing import TYPE_CHECKING

from steplens.core.lazy import lazy_exports

if TYPE_CHECKING:
    from steplens.cluster._exports import *  # noqa: F403
else:
    __getattr__, __dir__ = lazy_exports(__name__)
