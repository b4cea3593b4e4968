"""Real models: layouts that change during training, and weights handed to an inference group."""

import copy

import pytest

from steplens.sharding import Layout, Mesh, ShardingError, find_drift, layout_of, relayout
from tests.sharding.processes import on_ranks
from tests.versions import needs

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")

from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor.parallel import (  # noqa: E402
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)

from steplens.core.torch_compat import StridedShard, fully_shard  # noqa: E402


def model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(7, 12), torch.nn.Tanh(), torch.nn.Linear(12, 5), torch.nn.LayerNorm(5)
    return torch.nn.Sequential(*layers)


def train(place, turn, steps=6):
    """Two layers with momentum. `place` lays out the state before each step."""
    generator = torch.manual_seed(1)
    data, first, second = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((12, 7), (7, 12), (12, 5))
    )
    state = {"weights": [first, second], "momenta": [first * 0, second * 0], "data": data}
    history = []
    for step in range(steps):
        state = place(state, step)
        weights = [weight.detach().requires_grad_() for weight in state["weights"]]
        hidden = turn(torch.tanh(state["data"] @ weights[0]), step)
        loss = (turn(hidden @ weights[1], step) ** 2).sum() / 60
        gradients = torch.autograd.grad(loss, weights)
        history.append([loss.detach(), *gradients])
        state["momenta"] = [0.9 * m + g for m, g in zip(state["momenta"], gradients, strict=True)]
        state["weights"] = [
            w.detach() - 0.05 * m for w, m in zip(weights, state["momenta"], strict=True)
        ]
    return history


def check_training(size):
    line, grid = Mesh(f"dp={size}"), Mesh(f"dp=2,tp={size // 2}@{size - 1}-0")
    data_parallel = {"data": Layout("dp,*", line), "*": Layout("*,*", line)}
    tensor_parallel = {
        "data": Layout("dp,*", grid),
        "*.0": Layout("*,tp", grid),
        "*.1": Layout("tp,*", grid),
    }
    sharded = train(
        lambda state, step: relayout(state, data_parallel if step < 3 else tensor_parallel),
        lambda x, step: relayout(x, Layout("*,*", line) if step < 3 else Layout("tp,*", grid)),
    )
    plain = train(lambda state, _: state, lambda x, _: x)
    assert plain[-1][0] < plain[0][0] / 2
    for ours, expected in zip(sharded, plain, strict=True):
        torch.testing.assert_close(
            [t.full_tensor() for t in ours], expected, rtol=1e-12, atol=1e-12
        )


@on_ranks(4)
def test_changing_layout_keeps_the_loss_on_four_ranks(rank):
    check_training(4)


@on_ranks(6)
def test_changing_layout_keeps_the_loss_on_six_ranks(rank):
    check_training(6)


@needs("torch", "2.7", "training with FSDP2 on a CPU")
@on_ranks(6)
def test_fsdp_weights_reach_a_tensor_parallel_model_on_other_ranks(rank):
    trainers, servers = Mesh("fsdp=4"), Mesh("tp=2@4,5")
    trainer_mesh, server_mesh = trainers.to_device_mesh(), servers.to_device_mesh()
    layouts = {
        "0.weight": Layout("tp,*", servers),
        "0.bias": Layout("tp", servers),
        "2.weight": Layout("*,tp", servers),
        "*": servers,
    }
    reference, ours, batch = model(), model(), torch.linspace(-1, 1, 21).reshape(3, 7)
    if rank in trainers:
        fully_shard(ours, mesh=trainer_mesh)
    else:
        parallelize_module(ours, server_mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for _ in range(2):
        for trained in [reference, ours][: 1 + (rank in trainers)]:
            trained(batch)[:, 0].sum().backward()
            # Scale does not matter to it. On gloo, some versions of FSDP2 sum, and do not average.
            torch.optim.Adam(trained.parameters(), lr=0.1, eps=1e-20).step()
        if rank in trainers:
            relayout(ours.state_dict(), layouts, source=trainers)
        else:
            relayout(None, layouts, source=trainers, out=ours.state_dict())
            torch.testing.assert_close(ours(batch), reference(batch))
    state = ours.state_dict() if rank in trainers else None
    halves = relayout(state, layouts, source=trainers, dtype=torch.bfloat16)
    assert halves.keys() == reference.state_dict().keys()
    if rank in servers:
        expected = ours[2].weight.to_local().bfloat16()
        assert torch.equal(halves["2.weight"].to_local(), expected)


@on_ranks(4)
def test_fsdp_over_tensor_parallel_gathers_exactly(rank):
    device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    reference = model()
    ours = copy.deepcopy(reference)
    parallelize_module(ours, device_mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    state = dict(fully_shard(ours, mesh=device_mesh["dp"]).named_parameters())
    if StridedShard is None:
        with pytest.raises(ShardingError, match="does not record where FSDP2 puts the rows"):
            relayout(state, Mesh("t=4"))
        return
    assert str(layout_of(state["0.weight"])) == "tp+dp,*" and find_drift(ours) == []
    for name, whole in relayout(state, Mesh("t=4")).items():
        assert torch.equal(whole.to_local(), reference.state_dict()[name])


@on_ranks(4)
def test_one_rank_scatters_and_gradients_return_to_it(rank):
    first, others = Mesh("x=1"), Mesh("t=3@1-3")
    weight = torch.arange(7.0, requires_grad=True) if rank == 0 else None
    moved = relayout(weight, Layout("t", others), source=first)
    assert moved.to_local().tolist() == [[], [0, 1, 2], [3, 4, 5], [6]][rank]
    moved.backward(2 * moved.detach())
    assert rank or torch.equal(weight.grad, 2 * weight)
