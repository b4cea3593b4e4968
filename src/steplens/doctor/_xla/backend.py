"""Any number of devices for each process, as JAX jobs have."""

import itertools
import socket
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.distributed import global_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from steplens.devices.machine import local_cpu
from steplens.doctor.job import JobDevice, Work
from steplens.record.environment import job_settings
from steplens.record.jax_profiler import JaxProfiler
from steplens.sharding import initialize_system

_DTYPES = {"fp32": jnp.float32, "fp16": jnp.float16, "bf16": jnp.bfloat16}
_FIRST_WITH_BF16 = 8


class JaxBackend:
    framework = "jax"

    def __init__(self) -> None:
        self.rank = jax.process_index()
        self.world_size = jax.process_count()
        self.device_type = jax.default_backend()
        self._by_id = {device.id: device for device in jax.devices()}
        self.devices = list(map(self._describe, jax.local_devices()))
        self.precision = "fp32" if self.device_type == "cpu" else "bf16"
        major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
        if major.isdecimal() and int(major) < _FIRST_WITH_BF16:
            self.precision = "fp16"

    def _describe(self, device: Any) -> JobDevice:
        product = (local_cpu().product or "CPU") if device.platform == "cpu" else device.device_kind
        name = f"{device.platform}:{device.local_hardware_id or 0}"
        return JobDevice(device.id, self.rank, socket.gethostname(), name, product, None)

    def settings(self) -> dict[str, str]:
        return job_settings(JaxProfiler().settings())

    def put(self, key: str, text: str) -> None:
        global_state.client.key_value_set(key, text)

    def get(self, key: str, seconds: float) -> str | None:
        try:
            return str(global_state.client.blocking_key_value_get(key, round(seconds * 1000)))
        except RuntimeError:
            return None

    def wait(self, result: Any) -> None:
        jax.block_until_ready(result)

    def matmul(self, device: JobDevice, side: int) -> Work:
        square = self._random(self._by_id[device.id], side, _DTYPES[self.precision])
        return self._in_order(jax.jit(lambda x: x @ x), square)

    def copy(self, device: JobDevice, size_bytes: int) -> Work:
        source = jnp.ones(size_bytes // 4, device=self._by_id[device.id])
        increment = jax.jit(lambda x: x + 1, donate_argnums=0)

        def run() -> Any:
            nonlocal source
            source = increment(source)
            return source

        return run

    def exchange(self, first: JobDevice, second: JobDevice, size_bytes: int) -> Work:
        pair = [self._by_id[first.id], self._by_id[second.id]]
        mesh = Mesh(np.array(pair), ("x",))
        count = size_bytes // 4
        shards = [jnp.ones(count, device=each) for each in pair if each.process_index == self.rank]
        split = NamedSharding(mesh, PartitionSpec("x"))
        halves = jax.make_array_from_single_device_arrays((2 * count,), split, shards)
        gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
        return self._in_order(gather, halves)

    def training_step(self, side: int, repeats: int, has_collective: bool = False) -> Work:
        def loss(weight: Any, batch: Any) -> Any:
            return jnp.tanh(batch @ weight).sum()

        def update(weight: Any, batch: Any) -> Any:
            for _ in range(repeats):
                weight = weight - 1e-9 * jax.grad(loss)(weight, batch)
            return weight

        compiled = jax.jit(update, donate_argnums=0)
        batch = self._random(jax.local_devices()[0], side, jnp.float32)
        weight = batch / side
        numbers = itertools.count()

        def step() -> Any:
            nonlocal weight
            with jax.profiler.StepTraceAnnotation("train", step_num=next(numbers)):
                weight = compiled(weight, batch)
            return weight

        return step

    def forbidding_syncs(self) -> AbstractContextManager[None]:
        return nullcontext()

    def capture_graph(self, seconds: float) -> bool:
        raise NotImplementedError("XLA captures its own graphs")

    def to_tensor(self, array: Any) -> Any:
        return array

    def to_numpy(self, shard: Any) -> Any:
        return np.asarray(shard)

    def _random(self, device: Any, side: int, dtype: Any) -> Any:
        with jax.default_device(device):
            return jax.device_put(jax.random.normal(jax.random.key(0), (side, side), dtype), device)

    def _in_order(self, function: Any, argument: Any) -> Work:
        """A CPU runs independent programs at once, so there each call waits for its own."""
        if self.device_type == "cpu":
            return lambda: function(argument).block_until_ready()
        return lambda: function(argument)


def join(device_type: str | None, seconds: float) -> JaxBackend:
    initialize_system("jax", device_type=device_type, timeout=seconds)
    return JaxBackend()
