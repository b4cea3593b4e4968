"""Finds the phases of a PyTorch loop that does not mark them."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from typing import Any

from steplens.core.monitoring import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER, WAIT
from steplens.monitor._clock import StepClock
from steplens.record.hooks import before_calls, patched


def install_phase_hooks(clock: StepClock, undo: ExitStack) -> None:
    """Hooks loaders, backward and optimizers. Forward is inferred: module hooks are too slow."""
    torch: Any = sys.modules["torch"]
    is_compiling = torch.compiler.is_dynamo_compiling
    distributed = torch.distributed
    engine = torch.autograd.Variable._execution_engine
    has_gradients = torch.is_grad_enabled
    in_backward = has_peers = False
    on_last_gradient = functools.partial(clock.switch_to, WAIT)

    def loading(original: Callable[..., Any]) -> Callable[..., Any]:
        def load(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            clock.enter(INPUT)
            if get_ident() == clock.thread:
                clock.batches += 1
                if not has_gradients():
                    clock.eval_hints += 1
            try:
                return original(*args, **kwargs)
            finally:
                clock.leave(INPUT)

        return load

    def on_first_gradient(_: object) -> None:
        # Callbacks run in order once the last gradient is made, and DDP's and FSDP's then wait.
        if in_backward:
            engine.queue_callback(on_last_gradient)

    hooks_of_loss = OrderedDict({"steplens": on_first_gradient})

    def differentiating(original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(*args: Any, **kwargs: Any) -> Any:
            nonlocal in_backward, has_peers
            if is_compiling() or in_backward or get_ident() != clock.thread:
                return original(*args, **kwargs)
            # Lightning runs forward and backward inside the optimizer's step.
            if clock.marks[-1] in (OTHER, OPTIMIZER):
                clock.marks[-1] = FORWARD
            has_peers = has_peers or (distributed.is_available() and distributed.is_initialized())
            hooked = _hook_loss(args[0], hooks_of_loss) if has_peers and args else None
            in_backward = True
            clock.backward_calls += 1
            clock.enter(BACKWARD)
            try:
                return original(*args, **kwargs)
            finally:
                clock.leave(BACKWARD)
                in_backward = False
                if hooked is not None:
                    hooked._backward_hooks = None

        return backward

    def before_update(*_: object) -> None:
        if not is_compiling():
            clock.enter(OPTIMIZER)

    def after_update(*_: object) -> None:
        if not is_compiling():
            clock.leave(OPTIMIZER)

    def before_eval() -> None:
        if not is_compiling():
            clock.eval_hints += 1

    undo.enter_context(before_calls(torch.nn.Module, "eval", before_eval))
    data = torch.utils.data.dataloader
    hooks = sys.modules["torch.optim.optimizer"]
    undo.enter_context(patched(data._BaseDataLoaderIter, "__next__", loading))
    # Starting an epoch's workers is waiting for input too.
    undo.enter_context(patched(data.DataLoader, "__iter__", loading))
    undo.enter_context(patched(torch.autograd, "backward", differentiating))
    undo.callback(hooks.register_optimizer_step_pre_hook(before_update).remove)
    undo.callback(hooks.register_optimizer_step_post_hook(after_update).remove)


def _hook_loss(loss: Any, hooks: dict[str, Any]) -> Any:
    """What `register_hook` does, at a third of its cost. None if the loss is not hooked."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    try:
        if loss._backward_hooks is None and not (compiled and compiled.compiled_autograd_enabled):
            register = loss.grad_fn._register_hook_dict
            loss._backward_hooks = hooks
            register(loss)
            return loss
    except (AttributeError, RuntimeError, TypeError):
        pass  # Several losses, a leaf, or a PyTorch that does it otherwise.
    return None
