"""Shows a timed block in a profile that happens to be running."""

import sys
from typing import Any


def enter_range(name: str) -> Any:
    """Opens a range in a running PyTorch or JAX profile, and returns it; None if none runs."""
    torch = sys.modules.get("torch.autograd.profiler")
    jax = sys.modules.get("jax.profiler")
    if torch and getattr(torch, "_is_profiler_enabled", False):
        range_ = torch.record_function(name)
    elif (annotation := getattr(jax, "TraceAnnotation", None)) and annotation.is_enabled():
        range_ = annotation(name)
    else:
        return None
    range_.__enter__()
    return range_
