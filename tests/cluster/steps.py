"""Small PyTorch steps, as `Workload.from_torch` takes them."""

from functools import partial

import pytest

from tests.versions import has

torch = pytest.importorskip("torch")
nn = torch.nn
functional = torch.nn.functional


def training(make, *shape, optimizer=torch.optim.AdamW, dtype=torch.float32):
    def build(device):
        model = make().to(device, dtype)
        batch = torch.randn(shape, device=device, dtype=dtype)
        update = optimizer(model.parameters(), lr=1e-3)

        def step():
            result = model(batch)
            (result[0] if isinstance(result, tuple) else result).square().mean().backward()
            update.step()
            update.zero_grad()

        return step

    return build


def running(function):
    """Of a function that makes its own tensors."""
    return lambda device: lambda: function(device)


class Attention(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.into, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, x):
        heads = self.into(self.norm(x)).unflatten(-1, (-1, 16)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, None, 0.1, True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


MLP = training(lambda: nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 8)), 32, 64)


def sharded(device, mesh):
    from torch.distributed.tensor import parallel

    from steplens.core.torch_compat import fully_shard

    def make():
        model = nn.Sequential(*(Attention(4096) for _ in range(3))).bfloat16()
        for block in model:
            plan = {"into": parallel.ColwiseParallel(), "out": parallel.RowwiseParallel()}
            fully_shard(parallel.parallelize_module(block, mesh["tp"], plan), mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"])

    class Built:
        to = staticmethod(lambda *_: make())

    # Before 2.7, `foreach` cannot update parameters that lie on different meshes.
    update = partial(torch.optim.SGD, foreach=None if has("torch", "2.7") else False)
    return training(Built, 2, 4096, 4096, optimizer=update, dtype=torch.bfloat16)(device)
