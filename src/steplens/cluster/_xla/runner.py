"""Runs and measures a JAX function on this machine."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, primitives

from steplens.api.run import Run
from steplens.cluster._graphs.graph import LiveTensor
from steplens.cluster._runner import read_trace, time_steps
from steplens.cluster._xla.capture import explain_trace_errors
from steplens.core.notes import Note


def gpu_index() -> int | None:
    return 0 if jax.default_backend() != "cpu" else None


def op_names() -> set[str]:
    return {value.name for value in vars(primitives).values() if isinstance(value, Primitive)}


class JaxRunner:
    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], gpu: int | None
    ) -> None:
        self._device = jax.local_devices(backend="cpu" if gpu is None else None)[gpu or 0]
        with explain_trace_errors(), jax.default_device(self._device):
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
