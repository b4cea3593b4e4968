"""Watches a training loop for as long as it runs. This is imported into the job, so it is light."""

from typing import TYPE_CHECKING

from steplens.core.lazy import lazy_exports

if TYPE_CHECKING:
    from steplens.monitor._exports import *  # noqa: F403
else:
    __getattr__, __dir__ = lazy_exports(__name__)
