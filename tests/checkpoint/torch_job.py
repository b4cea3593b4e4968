"""Four gloo ranks save, and three resume. PyTorch is imported once, before the fork."""

import itertools
import json
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch._dynamo  # The first optimizer would import it again in every rank.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as Held
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from steplens.core.torch_compat import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    fully_shard,
)
from steplens.sharding import Layout, Mesh
from tests.checkpoint import scenarios
from tests.versions import has, require

FULL = torch.arange(35.0).reshape(5, 7)
PLACEMENTS = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
STEPS, SAVED_AFTER = 8, 4


def spread(tensor, mesh, placements):
    if has("torch", "2.7"):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    # Before that, it always scatters from rank 0.
    local = tensor.new_empty(0)
    if (coordinate := mesh.get_coordinate()) is not None:
        local = tensor
        for placement, count, index in zip(placements, mesh.shape, coordinate, strict=True):
            if isinstance(placement, Shard):
                empty = local.narrow(placement.dim, 0, 0)
                local = [*local.chunk(count, placement.dim), *[empty] * count][index]
    whole = {"shape": tensor.shape, "stride": tensor.contiguous().stride()}
    return DTensor.from_local(
        local.clone().contiguous(), mesh, placements, run_check=False, **whole
    )


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5)).double()


def train(model, optimizer, steps, rank=0, ranks=1):
    """The same 12 samples a step, however many ranks share them."""
    losses = []
    for step in steps:
        x = torch.randn(12, 7, generator=torch.Generator().manual_seed(step)).double()
        own = x.chunk(ranks)[rank]
        loss = (model(own) - own[:, :5].sin()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        if ranks > 1:
            dist.all_reduce(total)
        losses.append(total.item() / ranks)
    return losses


def fsdp_job(lr):
    require("torch", "2.7", "training with FSDP2 on a CPU")
    model = network()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), lr=lr)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def check_every_layout_that_pytorch_saves(folder, rank, grid):
    state = {f"t{n}": spread(FULL + n, grid, own) for n, own in enumerate(PLACEMENTS)}
    dcp.save(state, checkpoint_id=folder / "theirs")
    opened = checkpoint.open(folder / "theirs")
    assert opened.ranks == 4 and opened.entries["t5"].layout == "2×2"
    for n in range(len(PLACEMENTS)):
        layouts = [(grid, own) for own in PLACEMENTS]
        restored = checkpoint.restore(opened, [f"t{n}"] * len(layouts), input_layouts=layouts)
        for tensor, own in zip(restored, PLACEMENTS, strict=True):
            assert tensor.placements == own and tensor.shape == FULL.shape
            assert torch.equal(tensor.to_local(), spread(FULL + n, grid, own).to_local())


def check_restore_on_other_meshes(folder, rank, grid):
    permuted, pair = Mesh("x=4", [3, 1, 0, 2]), Mesh("x=2", [1, 3])
    layouts = [Layout("x,*", permuted), Layout("*,x", pair).to_string()]
    a, b = checkpoint.restore(
        folder / "theirs", ["t0", "t0"], ["", "5 7 1,3:-"], [[5, 7], [3, 7]], layouts, ["fp32"] * 2
    )
    assert isinstance(a, DTensor)
    assert torch.equal(
        a.to_local(), FULL[{3: slice(2), 1: slice(2, 4), 0: slice(4, 5), 2: slice(0)}[rank]]
    )
    expected = {1: FULL[1:4, :4], 3: FULL[1:4, 4:]}.get(rank, torch.empty(0))
    assert torch.equal(b.to_local(), expected)


def check_each_rank_reads_only_its_slice(folder, rank, grid):
    line, large = (
        init_device_mesh("cpu", (4,)),
        torch.rand(64, 8192, generator=torch.manual_seed(1)),
    )
    dcp.save({"w": spread(large, line, [Shard(0)])}, checkpoint_id=folder / "large")
    opened = checkpoint.open(folder / "large")
    (tensor,) = checkpoint.restore(opened, ["w"], input_layouts=[(line, [Shard(1)])])
    assert torch.equal(tensor.to_local(), large.chunk(4, 1)[rank])
    assert opened.bytes_read < 1.05 * large.nbytes / 4


def check_what_we_save_loads_in_pytorch(folder, rank, grid):
    state = {f"t{n}": spread(FULL + n, grid, own) for n, own in enumerate(PLACEMENTS)}
    state |= {"plain": FULL.t(), "pair": spread(FULL, DeviceMesh("cpu", [1, 3]), [Shard(0)])}
    written = checkpoint.save(folder / "ours", {"a": state, "step": 7, "betas": (0.9, 0.99)})
    assert written >= (folder / "ours" / f"__{rank}_0.distcp").stat().st_size > 0

    blank = {f"t{n}": spread(FULL * 0, grid, [Shard(1), Shard(0)]) for n in range(len(PLACEMENTS))}
    blank |= {"plain": torch.zeros(7, 5), "pair": torch.zeros(5, 7)}
    dcp.load(loaded := {"a": blank, "step": 0, "betas": ()}, checkpoint_id=folder / "ours")
    assert (loaded["step"], loaded["betas"]) == (7, (0.9, 0.99))
    assert torch.equal(blank["plain"], FULL.t()) and torch.equal(blank["pair"], FULL)
    for n in range(len(PLACEMENTS)):
        assert torch.equal(blank[f"t{n}"].full_tensor(), FULL + n)
    # Each replicated piece is there once.
    stored = dcp.FileSystemReader(folder / "ours").read_metadata().state_dict_metadata
    for name in blank:
        assert sum(chunk.sizes.numel() for chunk in stored[f"a.{name}"].chunks) == FULL.numel()


def check_pytorchs_other_writers(folder, rank, grid):
    require("torch", "2.9", "an index for each rank")
    state = {"w": spread(FULL, grid, [Shard(0), Replicate()]), "b": FULL[0].clone()}
    dcp.save(state, checkpoint_id=folder / "alone", use_collectives=False)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hub"), save_distributed=True)
    dcp.save(state, storage_writer=writer)
    dist.barrier()
    for path in (folder / "alone", *{p.parent for p in (folder / "hub").rglob("*.safetensors")}):
        assert np.array_equal(checkpoint.open(path).read("w"), FULL), path
        assert checkpoint.verify(path).ok


def check_fsdp_over_tensor_parallelism(folder, rank, grid):
    require("torch", "2.8", "uneven FSDP2 over tensor parallelism")
    model, reference = network(), network().state_dict()
    parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=grid["dp"])
    checkpoint.save(folder / "2d", model)
    for name, tensor in reference.items():
        assert np.array_equal(checkpoint.open(folder / "2d").read(name), tensor)
    shards = [parameter.to_local().clone() for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.detach().zero_()
    checkpoint.load(folder / "2d", model)
    # Before 2.10, `full_tensor` misplaces uneven strided shards.
    if has("torch", "2.10"):
        assert all(torch.equal(p.full_tensor(), reference[n]) for n, p in model.named_parameters())
    assert all(map(torch.equal, (p.to_local() for p in model.parameters()), shards))


def check_sharded_tensors(folder, rank, grid):
    def sharded(full):
        place = ShardMetadata([0, 2 * rank], list(full.chunk(4, 1)[rank].shape), f"rank:{rank}/cpu")
        return init_from_local_shards([Held(full.chunk(4, 1)[rank].clone(), place)], 5, 7)

    checkpoint.save(folder / "old", {"w": sharded(FULL)})
    assert np.array_equal(checkpoint.open(folder / "old").read("w"), FULL)
    loaded = checkpoint.load(folder / "old", {"w": sharded(FULL * 0)})
    assert torch.equal(loaded["w"].local_tensor(), FULL.chunk(4, 1)[rank])


def check_state_that_differs_is_kept_for_each_rank(folder, rank, grid):
    rng = torch.manual_seed(rank).get_state()
    checkpoint.save(folder / "loader", {"w": FULL, "loader": {"at": 10 * rank, "of": 99}, "g": rng})
    blank = {"loader": {"at": None, "of": None}, "g": torch.zeros_like(rng)}
    checkpoint.load(folder / "loader", blank)
    assert blank["loader"] == {"at": 10 * rank, "of": 99} and torch.equal(blank["g"], rng)


def check_plain_floats_that_differ_come_back_to_each_rank(folder, rank, grid):
    def state(value):
        return {"small": torch.tensor([value]), "large": torch.full((300, 300), value), "w": FULL}

    checkpoint.save(folder / "floats", state(float(rank)))
    names = ["floats"]
    if has("torch", "2.9"):
        names.append("their-floats")
        dcp.save(state(float(rank)), checkpoint_id=folder / names[1], use_collectives=False)
    dist.barrier()
    for name in names:
        loaded = checkpoint.load(folder / name, state(-1.0) | {"w": FULL * 0})
        assert loaded["small"] == rank and loaded["large"].eq(rank).all()
        entries = checkpoint.open(folder / name).entries
        assert entries["large.rank3"].per_rank and not entries["w"].per_rank
        with pytest.raises(CheckpointError, match="cannot move to 2"):
            checkpoint.convert(folder / name, folder / "never", "dcp", ranks=2, dry_run=True)


def check_a_store_takes_every_ranks_file(folder, rank, grid):
    for scale in (1, 2):
        state = {"w": spread(FULL * scale, grid, [Shard(0), Shard(1)])}
        checkpoint.save(f"local://{folder}/store", state, overwrite=True)
    assert torch.equal(checkpoint.load(folder / "store", {"w": FULL * 0})["w"], FULL * 2)


def check_each_ranks_own_index_keeps_its_own_state(folder, rank, grid):
    require("torch", "2.9", "an index for each rank")

    def blank():
        return {"at": None, "seen": None, "g": torch.zeros(5056, dtype=torch.uint8)}

    path, rng = folder / "own", torch.manual_seed(rank).get_state()
    seen = set(range(0, 9, 8) if rank else range(8, -1, -8))
    state = {"at": 10 * rank, "seen": seen, "g": rng, "ids": torch.arange(3), "w": FULL}
    dcp.save(state | {f"stage{rank}": FULL}, checkpoint_id=path, use_collectives=False)
    dist.barrier()
    ours = checkpoint.load(path, blank())
    assert (ours["at"], ours["seen"]) == (10 * rank, {0, 8}) and torch.equal(ours["g"], rng)
    own = {f"{name}{n}" for name in ("at.rank", "g.rank", "stage") for n in range(4)}
    assert set(checkpoint.open(path)) == {"seen", "ids", "w", *own} and checkpoint.verify(path).ok
    dist.barrier()
    if rank == 0:
        (path / "__3.metadata").unlink()
        (problem,) = checkpoint.verify(path).problems
        assert problem.message.endswith("__3.metadata is missing")
        assert "lacks __3.metadata" in checkpoint.open(path).notes[0].message
        (path / "__1_0.distcp").unlink()
        assert checkpoint.open(path).read("at.rank2") == 20
        with pytest.raises(CheckpointError, match=r"__1_0\.distcp is missing"):
            checkpoint.open(path).read("at.rank1")


def check_equal_sets_and_ranks_own_keys(folder, rank, grid):
    # Equal sets whose members are pickled in different orders.
    state = {
        "seen": set(range(0, 9, 8) if rank else range(8, -1, -8)),
        "loader": {f"rank{rank // 2}": rank // 2},
    }
    checkpoint.save(folder / "keys", state)
    assert set(checkpoint.open(folder / "keys")) == {"seen", "loader.rank0", "loader.rank1"}
    blank = {"seen": None, "loader": {f"rank{rank // 2}": None}}
    assert checkpoint.load(folder / "keys", blank) == state


def check_a_failure_is_raised_on_every_rank(folder, rank, grid):
    line = init_device_mesh("cpu", (4,))
    for state, path, words in (
        ({"w": FULL, "odd": Path() if rank == 2 else 1}, "bad", "'odd': a PosixPath"),
        ({"w": FULL}, f"bad{rank}", "give all one path"),
        ({"w": spread(FULL[: 4 + rank % 2], line, [Shard(0)])}, "bad", "disagree about the shape"),
        ({"w": spread(FULL, line, [Shard(1)])} if rank else {}, "bad", "do not add up"),
        ({"w": DTensor.from_local(FULL, line, [Partial()])}, "bad", "partial sums"),
        ({"w": FULL}, "loader", "exists"),
    ):
        with pytest.raises(CheckpointError, match=words):
            checkpoint.save(folder / path, state)
    assert not list(folder.glob("bad*"))


def check_with_nccl_alone_the_ranks_talk_through_their_own_gpus(folder, rank, grid):
    own = torch.device("cuda", rank)
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(dist.ProcessGroup, "bound_device_id", own),
        mock.patch.object(torch.cuda, "device") as made_current,
        mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather,
    ):
        checkpoint.save(folder / "nccl", {"w": FULL})
    assert made_current.call_args_list == [mock.call(own)] * gather.call_count != []


def check_a_group_saves_without_the_other_ranks(folder, rank, grid):
    pair = dist.new_group([1, 3])
    with nullcontext() if rank % 2 else pytest.raises(CheckpointError, match="not in `group`"):
        checkpoint.save(folder / "pair", {"w": FULL}, group=pair)
        assert checkpoint.open(folder / "pair").ranks == 2


def check_fsdp_saves_on_four(folder, rank, grid):
    model, optimizer = fsdp_job(lr=0.05)
    losses = train(model, optimizer, range(SAVED_AFTER), rank, 4)
    checkpoint.save(folder / "job", state_of(model, optimizer))
    dcp.save(state_of(model, optimizer), checkpoint_id=folder / "their-job")
    losses += train(model, optimizer, range(SAVED_AFTER, STEPS), rank, 4)
    if rank == 0:
        (folder / "unbroken.json").write_text(json.dumps(losses))
        assert checkpoint.diff(folder / "job", folder / "their-job").same
        checkpoint.convert(folder / "their-job", folder / "by-way-of", "safetensors")
        checkpoint.convert(folder / "by-way-of", folder / "converted", "dcp", ranks=3)


def check_fsdp_resumes_on_three(folder, rank):
    require("torch", "2.7", "training with FSDP2 on a CPU")
    unbroken = json.loads((folder / "unbroken.json").read_text())
    model = network()
    unsharded = train(model, torch.optim.Adam(model.parameters(), lr=0.05), range(STEPS))
    assert unbroken == pytest.approx(unsharded, rel=1e-12)
    for load in (
        lambda state: checkpoint.load(folder / "job", state),
        lambda state: checkpoint.load(folder / "their-job", state),
        lambda state: dcp.load(state, checkpoint_id=folder / "converted"),
    ):
        model, optimizer = fsdp_job(lr=1.0)
        load(state := state_of(model, optimizer))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        losses = train(model, optimizer, range(SAVED_AFTER, STEPS), rank, 3)
        assert losses == pytest.approx(unbroken[SAVED_AFTER:], rel=1e-12)


def check_loader_state_needs_a_choice_on_three(folder, rank):
    blank = {"w": FULL * 0, "loader": {"at": -1}}
    with pytest.raises(CheckpointError, match=r"4 ranks cannot move to 3: loader.at.rank\*"):
        checkpoint.load(folder / "loader", blank)
    assert not blank["w"].any()
    checkpoint.load(folder / "loader", blank, rank_state="drop")
    assert blank["loader"]["at"] == -1 and torch.equal(blank["w"], FULL)
    assert checkpoint.load(folder / "loader", blank, rank_state="keep")["loader"]["at"] == 10 * rank


def main(rank, ranks, folder):
    meeting, patience = f"file://{folder}/meeting{ranks}", timedelta(seconds=120)
    dist.init_process_group("gloo", meeting, patience, world_size=ranks, rank=rank)
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    checks = [check for check in checks if check.__name__.endswith("three") == (ranks == 3)]
    grid = [init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))] if ranks == 4 else []
    scenarios.run(checks, folder, f"{ranks}-{rank}", rank, *grid)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    for count in (4, 3):
        scenarios.fork(main, count, Path(sys.argv[1]))
