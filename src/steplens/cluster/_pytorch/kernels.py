"""Describes one call of an op or a collective, with real or fake tensors, as a `Kernel`."""

import json
from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from steplens.core import torch_compat
from steplens.core.dtypes import precision_of
from steplens.costs.formulas import op_work
from steplens.costs.ops import COLLECTIVE, MATRIX_KINDS, OTHER, VIEW, Kernel, RankGroup
from steplens.taxonomy.communication import operation_in
from steplens.taxonomy.operators import base_op_name, torch_op_kind

Arguments = dict[str, Any]

_TRACE_DTYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.int64: "long int",
    torch.int32: "int",
}
# These ops do not read the tensor that they are given first.
_ONLY_WRITE = ("copy", "fill", "zero", "bernoulli", "normal", "uniform", "random")
_PICK_ROWS = ("embedding", "index", "index_select", "gather")
_PUT_ROWS = ("index_put", "_index_put_impl", "index_add", "index_copy", "scatter", "scatter_add")
_PAGE_BYTES = 4096
_LSTM_MODE = 2
_COPY_IF_STRIDED = (
    *("native_layer_norm", "native_layer_norm_backward", "embedding_dense_backward"),
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
)
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def iter_tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_tensors(item)


def bind_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return every argument by name, in the order of the schema."""
    return {
        spec.name: args[i] if i < len(args) else kwargs.get(spec.name, spec.default_value)
        for i, spec in enumerate(op._schema.arguments)
    }


def mutated_tensors(op: Any, arguments: Arguments) -> list[Any]:
    specs = (s for s in op._schema.arguments if s.alias_info and s.alias_info.is_write)
    return list(iter_tensors([arguments[spec.name] for spec in specs]))


def trace_dtype(dtype: Any) -> str:
    return _TRACE_DTYPES.get(dtype) or str(dtype).removeprefix("torch.")


def traced_inputs(arguments: Arguments) -> dict[str, Any]:
    """Return the shapes, dtypes and scalars of the arguments, as the profiler writes them."""
    columns = list(zip(*map(_traced_input, arguments.values()), strict=True)) or [()] * 3
    return dict(zip(("shapes", "dtypes", "scalars"), columns, strict=True))


def _traced_input(value: Any) -> tuple[Any, str, str]:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), trace_dtype(value.dtype), ""
    if isinstance(value, bool | int | float):
        return (), "Scalar", str(value)
    if tensors := list(iter_tensors(value)):
        return tuple(tuple(t.shape) for t in tensors), "TensorList", ""
    if isinstance(value, list | tuple) and all(isinstance(n, int) for n in value):
        return (), "ScalarList", str(list(value))
    return (), "", ""


def describe_op(op: Any, arguments: Arguments, result: Any, on_cpu: bool) -> Kernel:
    name = op._schema.name
    traced = traced_inputs(arguments)
    kind = _kind(op)
    if kind == VIEW:
        return Kernel(name, VIEW, **traced)
    inputs = list(iter_tensors(list(arguments.values())))
    outputs = mutated_tensors(op, arguments) or list(iter_tensors(result))
    if not any(t.numel() for t in (*inputs, *outputs)):
        return Kernel(name, VIEW, **traced)
    largest = max(inputs or outputs, key=lambda t: (t.is_floating_point(), _bytes(t)))
    kernel = Kernel(
        name,
        kind,
        **traced,
        precision=_precision(largest.dtype, kind, on_cpu),
        bytes=_traffic_bytes(base_op_name(name), inputs, outputs),
        scratch_bytes=_scratch_bytes(base_op_name(name), arguments, outputs) if on_cpu else 0,
    )
    if kind in ("normalization", "softmax") and largest.dim():
        return kernel._replace(sizes=(largest.shape[-1] * largest.element_size(),))
    if kind in _SIZES:
        work = op_work(name, *(json.dumps(column) for column in traced.values()))
        flops, sizes = _SIZES[kind](arguments, outputs[0] if outputs else None)
        is_depthwise = arguments.get("groups", 1) > 1 and arguments["weight"].shape[1] == 1
        flops = (work.flops or 0) if work else flops
        variant = "depthwise" if is_depthwise else ""
        return kernel._replace(flops=flops, sizes=sizes, variant=variant)
    return kernel._replace(variant=_variant(kind, arguments, inputs, outputs))


def collective_operation(op: Any) -> str | None:
    return operation_in(op._opname) if op.namespace in _COLLECTIVE_NAMESPACES else None


def describe_collective(op: Any, operation: str, arguments: Arguments, result: Any) -> Kernel:
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    elif not isinstance(group, dist.ProcessGroup):
        group = dist.ProcessGroup.unbox(group)
    ranks = tuple(dist.get_process_group_ranks(group))
    name = group.group_desc
    if operation in ("send", "recv"):
        ranks = dist.get_rank(), ranks[arguments.get("dst") or arguments.get("src", 0)]
        name = f"{name}_to_{ranks[1]}"
    sides = [list(iter_tensors(value)) for value in (*arguments.values(), result)]
    first = next((side[0] for side in sides if side), None)
    traced = traced_inputs(arguments)
    if first is not None and "TensorList" in traced["dtypes"]:
        traced["dtypes"] += (trace_dtype(first.dtype),)
    return Kernel(
        op._schema.name,
        COLLECTIVE,
        **traced,
        bytes=max(sum(value.nbytes for value in side) for side in sides),
        operation=operation,
        group=RankGroup(name if name != "undefined" else group.group_name, ranks),
    )


def _kind(op: Any) -> str:
    if known := torch_op_kind(op._schema.name):
        return known
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return VIEW
    if torch.Tag.pointwise in op.tags or torch.Tag.view_copy in op.tags or _has_pointwise_form(op):
        return "elementwise"
    return "reduction" if torch_compat.is_reduction(op) else OTHER


def _has_pointwise_form(op: Any) -> bool:
    """The in-place and the backward form of a pointwise op often lack its tag."""
    base = getattr(torch.ops.aten, base_op_name(op._schema.name).removesuffix("_backward"), None)
    forms = (getattr(base, form) for form in base.overloads()) if base else ()
    return op.namespace == "aten" and any(torch.Tag.pointwise in form.tags for form in forms)


def _precision(dtype: Any, kind: str, on_cpu: bool) -> str:
    precision = precision_of(str(dtype))
    if precision != "fp32" or on_cpu or kind not in _SIZES:
        return precision
    return "tf32" if torch_compat.uses_tf32(kind) else "fp32"


def _bytes(tensor: Any) -> int:
    """Return the bytes to read of a tensor. A broadcast axis is read once."""
    if tensor.layout != torch.strided:
        return _bytes(tensor._values())
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int(prod(n if stride or not n else 1 for n, stride in axes) * tensor.element_size())


def _traffic_bytes(name: str, inputs: list[Any], outputs: list[Any]) -> int:
    read = sum(map(_bytes, inputs))
    written = sum(map(_bytes, outputs))
    if not inputs or name.endswith("_like") or name.startswith("new_"):
        return written
    first = _bytes(inputs[0])
    if name in _PICK_ROWS:
        return read - first + 2 * written
    if name.startswith("_embedding_bag") and "backward" not in name:
        return read + written + _bytes(inputs[0][:1]) * int(inputs[1].numel()) - first
    if name == "nll_loss_forward":
        return 2 * (read - first) + written
    if name == "nll_loss_backward":
        return written
    is_in_place = any(inputs[0] is t for t in outputs)
    if is_in_place and name in _PUT_ROWS:
        return 3 * (read - first)
    if is_in_place and name.removeprefix("_foreach_") in _ONLY_WRITE:
        read -= written
    elif name.startswith("_fused_") and is_in_place:
        # The schema lets it change the gradients too.
        written -= written // 4 if "adam" in name else 0
    return read + written


def _variant(kind: str, arguments: Arguments, inputs: list[Any], outputs: list[Any]) -> str:
    if arguments.get("approximate", "none") != "none":
        return str(arguments["approximate"])
    if kind != "elementwise" or any(t.layout != torch.strided for t in inputs):
        return ""
    if isinstance(exponent := arguments.get("exponent"), int | float) and exponent not in (2, 3):
        return "general"
    fastest = {_fastest_axis(t) for t in (*inputs, *outputs) if t.shape == outputs[0].shape}
    return "transposing" if len(fastest - {None}) > 1 else ""


def _fastest_axis(tensor: Any) -> int | None:
    axes = [(step, i) for i, step in enumerate(tensor.stride()) if step and tensor.shape[i] > 1]
    return min(axes)[1] if axes else None


def _matmul(arguments: Arguments, output: Any) -> tuple[int, tuple[float, ...]]:
    tensors = list(iter_tensors(list(arguments.values())))
    left, right = tensors[1:3] if "beta" in arguments else tensors[:2]
    columns = right.shape[-1] if right.dim() > 1 else 1
    batch = max(prod(t.shape[:-2]) for t in (left, right, output))
    flops = 2 * left.numel() * columns
    # A grouped product sums over all groups at once where they split the inner axis.
    inner = left.shape[-1] / batch if output.dim() > left.dim() else left.shape[-1]
    flipped = (float(t.dim() > 1 and t.stride(-1) > 1) for t in (left, right))
    return flops, (batch, left.numel() / batch / max(inner, 1), columns, inner, *flipped)


def _convolution(arguments: Arguments, output: Any) -> tuple[int, tuple[float, ...]]:
    weight = arguments["weight"]
    result = arguments["input"] if arguments["transposed"] else arguments.get("grad_output", output)
    area = prod(result.shape[2:])
    group = weight.shape[1], weight.shape[0] // arguments["groups"]
    sizes = result.shape[0] * area, area, *group, prod(weight.shape[2:]), prod(arguments["stride"])
    return 0, sizes


def _attention(arguments: Arguments, output: Any) -> tuple[int, tuple[float, ...]]:
    *batch, heads, queries, width = arguments["query"].shape
    *_, kv_heads, keys, _ = arguments["key"].shape
    is_causal = float(bool(arguments.get("is_causal")) and queries == keys)
    flops = 4 * prod(batch) * heads * queries * keys * width
    return flops, (prod(batch), heads, kv_heads, queries, keys, width, is_causal)


def _recurrent(arguments: Arguments, output: Any) -> tuple[int, tuple[float, ...]]:
    source, from_input, from_state = list(arguments.values())[:3]
    steps, batch, inputs = source.shape
    passes = 2 if "workspace" in arguments else 1
    flops = 2 * passes * steps * batch * (from_input.numel() + from_state.numel())
    return flops, (steps, batch, inputs, arguments["hidden_size"])


# Each gives the FLOPs and the `Kernel.sizes` of one of the `MATRIX_KINDS`.
_SIZES = dict(zip(MATRIX_KINDS, (_matmul, _convolution, _attention, _recurrent), strict=True))


def _scratch_bytes(name: str, arguments: Arguments, outputs: list[Any]) -> int:
    """Return what a CPU kernel holds beside its outputs, which fake tensors do not show."""
    if name.startswith("convolution") and arguments["input"].is_contiguous():
        return _convolution_scratch(arguments, outputs)
    if name.startswith("mkldnn_rnn_layer"):
        return _recurrent_scratch(arguments, "backward" in name)
    if name == "native_batch_norm_backward":
        return int(arguments["input"].nbytes * arguments["output_mask"][0])
    if name == "_scaled_dot_product_flash_attention_for_cpu_backward":
        gradient = arguments["grad_out"]
        return 0 if gradient.transpose(1, 2).is_contiguous() else int(gradient.nbytes)
    if name in _COPY_IF_STRIDED:
        first = next(iter(arguments.values()))
        return 0 if first.is_contiguous() else int(first.nbytes)
    return 0


def _convolution_scratch(arguments: Arguments, outputs: list[Any]) -> int:
    """oneDNN works on copies in a blocked layout, and copies each result back."""
    source = arguments["input"].nbytes
    weight = arguments["weight"].nbytes
    if "grad_output" not in arguments:
        return int(max(source + weight, outputs[0].nbytes))
    is_strided = arguments["output_mask"][0] and max(arguments["stride"]) > 1
    return int(max(arguments["grad_output"].nbytes + source, weight, 2 * source * is_strided))


def _recurrent_scratch(arguments: Arguments, is_backward: bool) -> int:
    """An LSTM holds its gates and a copy of the weights, and in backward a padded copy too."""
    source, *weights = list(arguments.values())[:3]
    gates = source.shape[0] * source.shape[1] * _padded(4 * arguments["hidden_size"]) * 4
    copies = (1 + (is_backward and _padded(w.shape[1]) != w.shape[1]) for w in weights)
    return int(gates + sum(n * w.nbytes for n, w in zip(copies, weights, strict=True)))


def _padded(width: int) -> int:
    """oneDNN pads rows to a cache line, and avoids multiples of 256."""
    width = -(-width // 16) * 16
    return width + 16 if width % 256 == 0 else width


def with_workspace(arguments: Arguments, result: Any) -> Any:
    """Fill in an LSTM layer's workspace, which holds gates and states but is empty if fake."""
    if not arguments["train"] or result[3] is None or result[3].numel():
        return result
    steps, batch, inputs = arguments["input"].shape
    size = _workspace_bytes(steps, batch, inputs, arguments["hidden_size"])
    return (*result[:3], torch.empty(size, dtype=torch.uint8))


@cache
def is_workspace_known() -> bool:
    """Whether this build's oneDNN lays a workspace out as we do. Older ones take more."""
    steps = 8
    batch = 16
    width = 32
    with _disable_current_modes(), torch.enable_grad():
        weight = torch.zeros(4 * width, width)
        state = torch.zeros(batch, width)
        tensors = (torch.zeros(steps, batch, width), weight, weight, *weight.t()[:2].contiguous())
        options: Any = (False, [], _LSTM_MODE, width, 1, True, False, False, True)
        workspace = torch.mkldnn_rnn_layer(*tensors, state, state, *options)[3]
    return bool(workspace.numel() == _workspace_bytes(steps, batch, width, width))


def _workspace_bytes(steps: int, batch: int, inputs: int, width: int) -> int:
    states = 2 * (steps + 1) * batch
    parts = [steps * batch * _padded(4 * width), steps * batch * _padded(width)]
    parts += 3 * [states * _padded(max(inputs, width))] + 2 * [states * width]
    return sum(-(-4 * part // _PAGE_BYTES) * _PAGE_BYTES for part in parts)
