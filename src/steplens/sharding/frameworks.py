"""Tells which framework a call is meant for, without importing any."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any, Literal

from steplens.sharding._errors import ShardingError

Framework = Literal["torch", "jax"]

_PACKAGES = {"torch": "_pytorch", "jax": "_xla"}


def backend(framework: Framework, module: str) -> Any:
    """Imports a module of a framework's backend, and with it the framework itself."""
    try:
        return import_module(f"steplens.sharding.{_PACKAGES[framework]}.{module}")
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        raise ShardingError(f"{framework} is not installed; pip install {framework}") from None


def has_torch_group() -> bool:
    """Whether PyTorch is imported and has a default process group."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def framework_of(value: Any) -> Framework | None:
    """The framework of the first tensor in nested containers, or None if they hold none."""
    torch = sys.modules.get("torch")
    jax = sys.modules.get("jax")
    if torch and isinstance(value, torch.Tensor | torch.nn.Module):
        return "torch"
    if isinstance(value, Mapping | list | tuple):
        members = value.values() if isinstance(value, Mapping) else value
        return next(filter(None, map(framework_of, members)), None)
    if jax and any(isinstance(leaf, jax.Array) for leaf in jax.tree_util.tree_leaves(value)):
        return "jax"
    return None
