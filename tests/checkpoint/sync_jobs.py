"""Two jobs that share nothing but an address: `trainer` on 3 FSDP ranks, `server` on 2 TP ranks.

    python -m tests.checkpoint.sync_jobs trainer|server|doomed FOLDER

The trainer has a matrix for each projection, and the server fuses them. Each writes to FOLDER what
it had, as PyTorch's own `full_tensor` gives it. `doomed` is a server that dies in a transfer.
"""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Every rank would import it again.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from steplens import checkpoint
from steplens.checkpoint._sync import wire
from steplens.core.torch_compat import fully_shard
from tests.checkpoint import scenarios

WIDTH = 10
HIDDEN = 14
INPUT = torch.linspace(-1, 1, 3 * WIDTH).reshape(3, WIDTH)
# Gate and up rows alternate, so that each rank of the server has both halves of its outputs.
FUSED = checkpoint.TensorMap(
    [
        {
            "from": ["gate.weight", "up.weight"],
            "to": "gate_up.weight",
            "axes": "h w, h w -> (h (1 + 1)) w",
        }
    ],
    keep=["*"],
)


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        x = self.norm(x)
        return self.down(self.gate(x).sigmoid() * self.up(x))


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        both = self.gate_up(self.norm(x))
        return self.down(both[..., ::2].sigmoid() * both[..., 1::2])


def record(model, path, **more):
    whole = {
        name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for name, tensor in model.state_dict().items()
    }
    with torch.no_grad():
        output = model(INPUT) + 0
    torch.save({"weights": whole, "output": output, **more}, f"{path}-rank{dist.get_rank()}.pt")


def train(folder):
    torch.manual_seed(0)
    model = Trained()
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)), reshard_after_forward=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with checkpoint.WeightSender(folder / "address") as sender:
        for _ in range(3):
            model(INPUT).square().mean().backward()
            optimizer.step()
            before = sender.bytes_sent
            version = sender.publish(model)
            sender.wait(timeout=240)
            record(model, folder / f"trainer{version}", sent=sender.bytes_sent - before)
            model.reshard()


def serve(folder, is_doomed):
    model = Served()
    plan = {"gate_up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    receiver = checkpoint.WeightReceiver(folder / "address", FUSED)
    while receiver.version != 3:
        update = receiver.receive(model, timeout=240)
        record(model, folder / f"server{update.version}", received=update.bytes)
        if is_doomed:
            dist.barrier()
            wire.Connection.receive_arrays = die


def die(*_):
    """After a request for weights has gone out, and before its answer is read."""
    os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)


def main(rank, ranks, folder):
    role = sys.argv[1]
    meeting = f"file://{folder}/{role}"
    dist.init_process_group("gloo", meeting, timedelta(seconds=300), world_size=ranks, rank=rank)
    if role == "trainer":
        train(folder)
    else:
        serve(folder, is_doomed=role == "doomed")
    dist.barrier()


if __name__ == "__main__":
    scenarios.fork(main, 3 if sys.argv[1] == "trainer" else 2, Path(sys.argv[2]))
