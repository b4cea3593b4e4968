"""Saves tiny sharded models with a file for each rank, as verl does, and keeps them for tests.

    python scripts/make_rank_file_fixtures.py [OUTPUT]

The archive is named after the version of PyTorch, whose pickles change. Its `expected.json` has the
weights and moments of the same model, trained without sharding.
"""

import json
import os
import random
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._dynamo  # Every rank would import it again.
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from steplens.core import torch_compat
from steplens.core.versions import parse_version

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "checkpoint" / "rank_files"
RANKS = 4
VERSION = parse_version(torch.__version__)[:2]
# Before this, FSDP2 over tensor parallelism needed sizes that divide.
WIDTH = 10 if VERSION >= (2, 8) else 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(3, WIDTH)
        self.down = nn.Linear(WIDTH, 3, bias=False)


class Model(nn.Module):
    """Uneven on four ranks, with a buffer and a tied head."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(5, 3)
        self.layers = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(3)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("gain", torch.tensor([0.5, 1.0, 2.0]))


def fsdp2(model: Model, mesh: Any) -> nn.Module:
    for module in (*model.layers, model):
        torch_compat.fully_shard(module, mesh=mesh)
    return model


def fsdp2_over_tp(model: Model) -> nn.Module:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
    for layer in model.layers:
        parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fsdp2(model, mesh["fsdp"])


def fsdp1(model: Model, **options: Any) -> nn.Module:
    policy = fsdp.wrap.ModuleWrapPolicy([Block])
    wrapped = fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )
    fsdp.FullyShardedDataParallel.set_state_dict_type(
        wrapped, fsdp.StateDictType.SHARDED_STATE_DICT
    )
    return wrapped


def line() -> Any:
    return init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",))


def grid() -> Any:
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))


JOBS = {
    "fsdp2": lambda model: fsdp2(model, line()),
    "hsdp2": lambda model: fsdp2(model, grid()),
    "fsdp2-tp": fsdp2_over_tp,
    "fsdp1": lambda model: fsdp1(model, device_mesh=line()),
    "hsdp1": lambda model: fsdp1(
        model, device_mesh=grid(), sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD
    ),
    "fsdp1-no-mesh": fsdp1,
    "fsdp1-orig-params": lambda model: fsdp1(model, use_orig_params=True),
}


def train(model: nn.Module) -> torch.optim.Optimizer:
    """One step whose gradients are the weights, which is the same however they are sharded."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return optimizer


def save_job(name: str, root: Path) -> None:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = JOBS[name](Model())
    optimizer = train(model)
    random.seed(rank)
    rng = {"numpy": np.random.RandomState(0).get_state(), "random": random.random()}
    extra = {"lr_scheduler": {"last_epoch": 1}, "rng": rng}
    (root / name).mkdir(exist_ok=True)
    states = {"model": model.state_dict(), "optim": optimizer.state_dict(), "extra_state": extra}
    for kind, state in states.items():
        torch.save(state, root / name / f"{kind}_world_size_{RANKS}_rank_{rank}.pt")


def save_strided(root: Path) -> None:
    """A shard of several separate ranges, which only DTensor's own operations make."""
    placements = [torch_compat.StridedShard(1, split_factor=3)]
    whole = torch.arange(48.0).reshape(2, 24)
    tensor = torch_compat.distribute_tensor(whole, line(), placements)
    (root / "strided").mkdir(exist_ok=True)
    torch.save({"w": tensor}, root / "strided" / f"state-rank{dist.get_rank():02}.pth")


def run(rank: int, root: Path) -> None:
    dist.init_process_group("gloo", f"file://{root}/.store", rank=rank, world_size=RANKS)
    for name in JOBS:
        try:
            save_job(name, root)
        except Exception as error:  # Older versions cannot run some of them on a CPU.
            print(f"{name}: {error!r:.200}\n" if rank == 0 else "", end="", flush=True)
    if VERSION >= (2, 10):
        save_strided(root)
    dist.barrier()
    os._exit(0)


def expected() -> dict[str, Any]:
    torch.manual_seed(0)
    optimizer = train(model := Model())
    whole = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        for key in ("exp_avg", "exp_avg_sq"):
            whole[f"optimizer.state.{name}.{key}"] = optimizer.state[parameter][key]
    return {name: tensor.tolist() for name, tensor in whole.items()}


def main() -> None:
    warnings.simplefilter("ignore")
    output = Path(sys.argv[1]) if sys.argv[1:] else FIXTURES
    output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        torch.multiprocessing.start_processes(run, (root,), RANKS, start_method="fork")
        (root / "expected.json").write_text(json.dumps(expected()))
        with tarfile.open(output / "torch-{}.{}.tar.xz".format(*VERSION), "w:xz") as archive:
            for path in sorted(filter(Path.is_file, root.rglob("[!.]*"))):
                member = tarfile.TarInfo(str(path.relative_to(root)))
                member.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(member, file)


if __name__ == "__main__":
    main()
