"""A small, obvious simulation of hosts and GPUs that writes what a profiler would.

A program runs once to give a trace, and again with a fault removed to give the true gain. It
shares nothing with the replay. Times are microseconds.
"""

from collections import defaultdict
from contextlib import contextmanager

from tests import traces

LAUNCH_CALL, LAUNCH_LATENCY, QUEUE_GAP, WAKE = 4, 3, 1, 2
COMPUTE, COMMUNICATION = 7, 20
GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_nn"
ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::MulFunctor<float> >()"
A100 = {"id": 0, "name": "NVIDIA A100-SXM4-80GB", "numSms": 108, "totalGlobalMem": 80 * 10**9}
_KERNELS = {"allreduce": "AllReduce", "_allgather_base": "AllGather", "send": "SendRecv"}


def shapes(*dims, dtype="c10::BFloat16"):
    return {"Input Dims": list(dims), "Input type": [dtype] * len(dims)}


class Rank:
    def __init__(self, number=0, queue_depth=None, sync_records=False):
        self.number, self.queue_depth, self.sync_records = number, queue_depth, sync_records
        self.events, self.now, self.thread = [], 1000, 1
        self.free_at, self.not_before, self.ends = defaultdict(int), defaultdict(int), []
        self.correlation, self.steps, self.step_ends, self.groups = 0, 0, [], {}

    def idle(self, duration):
        self.now += duration

    @contextmanager
    def span(self, name, category="cpu_op", args=None):
        start, thread = self.now, self.thread
        self.idle(1)
        yield
        self.idle(1)
        self.events.append(traces.span(name, start, self.now - start, category, args, tid=thread))

    def annotation(self, name):
        return self.span(name, "user_annotation")

    def frame(self, name):
        return self.span(name, "python_function")

    @contextmanager
    def step(self):
        self.steps += 1
        with self.annotation(f"ProfilerStep#{self.steps + 4}"):
            yield
        self.step_ends.append(max([self.now, *self.free_at.values()]))

    @contextmanager
    def backward(self, node="MmBackward0"):
        self.thread = 2
        with self.span(f"autograd::engine::evaluate_function: {node}"):
            yield
        self.thread = 1

    def load(self, duration):
        with self.annotation(traces.LOADER):
            self.idle(duration)

    def call(self, name, duration=LAUNCH_CALL, until=0):
        self.correlation += 1
        duration = max(duration, until - self.now)
        self.events.append(traces.launch(self.correlation, self.now, duration, name, self.thread))
        self.idle(duration)

    def ready(self, stream):
        earliest = (self.free_at[stream] + QUEUE_GAP, self.not_before[stream] + WAKE)
        return max(self.now + LAUNCH_LATENCY, *earliest)

    def run(self, name, start, end, stream=COMPUTE, category="kernel", args=None):
        event = traces.kernel(name, start, end - start, self.correlation, stream, 0, category, args)
        self.events.append(event)
        self.free_at[stream] = end
        self.ends.append(end)

    def launch(self, name, duration, stream=COMPUTE, grid=1080):
        is_full = self.queue_depth and len(self.ends) >= self.queue_depth
        self.call("cudaLaunchKernel", until=self.ends[-self.queue_depth] + WAKE if is_full else 0)
        start = self.ready(stream)
        self.run(name, start, start + duration, stream, args={"grid": [grid, 1, 1]})

    def op(self, duration, name="aten::mm", kernel=GEMM, args=None, host=0, **how):
        with self.span(name, args=args):
            self.idle(host)
            self.launch(kernel, duration, **how)

    def graph(self, durations, host=20):
        self.call("cudaGraphLaunch", host)
        for number, duration in enumerate(durations):
            start = self.ready(COMPUTE)
            self.run(f"graph_kernel_{number}", start, start + duration)

    def sync(self, name="cudaDeviceSynchronize", stream=None):
        ends = [self.free_at[stream]] if stream else self.free_at.values()
        self.call(name, until=max(ends, default=0) + WAKE)

    def wait_stream(self, stream, other):
        self.call("cudaEventRecord", 1)
        record = self.correlation
        self.call("cudaStreamWaitEvent", 1)
        self.not_before[stream] = max(self.not_before[stream], self.free_at[other])
        if self.sync_records:
            args = {"wait_on_stream": other, "wait_on_cuda_event_record_corr_id": record}
            at, name = self.now - 1, "Stream Wait Event"
            self.events.append(
                traces.kernel(name, at, 1, self.correlation, stream, 0, "cuda_sync", args)
            )

    def copy(self, kind, size, duration, stream=COMPUTE):
        """From or to pageable memory, the call returns when the copy is over."""
        start = self.ready(stream) + LAUNCH_CALL
        self.call("cudaMemcpyAsync", until=start + duration + WAKE if "Pageable" in kind else 0)
        self.run(f"Memcpy {kind}", start, start + duration, stream, "gpu_memcpy", {"bytes": size})

    def read(self, *ops):
        """Fetches a few bytes inside these ops, the outermost first."""
        if not ops:
            self.copy("DtoH (Device -> Pageable)", 4, 2)
            self.sync("cudaStreamSynchronize", COMPUTE)
            return
        with self.span(ops[0]):
            self.read(*ops[1:])

    def item(self):
        self.read("aten::item", "aten::_local_scalar_dense")

    def memory(self, address, size, allocated, reserved):
        event = traces.allocation(self.now, address, size, allocated, self.thread)
        event["args"]["Total Reserved"] = reserved
        self.events.append(event)
        self.idle(1)

    @property
    def mean_step_ns(self):
        return (self.step_ends[-1] - 1000) / self.steps * 1000

    def text(self, world_size=None, skew=0):
        events = [event | {"ts": event["ts"] + skew} for event in self.events]
        header = {"deviceProperties": [A100]}
        if world_size:
            groups = [
                {"pg_name": name, "pg_desc": about, "pg_size": len(ranks), "ranks": ranks}
                for name, (about, ranks) in self.groups.items()
            ]
            facts = {"rank": self.number, "world_size": world_size, "pg_config": groups}
            header["distributedInfo"] = facts
        return traces.text(events, **header)


def collective(
    ranks, transfer, size=4_000_000, name="allreduce", group="0", about="", wait=True, named=True
):
    """It runs on its own stream, after what is queued for compute, and ends on all at once."""
    starts, numbers = [], [rank.number for rank in ranks]
    stream = COMMUNICATION + sum(map(ord, group)) % 50
    for rank in ranks:
        with rank.span("record_param_comms"), rank.annotation(f"nccl:{name}"):
            rank.wait_stream(stream, COMPUTE)
            rank.call("cudaLaunchKernel")
        starts.append(rank.ready(stream))
    for rank, start in zip(ranks, starts, strict=True):
        stated = {"Collective name": name, "In msg nelems": size // 4, "dtype": "Float"}
        stated |= {"Process Group Name": group, "Process Group Ranks": str(numbers)}
        if name == "send":
            stated |= {"Dst Rank": numbers[1]}
            if rank is ranks[1]:
                stated = stated | {"Collective name": "recv", "Src Rank": numbers[0]}
                del stated["Dst Rank"]
            del stated["Process Group Ranks"]
        elif named:
            rank.groups[group] = (about, numbers)
        kernel = f"ncclDevKernel_{_KERNELS.get(name, 'Generic')}(ncclDevKernelArgsStorage<4096ul>)"
        rank.run(kernel, start, max(starts) + transfer, stream, args=stated if named else None)
        if wait and (name != "send" or rank is ranks[1]):
            rank.wait_stream(COMPUTE, stream)
    return stream


@contextmanager
def together(ranks, span=Rank.step):
    if not ranks:
        yield
        return
    with span(ranks[0]), together(ranks[1:], span):
        yield


def write_job(folder, ranks, skews=None, world_size=None):
    folder.mkdir(parents=True, exist_ok=True)
    for rank in ranks:
        skew = skews[rank.number] if skews else 0
        text = rank.text(world_size or len(ranks), skew)
        (folder / f"rank{rank.number}.json").write_text(text)
    return folder


def repeated(program, steps=4, **options):
    """One rank that runs `program(rank)` in each step."""
    rank = Rank(**options)
    for _ in range(steps):
        with rank.step():
            program(rank)
    return rank


def repeated_on(count, program, steps=4):
    """Some ranks that run `program(ranks)` in each step, and end it with their GPUs drained."""
    ranks = [Rank(number) for number in range(count)]
    for _ in range(steps):
        with together(ranks):
            program(ranks)
            for rank in ranks:
                rank.op(50, "aten::add_")
                rank.sync("cudaEventSynchronize")
    return ranks
