"""A small transformer with one thing changed, recorded in a process of its own.

    python benchmarks/transformer.py VARIANT FOLDER

It writes the trace into the folder, and prints the mean step in seconds with the profiler off.
It uses the GPU if there is one, and a much smaller model if not.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from steplens.record import Recorder

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
VOCABULARY, WARM_UP, TIMED = 4096 if ON_GPU else 256, 8, 40


@dataclass(frozen=True)
class Job:
    batch: int = 16 if ON_GPU else 4
    length: int = 1024 if ON_GPU else 64
    width: int = 1024 if ON_GPU else 128
    layers: int = 4 if ON_GPU else 2
    bf16: bool = ON_GPU
    tf32: bool = True
    math_attention: bool = False
    fused_optimizer: bool = True
    recomputed: bool = False
    compiled: bool = False
    graphed: bool = False
    reads_scalars: bool = False
    fills: int = 0
    side_stream: bool = False
    load_seconds: float = 0.0
    copied_megabytes: int = 0
    pinned: bool = False


BASE = Job()
TINY = Job(batch=2, length=64, width=128)
VARIANTS = {
    "base": BASE,
    "math_attention": replace(BASE, math_attention=True),
    "many_fills": replace(BASE, fills=200),
    "few_fills": replace(BASE, fills=20),
    "larger_batch": replace(BASE, batch=BASE.batch * 3 // 2),
    "deeper": replace(BASE, layers=BASE.layers + 1),
    "unfused_optimizer": replace(BASE, fused_optimizer=False),
    "recomputed": replace(BASE, recomputed=True),
    "compiled": replace(BASE, compiled=True),
    "reads_scalars": replace(BASE, reads_scalars=True),
    "slow_loader": replace(BASE, load_seconds=0.04),
    "hidden_loader": replace(BASE, load_seconds=0.002),
    "side_stream": replace(BASE, side_stream=True),
    "pageable_copy": replace(BASE, copied_megabytes=128),
    "pinned_copy": replace(BASE, copied_megabytes=128, pinned=True),
    "tf32": replace(BASE, bf16=False),
    "fp32": replace(BASE, bf16=False, tf32=False),
    "tiny": TINY,
    "tiny_graphed": replace(TINY, graphed=True),
}


class Attention(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.is_math = job.math_attention
        self.project, self.out = (
            nn.Linear(job.width, 3 * job.width),
            nn.Linear(job.width, job.width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(SDPBackend.MATH) if self.is_math else nullcontext():
            mixed = nn.functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        width = job.width
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(job))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.embed, self.head = (
            nn.Embedding(VOCABULARY, job.width),
            nn.Linear(job.width, VOCABULARY),
        )
        self.blocks = nn.ModuleList(Block(job) for _ in range(job.layers))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.job.recomputed else block(x)
            if self.job.reads_scalars and x[0, 0, 0].isnan().item():
                raise FloatingPointError
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Storage(Dataset):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> int:
        if self.seconds:
            time.sleep(self.seconds)
        return index


def trainer(job: Job) -> Callable[[], None]:
    torch.set_float32_matmul_precision("high" if job.tf32 and ON_GPU else "highest")
    model = Transformer(job).to(DEVICE)
    forward = torch.compile(model) if job.compiled else model
    how = {"fused": True, "capturable": job.graphed} if job.fused_optimizer else {"foreach": False}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, **how)
    tokens = torch.randint(VOCABULARY, (job.batch, job.length), device=DEVICE)

    def train() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=job.bf16, cache_enabled=False):
            loss = forward(tokens)
        loss.backward()
        optimizer.step()

    return graphed(train) if job.graphed else train


def graphed(train: Callable[[], None]) -> Callable[[], None]:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            train()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train()
    return graph.replay


def stepper(job: Job) -> Callable[[], None]:
    train, batches = trainer(job), iter(DataLoader(Storage(job.load_seconds)))
    scratch = torch.empty(2**25 if ON_GPU else 2**18, device=DEVICE)
    copied = torch.ones(job.copied_megabytes << 18, pin_memory=job.pinned)
    side = torch.cuda.Stream() if job.side_stream or job.pinned else None

    def step() -> None:
        next(batches)
        with torch.cuda.stream(side) if side else nullcontext():
            if job.copied_megabytes:
                copied.to(DEVICE, non_blocking=job.pinned)
            if job.side_stream:
                torch.cuda._sleep(5_000_000)
        for _ in range(job.fills):
            scratch.fill_(1)
        train()

    return step


def mean_seconds(step: Callable[[], None], count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        step()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--stacks", action="store_true")
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    job = VARIANTS[options.variant]
    step = stepper(job)
    mean_seconds(step, WARM_UP)
    print(mean_seconds(step, TIMED))
    how = {"steps": options.steps, "stacks": options.stacks, "memory": options.memory}
    with Recorder(options.folder, **how) as recorder:
        for _ in range(options.steps + WARM_UP):
            step()
            if job.graphed:
                recorder.step()


if __name__ == "__main__":
    main()
