"""Captures a JAX function as a graph of kernels, or runs and measures it on this machine.

For a capture, its jaxpr is flattened, with calls inlined, loops unrolled and dead code dropped, and
then fused roughly as XLA would.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import Primitive, primitives

from steplens.api.run import Run
from steplens.cluster._graphs.graph import (
    MAIN_STREAM,
    LiveTensor,
    MemoryBlock,
    OpGraph,
    check_op_count,
)
from steplens.cluster._workload import read_trace, time_steps
from steplens.core import jax_compat
from steplens.core.dtypes import precision_of
from steplens.core.errors import SteplensError
from steplens.core.notes import Note, Notes
from steplens.costs.ops import COLLECTIVE, OTHER, VIEW, Kernel, RankGroup
from steplens.readers.hlo.products import attention_flops, product_sizes
from steplens.taxonomy.operators import XLA_COLLECTIVES, xla_op_kind

# These primitives hold a function too, but it is of one block or of one pair of elements.
_NOT_CALLS = ("pallas_call", "reduce", "reduce_window")
_FUSES_INPUTS = ("elementwise", "reduction", VIEW)
# These cost next to nothing, so each of their users computes them again.
_REPEATED = ("broadcast_in_dim", "iota")
_NOT_AN_ARRAY = re.compile("Non-hashable static|as an abstract array|not a valid JAX type")


@dataclass(eq=False)
class _Array:
    """One array that a primitive reads or writes."""

    shape: tuple[int, ...]
    dtype: Any
    is_stored: bool = False
    """Whether it crosses the edge of a loop or of the function, so that no fusion can hide it."""
    part_of: "_Array | None" = None
    """The array of which it is one shard, or one iteration's slice."""
    shard_bytes: int | None = None

    @property
    def bytes(self) -> int:
        return prod(self.shape) * int(getattr(self.dtype, "itemsize", 0))


class _Equation(NamedTuple):
    name: str
    params: Mapping[str, Any]
    inputs: list[_Array]
    outputs: list[_Array]
    scope: str
    mesh: Mapping[str, int]
    has_effects: bool = False


def _value_like(variable: Any) -> _Array:
    aval = variable.aval
    return _Array(tuple(getattr(aval, "shape", ())), getattr(aval, "dtype", None))


@dataclass
class _JaxprFlattener:
    notes: Notes
    primitives: list[_Equation] = field(default_factory=list)
    donated: set[_Array] = field(default_factory=set)
    devices: int = 1

    def call(
        self, function: Any, inputs: Sequence[_Array], scope: str = "", mesh: Any = None
    ) -> list[_Array]:
        """Append the primitives of one call of a jaxpr, and return its results."""
        jaxpr = getattr(function, "jaxpr", function)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {var: _value_like(var) for var in jaxpr.constvars}

        def read(var: Any) -> _Array:
            return _Array((), None) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            inner = "/".join([scope, *jax_compat.transforms_of(eqn)])
            results = self._apply(eqn, list(map(read, eqn.invars)), inner, mesh or {})
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, inputs: list[_Array], scope: str, mesh: Any) -> list[_Array]:
        name = eqn.primitive.name
        params = eqn.params
        if name == "scan":
            return self._scan(eqn, inputs, scope, mesh)
        if name == "while":
            self.notes.warn("loops_once", "{n} while {loop is|loops are} counted as one iteration")
            return self.call(params["body_jaxpr"], inputs[params["cond_nconsts"] :], scope, mesh)
        if name == "cond":
            self.notes.info("longest_branch", "{n} {cond takes|conds take} the longest branch")
            longest = max(params["branches"], key=lambda branch: len(str(branch)))
            return self.call(longest, inputs[1:], scope, mesh)
        body = params.get("jaxpr") or params.get("call_jaxpr")
        if name == "shard_map":
            mesh = dict(params["mesh"].shape)
            self.devices = max(self.devices, prod(mesh.values()))
            inputs = list(map(_shard_of, inputs, getattr(body, "jaxpr", body).invars))
        if body is not None and name not in _NOT_CALLS:
            arguments = zip(inputs, params.get("donated_invars", ()), strict=False)
            self.donated.update(value for value, is_donated in arguments if is_donated)
            return self.call(body, inputs, scope, mesh)
        outputs = list(map(_value_like, eqn.outvars))
        self._append(_Equation(name, params, inputs, outputs, scope, mesh, bool(eqn.effects)))
        return outputs

    def _append(self, primitive: _Equation) -> None:
        check_op_count(len(self.primitives))
        self.primitives.append(primitive)

    def _scan(self, eqn: Any, inputs: list[_Array], scope: str, mesh: Any) -> list[_Array]:
        params = eqn.params
        body = params["jaxpr"]
        fixed, carried = jax_compat.scan_argument_counts(params)
        check_op_count(params["length"] * len(body.eqns))
        carry = inputs[fixed : fixed + carried]
        sources = inputs[fixed + carried :]
        stacked = list(map(_value_like, eqn.outvars[carried:]))
        for value in (*inputs, *stacked):
            value.is_stored = True
        for _ in range(params["length"]):
            slices = [_Array(value.shape[1:], value.dtype, part_of=value) for value in sources]
            results = self.call(body, [*inputs[:fixed], *carry, *slices], scope, mesh)
            carry = results[:carried]
            for value in carry:
                value.is_stored = True
            for result, whole in zip(results[carried:], stacked, strict=True):
                part = _Array(whole.shape[1:], whole.dtype, is_stored=True, part_of=whole)
                self._append(_Equation("copy", {}, [result], [part], scope, mesh))
        return [*carry, *stacked]


def _shard_of(whole: _Array, inner: Any) -> _Array:
    shard = _value_like(inner)
    shard.part_of = whole
    whole.is_stored = True
    whole.shard_bytes = max(whole.shard_bytes or 0, shard.bytes)
    return shard


def _root(value: _Array) -> _Array:
    return _root(value.part_of) if value.part_of else value


def _without_dead_code(primitives: list[_Equation], results: list[_Array]) -> list[_Equation]:
    needed = set(map(_root, results))
    kept = []
    for primitive in reversed(primitives):
        if primitive.has_effects or needed.intersection(map(_root, primitive.outputs)):
            needed.update(map(_root, primitive.inputs))
            kept.append(primitive)
    return kept[::-1]


@contextmanager
def _explain_trace_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if not (isinstance(error, jax.errors.JAXTypeError) or _NOT_AN_ARRAY.search(str(error))):
            raise
        raise SteplensError(
            "JAX cannot trace the function, whose arguments are all taken as arrays without "
            "values; bind static ones with functools.partial, and read results outside it"
        ) from error


def capture(function: Callable[..., Any], arguments: Sequence[Any], on_cpu: bool) -> OpGraph:
    with _explain_trace_errors():
        traced = jax.make_jaxpr(function)(*arguments)
    graph = OpGraph(is_compiled=True)
    flattener = _JaxprFlattener(graph.notes)
    inputs = list(map(_value_like, traced.jaxpr.invars))
    results = flattener.call(traced, inputs)
    for value in results:
        value.is_stored = True
    graph.devices = flattener.devices
    fuser = _XlaFuser(graph, _without_dead_code(flattener.primitives, results), on_cpu)
    kept = [fuser.block_of(value) for value in inputs if value not in flattener.donated]
    fuser.run()
    fuser.free_all_but({*kept, *map(fuser.block_of, results)}, inputs)
    graph.notes.info(
        "compiler_guessed",
        "XLA's fusion and order of ops are approximated, and only shard_map's sharding is seen",
    )
    return graph


class _XlaFuser:
    def __init__(self, graph: OpGraph, primitives: list[_Equation], on_cpu: bool) -> None:
        self._graph = graph
        self._primitives = primitives
        self._on_cpu = on_cpu
        self._users: dict[_Array, list[_Equation]] = defaultdict(list)
        for primitive in primitives:
            for value in set(primitive.inputs):
                self._users[value].append(primitive)
        self._blocks: dict[_Array, int] = {}
        self._fused: dict[_Array, dict[_Array, int]] = {}
        """For each value that is never stored, the bytes to read of each that it is made from."""

    def block_of(self, value: _Array, role: str = "input") -> int:
        if (root := _root(value)) not in self._blocks:
            made = None if role == "input" else len(self._graph.nodes)
            size = root.bytes if root.shard_bytes is None else root.shard_bytes
            block = MemoryBlock(root.shape, str(root.dtype), size, role, made_by=made)
            self._blocks[root] = self._graph.add_block(block)
        return self._blocks[root]

    def run(self) -> None:
        phase = "forward"
        for primitive in self._primitives:
            if "transpose" in primitive.scope:
                phase = "backward"
            elif "jvp" not in primitive.scope and phase == "backward":
                phase = "optimizer"
            self._add(primitive, phase)

    def _add(self, primitive: _Equation, phase: str) -> None:
        kind = _kind(primitive)
        outputs = primitive.outputs
        sources = {
            source: size
            for value in primitive.inputs
            if value.dtype is not None
            for source, size in self._fused.get(value, {value: value.bytes}).items()
        }
        if kind == VIEW and not any(value in self._fused for value in primitive.inputs):
            for output, source in zip(outputs, primitive.inputs, strict=False):
                self._blocks[output] = self.block_of(source)
        elif kind in ("elementwise", VIEW) and all(self._fuses(primitive, v) for v in outputs):
            self._fused |= dict.fromkeys(outputs, sources)
        else:
            role = {"forward": "activation", "backward": "gradient"}.get(phase, "temporary")
            reads = [self.block_of(value) for value in sources]
            writes = [self.block_of(value, role) for value in outputs]
            kernel = _kernel_of(primitive, sum(sources.values()), self._on_cpu)
            stream = MAIN_STREAM + (kind == COLLECTIVE)
            self._graph.add(kernel, phase, reads, writes, stream=stream)

    def _fuses(self, primitive: _Equation, value: _Array) -> bool:
        users = self._users[value]
        is_free = len(users) <= 1 or primitive.name in _REPEATED
        return is_free and not value.is_stored and all(_kind(u) in _FUSES_INPUTS for u in users)

    def free_all_but(self, kept: set[int], inputs: list[_Array]) -> None:
        """Free each block after its last use, except for constants and arguments not donated."""
        graph = self._graph
        argument_blocks = set(map(self.block_of, inputs))
        for i, node in enumerate(graph.nodes):
            for block in {*node.reads, *node.writes} - kept:
                if block in argument_blocks or graph.blocks[block].made_by is not None:
                    graph.blocks[block].freed_after = i
        # A parameter's gradient outlasts the backward pass.
        for tensor in graph.blocks:
            is_freed = tensor.role == "gradient" and tensor.freed_after is not None
            if is_freed and graph.nodes[tensor.freed_after or 0].phase == "backward":
                tensor.role = "temporary"


def _kind(primitive: _Equation) -> str:
    return COLLECTIVE if primitive.name in XLA_COLLECTIVES else xla_op_kind(primitive.name) or OTHER


def _kernel_of(primitive: _Equation, read_bytes: int, on_cpu: bool) -> Kernel:
    name = primitive.name
    kind = _kind(primitive)
    inputs = primitive.inputs
    written = sum(value.bytes for value in primitive.outputs)
    if name in ("gather", "dynamic_slice", "slice"):
        read_bytes = min(read_bytes, written + sum(value.bytes for value in inputs[1:]))
    # A product runs at the rate of its inputs, however wide the sum that it writes.
    counted = inputs if kind in _MATRIX_SIZES else (*inputs, *primitive.outputs)
    typed = [value for value in counted if value.dtype is not None]
    precision = precision_of(str(max(typed, key=lambda v: v.bytes).dtype)) if typed else "fp32"
    kernel = Kernel(
        name,
        "elementwise" if kind == VIEW else kind,
        tuple(value.shape for value in inputs),
        tuple(str(value.dtype or "Scalar") for value in inputs),
        ("",) * len(inputs),
        precision,
        bytes=read_bytes + written,
    )
    if kind == COLLECTIVE:
        size = max(sum(value.bytes for value in inputs), written)
        axes = primitive.params.get("axes", primitive.params.get("axis_name"))
        group = _group(primitive.mesh, axes if isinstance(axes, tuple) else (axes,))
        return kernel._replace(bytes=size, operation=XLA_COLLECTIVES[name], group=group)
    if kind not in _MATRIX_SIZES:
        return kernel
    flops, sizes = _MATRIX_SIZES[kind](primitive)
    # By default a GPU rounds the inputs of an fp32 product.
    is_exact = on_cpu or "HIGHEST" in str(primitive.params.get("precision"))
    if precision == "fp32" and not is_exact:
        precision = "tf32"
    return kernel._replace(flops=flops, sizes=sizes, precision=precision)


def _group(mesh: Mapping[str, int], axes: tuple[object, ...]) -> RankGroup:
    """Return the first device's group. The last axis of a mesh has the neighbouring devices."""
    extents = list(mesh.values())
    steps = [
        range(0, extents[i] * prod(extents[i + 1 :]), prod(extents[i + 1 :]))
        for i, name in enumerate(mesh)
        if name in axes
    ]
    return RankGroup("_".join(map(str, axes)), tuple(map(sum, product(*steps))))


def _matmul(primitive: _Equation) -> tuple[int, tuple[float, ...]]:
    left, right = (value.shape for value in primitive.inputs[:2])
    (summed, _), (batched, _) = primitive.params["dimension_numbers"]
    sizes = product_sizes(left, right, summed, batched)
    return 2 * prod(sizes), (*sizes, 0, 0)


def _convolution(primitive: _Equation) -> tuple[int, tuple[float, ...]]:
    params = primitive.params
    weight = primitive.inputs[1].shape
    result = primitive.outputs[0].shape
    _, (filters, inputs, *window), (batch, _, *extents) = params["dimension_numbers"]
    area = prod(result[a] for a in extents)
    taps = prod(weight[a] for a in window)
    # The zeros that dilation puts between inputs are skipped.
    flops = 2 * result[batch] * area * prod(weight) // prod(params["lhs_dilation"])
    group = weight[inputs], weight[filters] // params["feature_group_count"]
    return flops, (result[batch] * area, area, *group, taps, prod(params["window_strides"]))


def _attention(primitive: _Equation) -> tuple[int, tuple[float, ...]]:
    """cuDNN's attention takes batch, tokens, heads and width, unless its layout says otherwise."""
    query, key = (value.shape for value in primitive.inputs[:2])
    tokens, heads = (2, 1) if primitive.params.get("layout") else (1, 2)
    scores = prod(query[:3]) * key[tokens]
    is_causal = "CAUSAL" in str(primitive.params.get("mask_type"))
    sizes = query[0], query[heads], key[heads], query[tokens], key[tokens], query[3], is_causal
    return attention_flops(scores, query[3], query[3], "bwd" in primitive.name), sizes


_MATRIX_SIZES = {"matmul": _matmul, "convolution": _convolution, "attention": _attention}


def gpu_index() -> int | None:
    return 0 if jax.default_backend() != "cpu" else None


def op_names() -> set[str]:
    return {value.name for value in vars(primitives).values() if isinstance(value, Primitive)}


class JaxRunner:
    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], gpu: int | None
    ) -> None:
        self._device = jax.local_devices(backend="cpu" if gpu is None else None)[gpu or 0]
        with _explain_trace_errors(), jax.default_device(self._device):
            self._arguments = self._originals = jax.tree.map(self._place, tuple(arguments))
            jitted = function if hasattr(function, "lower") else jax.jit(function)
            self._compiled = jitted.lower(*self._originals).compile()

    def _place(self, value: Any) -> Any:
        sharding = getattr(value, "sharding", None)
        is_spread = sharding is not None and sharding.num_devices > 1
        if isinstance(value, jax.ShapeDtypeStruct):
            device = sharding if is_spread else self._device
            return jnp.zeros(value.shape, value.dtype, device=device)
        return value if is_spread else jax.device_put(value, self._device)

    def _restore_donated(self) -> None:
        """Copy the arguments, since a call uses up those it is donated, which may be the user's."""
        if self._compiled.donate_argnums:
            self._arguments = jax.tree.map(jnp.copy, self._originals)
        jax.block_until_ready(self._arguments)

    def _step(self) -> None:
        jax.block_until_ready(self._compiled(*self._arguments))

    def times_ns(self, warmup: int, repeats: int) -> list[int]:
        return time_steps(self._step, warmup, repeats, self._restore_donated)

    def profile(self, steps: int, notes: Iterable[Note]) -> Run:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        # Some versions start lower, and then record no ops on a CPU.
        options.host_tracer_level = 2
        with tempfile.TemporaryDirectory(prefix="steplens-") as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                for number in range(steps):
                    self._restore_donated()
                    with jax.profiler.StepTraceAnnotation("step", step_num=number):
                        self._step()
            return read_trace(next(Path(folder).rglob("*.xplane.pb")), notes)

    def live_at_peak(self) -> tuple[tuple[LiveTensor, ...], Note]:
        stats = self._compiled.memory_analysis()
        sizes = {
            "input": stats.argument_size_in_bytes,
            "output": stats.output_size_in_bytes - stats.alias_size_in_bytes,
            "temporary": stats.temp_size_in_bytes,
        }
        roles = sorted(filter(sizes.get, sizes), key=lambda role: -sizes[role])
        live = tuple(LiveTensor(None, role, None, None, sizes[role], None, None) for role in roles)
        message = "these are the buffers that XLA reserves for the compiled function, by role"
        return live, Note("compiler_buffers", message, level="info")
