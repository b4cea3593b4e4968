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
# A trace does not give the type of the tensors in a list. Optimizers mostly keep theirs in fp32.
_LIST_DTYPE, _LIST_WIDTH = "float", 4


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


def _lists(call: Call) -> list[int]:
    """The elements in each list of tensors. PyTorch leaves out the shapes of a long list."""
    positions = [at for at in range(len(call.shapes)) if call.dtype(at) == "TensorList"]
    sizes = [sum(map(prod, call.shapes_in(at))) for at in positions]
    if not (sizes and sizes[0]):
        raise UnknownError
    return sizes


def _for_each(call: Call) -> Cost:
    sizes = _lists(call)
    reads, writes = sum(sizes), sizes[0]
    if call.name.endswith(("_norm", "_max")):
        writes = 0
    elif call.name.endswith(("_zero_", "_copy_")):
        reads -= sizes[0]
    return Cost("optimizer", None, (reads + writes) * _LIST_WIDTH, _LIST_DTYPE)


def _fused_optimizer(call: Call) -> Cost:
    """Gradients are read. Parameters and their state are read and written."""
    parameters, gradients, *state = _lists(call)
    updated = parameters + sum(size for size in state if size == parameters)
    return Cost("optimizer", None, (2 * updated + gradients) * _LIST_WIDTH, _LIST_DTYPE)


def _inductor(call: Call) -> Cost:
    """Its outputs are among its arguments, and it passes over each once."""
    # A lookup reads only some rows of its table.
    if not (tensors := call.tensors()) or "embedding" in call.name or "index" in call.name:
        raise UnknownError
    kind = "elementwise" if call.name.startswith("triton_poi_") else "reduction"
    return Cost(kind, None, call.size(*tensors), call.dtype(tensors[0]))


_BY_PREFIX: dict[str, Callable[[Call], Cost]] = {
    "aten::_foreach_": _for_each,
    **{f"aten::_fused_{name}": _fused_optimizer for name in ("adam", "sgd", "adagrad")},
    **{f"triton_{name}_": _inductor for name in ("poi", "red", "per")},
}
FAMILIES = tuple(_BY_PREFIX)


def of_family(call: Call) -> Cost:
    for prefix, formula in _BY_PREFIX.items():
        if call.name.startswith(prefix):
            return formula(call)
    raise UnknownError


FORMULAS: dict[str, Callable[[Call], Cost]] = {
    **{f"aten::{name}{tail}": _elementwise for name in _ELEMENTWISE.split() for tail in ("", "_")},
    **dict.fromkeys(("aten::fill_", "aten::zero_"), _passes("elementwise", 0)),
    **{f"aten::{name}": _passes("normalization", 0, 0) for name in _NORMS.split()},
    **{f"aten::{name}_backward": _passes("normalization", 0, 1, 1) for name in _NORMS.split()},
    **dict.fromkeys(("aten::_softmax", "aten::_log_softmax"), _passes("softmax", 0, 0)),
    "aten::_softmax_backward_data": _passes("softmax", 0, 1, 1),
    "aten::_log_softmax_backward_data": _passes("softmax", 0, 1, 1),
}
