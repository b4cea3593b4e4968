"""Steps as people write them for a GPU."""

from collections import Counter

import pytest

from steplens import SteplensError
from steplens.cluster import Cluster, Workload
from tests.cluster.steps import nn, running, torch

WEIGHTS = 2 * 4 * 32 * 32


def captured(finish, autocast=None):
    def build(device):
        model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(2))).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler()

        def step():
            with autocast() if autocast else torch.enable_grad():
                loss = model(torch.ones(512, 32)).square().mean()
            finish(loss, model, optimizer, scaler)
            optimizer.zero_grad()

        return step

    return Workload.from_torch(build)


def scaled(loss, model, optimizer, scaler):
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


def guarded(is_sound):
    def finish(loss, model, optimizer, scaler):
        loss.backward()
        if is_sound(loss):
            optimizer.step()

    return finish


@pytest.mark.parametrize(
    "finish",
    [
        scaled,
        guarded(torch.isfinite),
        guarded(lambda loss: not (~loss.isfinite()).any()),
        guarded(lambda loss: ~loss.isnan()),
        guarded(lambda loss: f"{loss:.2f}" and loss.detach().cpu().numpy() < 2),
    ],
)
def test_a_check_for_overflow_does_not_skip_the_update(finish):
    workload = captured(finish)
    sizes = Counter()
    for tensor in workload.tensors:
        sizes[tensor.role] += tensor.bytes * bool(tensor.shape)
    assert (sizes["weights"], sizes["gradient"]) == (WEIGHTS, WEIGHTS)
    assert sizes["optimizer_state"] == 2 * WEIGHTS
    phases = [op.phase for op in workload.ops if op.kind != "view"]
    assert "forward" not in phases[phases.index("backward") :] and "optimizer" in phases


def test_an_update_that_is_skipped_is_noted():
    assert "no_update" in {note.kind for note in captured(guarded(lambda loss: loss < 9)).notes}


@pytest.mark.parametrize(
    ("autocast", "dtype"),
    [
        (lambda: torch.autocast("cuda"), "c10::Half"),
        (lambda: torch.autocast(device_type="cuda", dtype=torch.bfloat16), "c10::BFloat16"),
        (lambda: torch.autocast("cuda", enabled=False), "float"),
    ],
)
def test_autocast_for_cuda_applies(autocast, dtype):
    ops = captured(scaled, autocast).ops
    assert {op.dtypes[0] for op in ops if op.kind == "matmul"} == {dtype}
    assert torch.autocast("cpu").fast_dtype == torch.bfloat16


def test_a_compiled_model_is_said_to_be_eager():
    def build(device):
        model = torch.compile(nn.Linear(4, 4), disable=True)
        return lambda: model(torch.ones(4))

    assert [note.kind for note in Workload.from_torch(build).notes] == ["not_compiled"]


def test_the_host_waits_at_a_synchronize():
    def step(device):
        square = torch.ones(8192, 8192)
        square @ square
        torch.cuda.synchronize()
        return [square[0] for _ in range(100)], square[0] + 1

    costs = Cluster("h100").measure_costs(Workload.from_torch(running(step)))
    product = next(op for op in costs.ops if op.kind == "matmul")
    assert costs.ops[-1].start_ns >= product.start_ns + product.time_ns + 100 * 2000


def test_what_cannot_work_is_refused_and_pytorch_is_restored():
    before = torch.cuda.synchronize, torch.autocast.__init__, torch.amp.GradScaler.__init__
    for build, words in [
        (lambda _: nn.Linear(4, 4).cuda(), "device that `build` is given"),
        (running(lambda _: torch.ones(4).to("cuda")), "device that `build` is given"),
        (running(lambda _: torch.ones(4).pin_memory()), "calls CUDA itself"),
        (running(lambda _: torch.ones(4).numpy()), "into NumPy"),
        (lambda: None, r"def build\(device\)"),
        (nn.Linear(4, 4), "build is a Linear"),
    ]:
        with pytest.raises(SteplensError, match=words):
            Cluster("h100").measure_costs(Workload.from_torch(build))
    assert before == (
        torch.cuda.synchronize,
        torch.autocast.__init__,
        torch.amp.GradScaler.__init__,
    )
