"""The operations on live tensors, of either framework."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from steplens.sharding._calls import DEFAULT_TIMEOUT_S, RelayoutOptions, check_timeout
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, check_shape
from steplens.sharding._mesh import Mesh
from steplens.sharding._system import current_runtime, get_topology
from steplens.sharding.frameworks import Framework, backend, framework_of, has_torch_group


def relayout(
    tensors: Any,
    layout: Any,
    *,
    source: Mesh | None = None,
    out: Any = None,
    dtype: Any = None,
    max_temp_bytes: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    check: bool = True,
) -> Any:
    """The same values in another layout, on any mesh. Every rank of both meshes calls it.

    `tensors` is a DTensor, a JAX array, a plain tensor, or a state dict or other tree of them.
    `layout` is a `Layout`, a `Mesh` (keep the splits over axes that it also has), a tensor (lie
    as it does), or a mapping from names, prefixes or globs to those. Gradients flow back.

    `source` is the mesh that holds the tensors; with it, other PyTorch ranks pass None for them.
    `out` holds PyTorch tensors to write into. `dtype` casts floats before they travel, except a
    `step`, 8-bit floats and their scales.
    `check=False` skips the comparison of the call among the ranks.
    """
    if source is not None and not isinstance(source, Mesh):
        raise ShardingTypeError(f"`source` is the Mesh that holds the tensors, not {source!r}")
    timeout = check_timeout(timeout)
    options = RelayoutOptions(source, dtype, max_temp_bytes, timeout, check, get_topology())
    framework = _choose_framework([tensors, out, layout])
    return backend(framework, "relayout").relayout(tensors, layout, out, options)


def copy_to_mesh(tensors: Any, layout: Any, **options: Any) -> Any:
    """TensorFlow's name for a relayout onto another mesh. It takes what `relayout` takes."""
    return relayout(tensors, layout, **options)


def relayout_grad(gradient: Any, forward_input: Any, **options: Any) -> Any:
    """The gradient, unchanged in value, on the mesh and in the layout of the forward input.

    Where that input was a partial sum, the gradient is replicated: each term has the same one.
    """
    return relayout(gradient, forward_input, **options)


def copy_to_mesh_grad(
    gradient: Any, forward_input: Any, reference_layout: Layout | str | None = None, **options: Any
) -> Any:
    """Like `relayout_grad`, but into `reference_layout` if given. That may be TensorFlow's text."""
    if isinstance(reference_layout, str):
        reference_layout = Layout.from_string(reference_layout) if reference_layout else None
    return relayout(gradient, reference_layout or forward_input, **options)


def layout_of(tensor: Any) -> Layout:
    """The layout of a DTensor or a JAX array."""
    layout: Layout = _convert_module(tensor).layout_of(tensor)
    return layout


def pack(pieces: Sequence[Any], layout: Layout, shape: Iterable[int]) -> Any:
    """One tensor of this global shape from pieces that are in place already. Nothing moves.

    There is a piece for each of this process's devices, in the mesh's order: in PyTorch, one.
    """
    if not isinstance(pieces, list | tuple) or not isinstance(layout, Layout):
        raise ShardingTypeError("pack takes a list of pieces, a Layout and the global shape")
    return backend(_choose_framework(pieces), "convert").pack(pieces, layout, check_shape(shape))


def unpack(tensor: Any) -> list[Any]:
    """The pieces on this process's devices, in the mesh's order."""
    pieces: list[Any] = _convert_module(tensor).unpack(tensor)
    return pieces


def _convert_module(tensor: Any) -> Any:
    framework = framework_of(tensor)
    if framework is None or not (hasattr(tensor, "placements") or hasattr(tensor, "sharding")):
        raise ShardingTypeError(
            f"a {type(tensor).__name__} has no layout; pass a DTensor or a concrete JAX array"
        )
    return backend(framework, "convert")


def _choose_framework(values: Any) -> Framework:
    """The framework for a call. NumPy arrays and None go to whichever runtime is up."""
    if detected := framework_of(values):
        return detected
    if runtime := current_runtime():
        return runtime.framework
    if has_torch_group():
        return "torch"
    if "jax" in sys.modules:
        return "jax"
    raise ShardingError("no PyTorch or JAX tensor was passed; call initialize_system to choose one")
