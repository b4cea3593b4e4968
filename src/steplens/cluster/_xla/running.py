"""Really runs a JAX function."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, primitives

from steplens.api.run import Run
from steplens.cluster._running import read_trace, timed
from steplens.cluster._simulation.lifetimes import LiveTensor
from steplens.cluster._xla.capture import explained
from steplens.core.notes import Note


def gpu_index() -> int | None:
    return 0 if jax.default_backend() != "cpu" else None


def op_names() -> set[str]:
    return {each.name for each in vars(primitives).values() if isinstance(each, Primitive)}


class JaxRunner:
    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], gpu: int | None
    ) -> None:
        self._device = jax.local_devices(backend="cpu" if gpu is None else None)[gpu or 0]
        with explained(), jax.default_device(self._device):
            self._arguments = self._given = jax.tree.map(self._placed, tuple(arguments))
            jitted = function if hasattr(function, "lower") else jax.jit(function)
            self._compiled = jitted.lower(*self._given).compile()

    def _placed(self, value: Any) -> Any:
        sharding = getattr(value, "sharding", None)
        is_spread = sharding is not None and sharding.num_devices > 1
        if isinstance(value, jax.ShapeDtypeStruct):
            return jnp.zeros(
                value.shape, value.dtype, device=sharding if is_spread else self._device
            )
        return value if is_spread else jax.device_put(value, self._device)

    def _refill(self) -> None:
        """A call uses up the arguments that it is donated, and those may be the user's."""
        if self._compiled.donate_argnums:
            self._arguments = jax.tree.map(jnp.copy, self._given)
        jax.block_until_ready(self._arguments)

    def _step(self) -> None:
        jax.block_until_ready(self._compiled(*self._arguments))

    def times_ns(self, warmup: int, repeats: int) -> list[int]:
        return timed(self._step, warmup, repeats, self._refill)

    def profile(self, steps: int, notes: Iterable[Note]) -> Run:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory(prefix="steplens-") as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                for number in range(steps):
                    self._refill()
                    with jax.profiler.StepTraceAnnotation("step", step_num=number):
                        self._step()
            return read_trace(next(Path(folder).rglob("*.xplane.pb")), notes)

    def live_at_peak(self) -> tuple[tuple[LiveTensor, ...], Note]:
        plan = self._compiled.memory_analysis()
        sizes = {
            "input": plan.argument_size_in_bytes,
            "output": plan.output_size_in_bytes - plan.alias_size_in_bytes,
            "temporary": plan.temp_size_in_bytes,
        }
        roles = sorted(filter(sizes.get, sizes), key=lambda role: -sizes[role])
        live = tuple(LiveTensor(None, role, None, None, sizes[role], None, None) for role in roles)
        told = "these are the buffers that XLA reserves for the compiled function, by role"
        return live, Note("compiler_buffers", told, level="info")
