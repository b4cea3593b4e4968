"""What training steps call besides ops, made to work on fake CPU tensors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from steplens.cluster._pytorch.recorder import Recorder
from steplens.cluster._pytorch.values import assume
from steplens.core.errors import SteplensError


def _autocast(
    original: Any, own: Any, device_type: str, dtype: Any = None, *rest: Any, **named: Any
) -> None:
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    original(own, device_type, dtype, *rest, **named)


def _scaler(original: Any, own: Any, device: Any = "cuda", *rest: Any, **named: Any) -> None:
    original(own, "cpu", *rest, **named)


def _update_if_finite(
    original: Any, own: Any, optimizer: Any, state: Any, *rest: Any, **named: Any
) -> Any:
    for overflowed in state["found_inf_per_device"].values():
        assume(overflowed, False)
    return original(own, optimizer, state, *rest, **named)


def _format(original: Any, tensor: Any, spec: str) -> Any:
    return format(tensor.item(), spec) if spec and not tensor.dim() else original(tensor, spec)


def _numpy(_: Any, tensor: Any, **options: Any) -> Any:
    if tensor.numel() != 1:
        raise SteplensError(
            "the step reads a whole tensor into NumPy, and fake tensors hold no data; leave that "
            "out, or record the step and use Workload.from_run"
        )
    return np.full(tensor.shape, tensor.item())


@contextmanager
def with_habits(recorder: Recorder, on_cpu: bool) -> Iterator[None]:
    def add_group(original: Any, *args: Any, **kwargs: Any) -> None:
        recorder.has_optimizer = True
        original(*args, **kwargs)

    def compiled(original: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.graph.notes.warn(
            "not_compiled",
            "torch.compile is not captured: these are the eager ops, which take more time and "
            "memory; record the step and use Workload.from_run",
        )
        return original(*args, **kwargs)

    def during_capture(original: Any, substitute: Callable[..., Any]) -> Any:
        """Other threads get the original, as does a module that copied the name on import."""

        @wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            if recorder in _get_current_dispatch_mode_stack():
                return substitute(original, *args, **kwargs)
            return original(*args, **kwargs)

        return either

    substitutes: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.amp.GradScaler, "_maybe_opt_step", _update_if_finite),
        (torch.optim.Optimizer, "add_param_group", add_group),
        (torch, "compile", compiled),
        (FakeTensor, "__format__", _format),
        (FakeTensor, "numpy", _numpy),
    ]
    if not on_cpu:
        substitutes += [
            (torch.autocast, "__init__", _autocast),
            (torch.amp.GradScaler, "__init__", _scaler),
            *(
                (module, "synchronize", lambda *_, **__: recorder.synchronize())
                for module in (torch.cuda, torch.accelerator)
            ),
        ]
    with ExitStack() as stack:
        for owner, name, substitute in substitutes:
            either = during_capture(getattr(owner, name), substitute)
            stack.enter_context(patch.object(owner, name, either))
        yield
