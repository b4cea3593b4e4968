"""One device for each process, as PyTorch jobs have."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from steplens.core.torch_compat import accelerator_type
from steplens.devices.machine import local_cpu
from steplens.doctor.job import JobDevice, Work
from steplens.record.environment import job_settings
from steplens.record.torch_profiler import TorchProfiler
from steplens.sharding import initialize_system

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_FIRST_WITH_BF16 = 8


class TorchBackend:
    framework = "torch"

    def __init__(self, device_type: str) -> None:
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.device_type = device_type
        self.precision = "fp32" if device_type == "cpu" else "bf16"
        self._store = dist.distributed_c10d._get_default_store()
        self._module = getattr(torch, device_type)
        self._device = torch.device("cpu")
        product = local_cpu().product or "CPU"
        serial = None
        if device_type != "cpu":
            self._device = torch.device(device_type, self._module.current_device())
            properties = self._module.get_device_properties(self._device)
            product = properties.name
            # Only NVIDIA's UUIDs are relied on to differ between the parts of one GPU.
            if torch.version.cuda and hasattr(properties, "uuid"):
                serial = str(properties.uuid)
            if device_type == "cuda" and properties.major < _FIRST_WITH_BF16:
                self.precision = "fp16"
        host = socket.gethostname()
        self.devices = [JobDevice(self.rank, self.rank, host, str(self._device), product, serial)]

    def settings(self) -> dict[str, str]:
        return job_settings(TorchProfiler().settings())

    def put(self, key: str, text: str) -> None:
        self._store.set(key, text)

    def get(self, key: str, seconds: float) -> str | None:
        try:
            self._store.wait([key], timedelta(seconds=seconds))
            return str(self._store.get(key).decode())
        except RuntimeError:
            return None

    def wait(self, result: Any) -> None:
        self._module.synchronize()

    def matmul(self, device: JobDevice, side: int) -> Work:
        # Zeros draw less power, and so run at higher clocks than real data does.
        dtype = _DTYPES[self.precision]
        left, right, out = torch.randn(3, side, side, dtype=dtype, device=self._device)
        return lambda: torch.mm(left, right, out=out)

    def copy(self, device: JobDevice, size_bytes: int) -> Work:
        source, target = torch.ones(2, size_bytes // 4, device=self._device)
        return lambda: target.copy_(source)

    def exchange(self, first: JobDevice, second: JobDevice, size_bytes: int) -> Work:
        peer = second.rank if first.rank == self.rank else first.rank
        sent, received = torch.ones(2, size_bytes // 4, device=self._device)
        both = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]

        def run() -> None:
            for work in dist.batch_isend_irecv(both):
                work.wait()

        return run

    def training_step(self, side: int, repeats: int, has_collective: bool = False) -> Work:
        model = torch.nn.Linear(side, side, device=self._device)
        batch = torch.randn(side, side, device=self._device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)

        def step() -> None:
            optimizer.zero_grad()
            for _ in range(repeats):
                model(batch).sum().backward()
            if has_collective:
                dist.all_reduce(model.bias.grad)
            optimizer.step()

        return step

    @contextmanager
    def forbidding_syncs(self) -> Iterator[None]:
        if self.device_type != "cuda":
            yield
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def capture_graph(self, seconds: float) -> bool:
        graph = torch.cuda.CUDAGraph()
        ones = torch.ones(8, device=self._device)
        # Loading a kernel is not allowed during a capture.
        result = ones + 1
        # Unlike `torch.cuda.graph`, this does not first wait for the steps that are queued.
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            result = ones + 1
            time.sleep(seconds)
            result = result + 1
            graph.capture_end()
        graph.replay()
        return bool(result[0].item() == 3)

    def to_tensor(self, array: Any) -> Any:
        return torch.from_numpy(array).to(self._device)

    def to_numpy(self, shard: Any) -> Any:
        return shard.cpu().numpy()


def join(device_type: str | None, seconds: float) -> TorchBackend:
    initialize_system("torch", device_type=device_type, timeout=seconds)
    return TorchBackend(device_type or accelerator_type() or "cpu")
