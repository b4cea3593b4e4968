"""Makes fake CPU tensors take the fused paths that CUDA tensors take, and gives them values.

The substitutes are registered with the dispatcher, so they also apply inside PyTorch's own modules
and while a checkpoint is recomputed.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch.optim.optimizer import register_optimizer_step_pre_hook

from steplens.core.torch_compat import aten_op

_aten = torch.ops.aten
_MAX_FLASH_HEAD_DIM = 256
_VALUE_ATTRIBUTE = "_steplens_assumed"
_KEEPING = (_aten.all, _aten.any, _aten._to_copy, _aten.detach, _aten.clone)
_INVERTING = (_aten.logical_not, _aten.bitwise_not)


def assume_value(tensor: Any, value: bool) -> Any:
    """Set what a step is told when it reads this fake tensor's value."""
    setattr(tensor, _VALUE_ATTRIBUTE, value)
    return tensor


def assumed_value(tensor: Any) -> bool | int | float:
    if tensor.dtype == torch.bool:
        return getattr(tensor, _VALUE_ATTRIBUTE, False)
    return (float if tensor.is_floating_point() else int)(getattr(tensor, _VALUE_ATTRIBUTE, 1))


def propagate_value(op: Any, args: Any, result: Any) -> None:
    """Pass an assumed value on. All numbers are finite, or a step that checks would not update."""
    packet = op.overloadpacket
    if packet in (_aten.isnan, _aten.isinf):
        assume_value(result, False)
    elif packet in (*_KEEPING, *_INVERTING) and hasattr(args[0], _VALUE_ATTRIBUTE):
        assume_value(result, getattr(args[0], _VALUE_ATTRIBUTE) != (packet in _INVERTING))


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.dim() != 4 or query.dtype == torch.float64:
        return NotImplemented
    backends = torch.backends.cuda
    width = query.shape[-1]
    suits_flash = attn_mask is None and query.element_size() == 2 and width == value.shape[-1]
    if suits_flash and width <= _MAX_FLASH_HEAD_DIM and backends.flash_sdp_enabled():
        flash = _aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    # The memory-efficient kernel cannot share keys between heads.
    if query.shape[1] != key.shape[1] or not backends.mem_efficient_sdp_enabled():
        math = _aten._scaled_dot_product_attention_math
        options = {"scale": scale} | ({"enable_gqa": True} if enable_gqa else {})
        return math(query, key, value, _bias(attn_mask, query), dropout_p, is_causal, **options)[0]
    bias = _bias(attn_mask, query)
    if bias is not None:
        bias = bias.expand(*query.shape[:3], key.shape[2])
    efficient = _aten._scaled_dot_product_efficient_attention
    trains = torch.is_grad_enabled()
    return efficient(query, key, value, bias, trains, dropout_p, is_causal, scale=scale)[0]


def _bias(mask: Any, query: Any) -> Any:
    if mask is None or mask.dtype != torch.bool:
        return mask
    zero = torch.scalar_tensor(0, dtype=query.dtype)
    return torch.where(mask, zero, float("-inf"))


def _dropout(source: Any, p: float, train: bool) -> Any:
    return _aten.native_dropout(source, p, train)[0] if train and 0 < p < 1 else NotImplemented


class _RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, source: Any, shape: list[int], weight: Any, eps: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result, scale = _aten._fused_rms_norm(source, shape, weight, eps)
        ctx.shape = shape
        ctx.save_for_backward(source, scale, weight)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        source, scale, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        backward = _aten._fused_rms_norm_backward
        for_source, for_weight = backward(gradient, source, ctx.shape, scale, weight, wanted)
        return for_source, None, for_weight, None


def _rms_norm(source: Any, shape: list[int], weight: Any = None, eps: Any = None) -> Any:
    if weight is not None and weight.dtype != source.dtype:
        return NotImplemented
    return _RmsNorm.apply(source, shape, weight, eps)


def _isfinite(source: Any) -> Any:
    return assume_value(_composite(_aten.isfinite.default, source), True)


def _composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    _aten.isfinite.default: _isfinite,
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.dropout.default: _dropout,
}
# Older versions have no fused kernel on a GPU either.
if aten_op("_fused_rms_norm_backward"):
    SUBSTITUTES[_aten.rms_norm.default] = _rms_norm


def _dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Substitute only under fake tensors, since other threads may be computing on real ones."""
    result = SUBSTITUTES[op](*args, **kwargs) if active_fake_mode() else NotImplemented
    return _composite(op, *args, **kwargs) if result is NotImplemented else result


def _prefer_foreach(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups if active_fake_mode() else ():
        is_free = not (group.get("fused") or group.get("differentiable"))
        if is_free and group.get("foreach", False) is None:
            group["foreach"] = True


@contextmanager
def use_gpu_paths() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for op in SUBSTITUTES:
                library.impl(op, partial(_dispatch, op), "AutogradCPU")
        with register_optimizer_step_pre_hook(_prefer_foreach):
            yield
    finally:
        library._destroy()
