"""Measures one of this machine's devices into a data sheet, by timing PyTorch's common ops.

A probe is a few lines of PyTorch, run on a grid of sizes. Each op that it calls, forward or
backward, becomes a sample.
"""

import mmap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import inf
from statistics import median
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from steplens.cluster._pytorch.kernels import bind_arguments, describe_op
from steplens.cluster._workload import time_steps
from steplens.core.notes import Notes
from steplens.core.progress import Progress
from steplens.core.torch_compat import aten_op
from steplens.costs.kernels import PRECISION_BYTES
from steplens.costs.ops import OTHER, VIEW, Kernel, OpCostModel, curve_name, curve_sizes
from steplens.devices.hardware import CPU, GIB, Calibration, Curve, Device, Hardware
from steplens.devices.machine import DeviceInfo, local_devices

Probe = Callable[[], object]

_REPEATS = 2
_MAX_REPEATED_NS = 12_000_000
_GPU_CALLS = 10
_STREAMED_BYTES = 2**28
# Bandwidth is timed on this many times the last cache, within this share of the memory.
_CACHE_MULTIPLE = 4
_MAX_MEMORY_SHARE = 1 / 8
_COLUMNS = 512
_UNARY = (
    *(torch.relu, torch.tanh, torch.sigmoid, torch.exp, torch.log, torch.sqrt, torch.rsqrt),
    *(torch.neg, torch.sin, torch.cos, torch.erf, torch.reciprocal, torch.square),
    *(functional.gelu, partial(functional.gelu, approximate="tanh"), functional.silu),
    *(partial(torch.pow, exponent=1.7), partial(torch.softmax, dim=1)),
    partial(torch.log_softmax, dim=1),
    *(partial(op, dim=1) for op in [aten_op("_safe_softmax")] if op),
)
_WITHOUT_GRADIENT: tuple[Callable[[Any, Any, Any], object], ...] = (
    lambda a, b, c: (a + b, a * b, a / b, a - b, a > b, a.clone(), a.bfloat16()),
    lambda a, b, c: (a.add_(b), a.mul_(1.0), a.div_(1.0), a.lerp_(b, 0.1), a.copy_(b)),
    lambda a, b, c: (a.addcmul_(b, c, value=1e-3), a.addcdiv_(b, c, value=1e-3), a.fill_(1)),
    lambda a, b, c: (torch.zeros_like(a), torch.zeros(a.shape, device=a.device), a.zero_()),
    lambda a, b, c: (torch.cat([a, b]), torch.stack([a, b]), torch.where(a > b, a, b)),
    lambda a, b, c: (a.sum(0), a.mean(1), a.amax(1), torch.linalg.vector_norm(a)),
    lambda a, b, c: (a.bernoulli_(0.9), b.uniform_(), c.normal_(), torch.randn_like(a)),
    lambda a, b, c: (
        a.unflatten(0, (2, -1)).transpose(1, 2).contiguous(),
        a.t() + b.view(_COLUMNS, -1),
    ),
)


class _CallRecorder(TorchDispatchMode):  # type: ignore[misc]
    """Keeps the calls of a probe, so that each can be made again."""

    def __init__(self, on_cpu: bool) -> None:
        super().__init__()
        self._on_cpu = on_cpu
        self.calls: list[tuple[Kernel, Callable[[], object]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.namespace == "aten":
            kernel = describe_op(op, bind_arguments(op, args, kwargs), result, self._on_cpu)
            self.calls.append((kernel, lambda: op(*args, **kwargs)))
        return result


class _Probes:
    """The probes for one device. A quick calibration takes one size of each."""

    def __init__(self, gpu: int | None, is_quick: bool) -> None:
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._name = "cpu:0" if gpu is None else f"gpu:{gpu}"
        self._is_quick = is_quick
        self._on_cpu = gpu is None
        self._max_flops = 2**31 if self._on_cpu else 2**39
        generator = torch.Generator().manual_seed(0)
        self._pool = (torch.rand(2**20, generator=generator) + 0.5).to(self._device)
        self._indices = torch.randint(2**30, (2**20,), generator=generator).to(self._device)

    def _tensor(self, *shape: int, dtype: Any = torch.float32, grad: bool = False) -> Any:
        """Make values near 1, which take no slow path. Copying them is faster than drawing them."""
        count = torch.Size(shape).numel()
        values = self._pool[:count].repeat(-(-count // len(self._pool)))[:count]
        return values.view(shape).to(dtype).requires_grad_(grad)

    def _backward(self, result: Any) -> None:
        result.backward(self._tensor(*result.shape, dtype=result.dtype))

    def _grid(self, *values: Any) -> tuple[Any, ...]:
        return values[1:2] if self._is_quick else values

    def _all(self) -> Iterator[Probe]:
        for rows in self._grid(2, 128, 1024, 6144, *(() if self._on_cpu else (2**17,))):
            yield from (partial(self._unary, op, rows) for op in _UNARY)
            yield from (partial(self._without_gradient, ops, rows) for ops in _WITHOUT_GRADIENT)
            yield from (partial(run, rows) for run in (self._norms, self._images, self._lookups))
        narrow = () if self._on_cpu else (torch.bfloat16, torch.float16)
        for dtype in (torch.float32, *narrow):
            yield from self._matmuls(dtype)
            yield from self._convolutions(dtype)
            for heads, length, width, causal in product(
                self._grid(4, 16), self._grid(16, 64, 256, 1024), self._grid(32, 128), (False, True)
            ):
                scale = 1 if self._on_cpu else 8
                if 10 * heads * length**2 * width <= 2 * self._max_flops or not self._on_cpu:
                    yield partial(self._attention, dtype, heads, length * scale, width, causal)
        if self._on_cpu:
            for dtype, size in product((torch.bfloat16, torch.float64), self._grid(16, 64, 256)):
                yield partial(self._matmul, dtype, 1, size, size, size)
            sizes = self._grid(4, 32), self._grid(4, 16, 64), self._grid(32, 128, 512)
            yield from (partial(self._recurrent, *size) for size in product(*sizes))

    def _unary(self, function: Callable[[Any], Any], rows: int) -> None:
        self._backward(function(self._tensor(rows, _COLUMNS, grad=True)))

    def _without_gradient(self, function: Callable[[Any, Any, Any], object], rows: int) -> None:
        function(*(self._tensor(rows, _COLUMNS) for _ in range(3)))

    def _norms(self, rows: int) -> None:
        source = self._tensor(rows, _COLUMNS, grad=True)
        weight = self._tensor(_COLUMNS, grad=True)
        self._backward(functional.layer_norm(source, (_COLUMNS,), weight, weight))
        self._backward(functional.mse_loss(source, self._tensor(rows, _COLUMNS)))
        self._backward(functional.nll_loss(source, self._indices[:rows] % _COLUMNS))

    def _images(self, rows: int) -> None:
        images = self._tensor(-(-rows // 16), 32, 16, 16, grad=True)
        weight = self._tensor(32, grad=True)
        mean = self._tensor(32)
        self._backward(functional.batch_norm(images, mean, mean.clone(), weight, weight, True))
        self._backward(functional.group_norm(images, 8, weight, weight))
        self._backward(functional.max_pool2d(images, 2))
        self._backward(functional.avg_pool2d(images, 2))
        self._backward(functional.interpolate(images[:, :8], scale_factor=2))

    def _lookups(self, rows: int) -> None:
        table = self._tensor(8 * rows, _COLUMNS // 8, grad=True)
        indices = self._indices[: 2 * rows] % len(table)
        self._backward(functional.embedding(indices, table))
        self._backward(functional.embedding_bag(indices.view(-1, 4), table, mode="sum"))
        self._backward(table.index_select(0, indices))
        self._backward(table[indices])
        self._backward(table.gather(0, indices[:, None].expand(-1, _COLUMNS // 8)))

    def _matmuls(self, dtype: Any) -> Iterator[Probe]:
        sides = self._grid(8, 64, 512, 4096) if self._on_cpu else self._grid(64, 1024, 8192)
        for m, n, k in product(sides, repeat=3):
            is_too_wide = self._on_cpu and max(m * n, n * k, m * k) > 2**22
            if 2 * m * n * k <= self._max_flops and not is_too_wide:
                yield partial(self._matmul, dtype, 1, m, n, k)
        for batch, rows, inner in product(self._grid(8, 64), self._grid(16, 256), (16, 64)):
            yield partial(self._matmul, dtype, batch, rows, rows, inner)
        for batch, side in self._grid((4, 512), (16, 128), (16, 320)):
            yield partial(self._matmul, dtype, batch, side, side, side)
        yield partial(self._matmul, dtype, 1, *[256 if self._is_quick else 1024] * 3)

    def _matmul(self, dtype: Any, batch: int, m: int, n: int, k: int) -> None:
        """A product and its two gradients cover each way of transposing the sides."""
        lead = (batch,) if batch > 1 else ()
        left, right = (self._tensor(*lead, rows, k, dtype=dtype, grad=True) for rows in (m, n))
        self._backward(left @ right.mT)

    def _convolutions(self, dtype: Any) -> Iterator[Probe]:
        batch = 16 if self._on_cpu else 128
        channels = self._grid((3, 32), (16, 16), (64, 64), (256, 256))
        windows = self._grid((1, 1), (3, 1), (3, 2), (5, 1), (7, 2))
        dense = product(channels, self._grid(4, 16, 48), windows)
        windows = tuple(product(self._grid(3, 5, 7), self._grid(1, 2)))
        depthwise = product([(1, 32 if self._on_cpu else 256)], self._grid(8, 24), windows)
        for (inputs, outputs), side, (window, stride) in (*dense, *depthwise):
            flops = 2 * batch * (side // stride * window) ** 2 * inputs * outputs
            is_small = batch * side**2 * outputs <= 2**22 or not self._on_cpu
            if flops <= self._max_flops and is_small:
                sizes = inputs, outputs, side, window, stride
                yield partial(self._convolution, dtype, batch, *sizes)

    def _convolution(self, dtype: Any, batch: int, *sizes: int) -> None:
        """With one input for each output, the convolution is depthwise."""
        inputs, outputs, side, window, stride = sizes
        groups = outputs if inputs == 1 else 1
        images = self._tensor(batch, inputs * groups, side, side, dtype=dtype, grad=inputs != 3)
        weight = self._tensor(outputs, inputs, window, window, dtype=dtype, grad=True)
        self._backward(functional.conv2d(images, weight, None, stride, window // 2, 1, groups))

    def _attention(self, dtype: Any, heads: int, length: int, width: int, causal: bool) -> None:
        sides = (self._tensor(1, length, heads, width, dtype=dtype, grad=True) for _ in range(3))
        query, key, value = (side.transpose(1, 2) for side in sides)
        self._backward(functional.scaled_dot_product_attention(query, key, value, is_causal=causal))

    def _recurrent(self, steps: int, batch: int, width: int) -> None:
        if 16 * steps * batch * width**2 <= self._max_flops:
            layer = torch.nn.LSTM(width, width, device=self._device)
            self._backward(layer(self._tensor(steps, batch, width, grad=True))[0])


class Benchmark(_Probes):
    def measure(self, rounds: int, progress: Progress) -> Device:
        """Keep each kernel's best round, since other work on the machine only ever adds time."""
        probes = list(self._all())
        info = next(info for info in local_devices() if info.name == self._name)
        best = dict[Kernel, float]()
        progress.begin("Calibrating", rounds * len(probes))
        bandwidth = 0.0
        chain_ns = page_ns = inf
        # Once it has freed a block this large, as it soon has in training, glibc keeps its heap.
        torch.empty(30 * 2**20, dtype=torch.uint8)
        with torch.random.fork_rng(devices=[] if self._on_cpu else [self._device]):
            for _ in range(rounds):
                bandwidth = max(bandwidth, self._bandwidth(info))
                chain_ns = min(chain_ns, *time_steps(self._chain, warmup=0, repeats=5))
                page_ns = min(page_ns, _page_ns_per_mb() if self._on_cpu else 0)
                seen: set[Kernel] = set()
                for probe in probes:
                    for kernel, call in self._calls(probe):
                        if kernel.kind not in (VIEW, OTHER) and kernel not in seen:
                            seen.add(kernel)
                            best[kernel] = min(self._time_ns(call), best.get(kernel, inf))
                    progress.advance(1)
        software = f"PyTorch {torch.__version__}"
        measured = Calibration(software, torch.get_num_threads(), 0, round(page_ns), _curves(best))
        sheet = info.spec or _sheet_from_timings(info, best, bandwidth)
        op_ns = self._op_ns(replace(sheet, measured=measured), chain_ns)
        return replace(sheet, measured=replace(measured, op_ns=op_ns), match=None)

    def _op_ns(self, sheet: Device, chain_ns: float) -> int:
        """Return the time that the host adds to each op, given the time of `_chain`."""
        chain = [kernel for kernel, _ in self._calls(self._chain)]
        if self._on_cpu:
            # There the host also runs the kernels, so their time is not overhead.
            costs = OpCostModel(Hardware.of(sheet), True, Notes()).costs(chain, is_compiled=False)
            chain_ns -= sum(cost.device_ns for cost in costs)
        return round(max(chain_ns, 0) / len(chain))

    def _calls(self, probe: Probe) -> list[tuple[Kernel, Callable[[], object]]]:
        recorder = _CallRecorder(self._on_cpu)
        with torch.enable_grad(), recorder:
            probe()
        return recorder.calls

    def _time_ns(self, call: Callable[[], object]) -> float:
        # With gradients off, an LSTM layer would not keep what its backward pass needs.
        with torch._C._AutoDispatchBelowAutograd():
            if not self._on_cpu:
                return self._device_ns(call)
            (first,) = time_steps(call, warmup=0, repeats=1)
            # The first call may have had to grow the heap, so it counts only if it is long.
            return median(time_steps(call, 0, _REPEATS)) if first < _MAX_REPEATED_NS else first

    def _device_ns(self, call: Callable[[], object]) -> float:
        """Time calls that queue up behind a pause, so that the host's time does not count."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(self._device):
            torch.cuda._sleep(2_000_000)
            start.record()
            for _ in range(_GPU_CALLS):
                call()
            end.record()
            end.synchronize()
        return float(start.elapsed_time(end)) * 1e6 / _GPU_CALLS

    def _bandwidth(self, info: DeviceInfo) -> float:
        room = int((info.memory_bytes or 0) * _MAX_MEMORY_SHARE)
        beyond_cache = min(_CACHE_MULTIPLE * (info.cache_bytes or 0), room)
        size = max(_STREAMED_BYTES // (4 if self._is_quick else 1), beyond_cache)
        target, source = torch.ones(2, size // 8, device=self._device)
        time_ns = min(self._time_ns(lambda: target.add_(source)) for _ in range(2))
        return 3 * int(target.nbytes) / time_ns

    def _chain(self) -> None:
        """Run ops so small that only the host's time counts."""
        value, weight = (self._tensor(4, 4, grad=True) for _ in range(2))
        with torch.enable_grad():
            for _ in range(40):
                value = torch.tanh(functional.linear(value, weight) * 0.1 + value)
            value.sum().backward()


def _page_ns_per_mb() -> float:
    """Time filling and freeing fresh memory, less the time of filling it again."""
    size = _STREAMED_BYTES // 4
    # Mapped by hand: malloc would hand out a used part of the heap that the probes have grown.
    fresh = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    first, again = time_steps(partial(fresh.fill_, 1), warmup=0, repeats=2)
    start = time.perf_counter_ns()
    del fresh
    freeing = time.perf_counter_ns() - start
    return max(first - again + freeing, 0) / size * 1e6


def _sheet_from_timings(info: DeviceInfo, timings: dict[Kernel, float], bandwidth: float) -> Device:
    """Make a sheet for a device that has none published. A peak is the best rate that was seen."""
    peaks: dict[str, Any] = defaultdict(float)
    for kernel, time_ns in timings.items():
        if kernel.kind == "matmul" and kernel.precision in PRECISION_BYTES:
            field = f"{kernel.precision}_tflops"
            peaks[field] = max(peaks[field], float(f"{(kernel.flops or 0) / time_ns / 1e3:.4g}"))
    on_cpu = info.type == "cpu"
    return Device(
        name=info.product or info.name,
        bandwidth_gb_s=round(bandwidth, 2),
        family=CPU if on_cpu else None,
        memory_gib=round(info.memory_bytes / GIB, 2) if info.memory_bytes else None,
        multiprocessors=info.cores,
        cache_mb=round(info.cache_bytes / 1e6, 2) if info.cache_bytes else None,
        per_node=1 if on_cpu else None,
        **peaks,
    )


def _curves(timings: dict[Kernel, float]) -> tuple[Curve, ...]:
    curves: dict[tuple[str, str], dict[tuple[float, ...], tuple[float, ...]]] = defaultdict(dict)
    for kernel, time_ns in timings.items():
        sizes = tuple(map(round, curve_sizes(kernel)))
        sample = max(round(time_ns), 1), kernel.flops or 0, kernel.bytes or 0, *sizes
        if kernel.precision in PRECISION_BYTES:
            curves[curve_name(kernel), kernel.precision].setdefault(sizes, sample)
    return tuple(
        Curve(*key, tuple(samples[sizes] for sizes in sorted(samples)))
        for key, samples in sorted(curves.items())
    )
