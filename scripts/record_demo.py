"""Records the traces behind `steplens demo`. Needs torch; no GPU.

Four ranks train a small transformer with DDP over gloo. Rank 2 reads its data slowly, so the
others wait for it in the all-reduce.
"""

import argparse
import gzip
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.data import DataLoader, Dataset

RANKS, SLOW_RANK = 4, 2
WARM_UP_STEPS, STEPS = 4, 4
BATCH, LENGTH, WIDTH, VOCABULARY = 4, 64, 128, 512
SLOW_SECONDS_PER_SAMPLE = 0.008
DEMO = Path(__file__).resolve().parents[1] / "src/steplens/cli/demo"


class Tokens(Dataset):
    def __init__(self, delay: float) -> None:
        self.delay = delay

    def __len__(self) -> int:
        return BATCH * (WARM_UP_STEPS + STEPS)

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.delay:
            time.sleep(self.delay)
        return torch.randint(VOCABULARY, (LENGTH + 1,))


def train(rank: int, scratch: str, output: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=RANKS)
    block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
    layers = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), block, nn.Linear(WIDTH, VOCABULARY))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Tokens(SLOW_SECONDS_PER_SAMPLE * (rank == SLOW_RANK)), batch_size=BATCH)
    recorded = Path(scratch, f"rank{rank}.json")
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=1, warmup=WARM_UP_STEPS - 1, active=STEPS, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(recorded)),
        record_shapes=True,
        with_stack=True,
    ) as profiler:
        for tokens in loader:
            logits = model(tokens[:, :-1])
            nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    dist.destroy_process_group()
    text = without_machine_details(recorded.read_text())
    (output / f"rank{rank}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def without_machine_details(trace: str) -> str:
    trace = re.sub(r'"(host_name|traceName)": "[^"]*"', r'"\1": "demo"', trace)
    return re.sub(r'"name": "/[^"(]*/', '"name": "', trace)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=DEMO)
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(train, (temporary, folder), nprocs=RANKS)
