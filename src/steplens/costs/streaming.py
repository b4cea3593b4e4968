"""Ops that memory bandwidth limits: only their bytes are modelled."""

from collections.abc import Callable
from math import prod

import numpy as np

from steplens.costs.call import Call, Cost, UnknownError

_ELEMENTWISE = """
    abs add addcdiv addcmul clamp clamp_min cos div exp gelu gelu_backward lerp log masked_fill mul
    neg pow reciprocal relu rsqrt sigmoid sigmoid_backward silu silu_backward sin sqrt sub tanh
    tanh_backward threshold_backward where
"""
_NORMS = """
    native_layer_norm native_group_norm _fused_rms_norm
    native_batch_norm cudnn_batch_norm miopen_batch_norm
"""


def _elementwise(call: Call) -> Cost:
    inputs = call.tensors()
    # A scalar wrapped as a tensor does not widen the result.
    sized = [at for at in inputs if call.shape(at)] or inputs
    if not sized:
        raise UnknownError
    widest = sized[0] if call.name.endswith("_") else max(sized, key=call.width)
    elements = prod(np.broadcast_shapes(*(tuple(call.shape(at)) for at in inputs)))
    moved = call.size(*sized) + elements * call.width(widest)
    return Cost("elementwise", None, moved, call.dtype(widest))


def _passes(kind: str, *positions: int) -> Callable[[Call], Cost]:
    """One pass over the tensor at each position, where an output counts as the input it is like."""
    return lambda call: Cost(kind, None, call.size(*positions), call.dtype(0))


FORMULAS: dict[str, Callable[[Call], Cost]] = {
    **{f"aten::{name}{tail}": _elementwise for name in _ELEMENTWISE.split() for tail in ("", "_")},
    **dict.fromkeys(("aten::fill_", "aten::zero_"), _passes("elementwise", 0)),
    **{f"aten::{name}": _passes("normalization", 0, 0) for name in _NORMS.split()},
    **{f"aten::{name}_backward": _passes("normalization", 0, 1, 1) for name in _NORMS.split()},
    **dict.fromkeys(("aten::_softmax", "aten::_log_softmax"), _passes("softmax", 0, 0)),
    "aten::_softmax_backward_data": _passes("softmax", 0, 1, 1),
    "aten::_log_softmax_backward_data": _passes("softmax", 0, 1, 1),
}
