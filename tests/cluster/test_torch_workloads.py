from collections import Counter

import pytest

from steplens import SteplensError
from steplens.cluster import Cluster, Device, Workload
from tests.cluster import steps
from tests.cluster.steps import MLP, Attention, nn, running, torch, training
from tests.readers.test_conformance import assert_sound, run_every_command
from tests.versions import has

CPU = Device("C", 20, fp32_tflops=0.1, family="cpu")
has_gpu = torch.cuda.is_available()


def names(workload):
    return Counter(op.name.partition("#")[0].removeprefix("aten::") for op in workload.ops)


def convolutions():
    first = nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*first, nn.Conv2d(32, 32, 3, 2, 1))


@pytest.mark.parametrize(
    ("build", "tolerance"),
    [
        (MLP, 0.001),
        (training(convolutions, 8, 16, 24, 24), 0.03),
        (training(lambda: nn.LSTM(48, 64, 2), 24, 16, 48, optimizer=torch.optim.SGD), 0.03),
    ],
)
def test_the_simulated_peak_is_the_allocators(build, tolerance):
    workload = Workload.from_torch(build, device="cpu")
    real, virtual = (Cluster(on).peak_memory_usage(workload)["cpu:0"] for on in (None, CPU))
    if any(note.kind == "lstm_workspace" for note in workload.notes):
        assert virtual.peak_bytes < 0.9 * real.peak_bytes and not has("torch", "2.13")
    else:
        assert virtual.peak_bytes == pytest.approx(real.peak_bytes, rel=tolerance)


def test_ops_have_pytorchs_flops_and_tensors_their_roles():
    from torch.utils.flop_counter import FlopCounterMode

    workload = Workload.from_torch(MLP)
    step = MLP("cpu")
    with FlopCounterMode(display=False) as counter:
        step()
    assert sum(op.flops or 0 for op in workload.ops) == counter.get_total_flops()
    assert list(dict.fromkeys(op.phase for op in workload.ops if op.kind != "view")) == [
        *("forward", "backward", "optimizer")
    ]
    lasting = Counter()
    for tensor in workload.tensors:
        lasting[tensor.role] += tensor.bytes * (tensor.made_by is None)
    weights = 4 * (65 * 96 + 97 * 8)
    assert +lasting == {"weights": weights, "optimizer_state": 2 * weights + 16, "input": 8192}
    for at, op in enumerate(workload.ops):
        assert all(other < at for other in op.after)
        for tensor in (workload.tensors[each] for each in (*op.reads, *op.writes)):
            assert (tensor.made_by or 0) <= at <= (tensor.freed_after or len(workload.ops))


def test_what_a_gpu_fuses_stays_fused():
    build = training(Attention, 2, 128, 64, dtype=torch.bfloat16)
    on_gpu, on_cpu = (names(Workload.from_torch(build, device=each)) for each in ("gpu", "cpu"))
    fused = ["_scaled_dot_product_flash_attention"]
    if has("torch", "2.9"):
        fused.append("_fused_rms_norm")
    assert all(on_gpu[name] == on_gpu[f"{name}_backward"] == 1 for name in fused)
    assert on_gpu["_foreach_addcdiv_"] == 1 and not on_gpu["bmm"]
    # With dropout a CPU writes the scores out. The substitutes have gone again.
    assert on_cpu["bmm"] == 6 and on_cpu["addcdiv_"] == 3
    wide = names(Workload.from_torch(training(Attention, 2, 128, 64)))
    assert wide["_scaled_dot_product_efficient_attention_backward"] == 1


def test_recomputation_and_inference_keep_attention_fused():
    from torch.utils.checkpoint import checkpoint

    def build(device):
        layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).bfloat16()
        batch = torch.randn(2, 16, 32).bfloat16()

        def step():
            checkpoint(layer.train(), batch, use_reentrant=False).sum().backward()
            with torch.inference_mode():
                layer.eval()(batch)

        return step

    assert names(Workload.from_torch(build))["_scaled_dot_product_flash_attention"] == 3


def test_fsdp2_with_tensor_parallelism(cli, tmp_path):
    workload = Workload.from_torch(steps.sharded, mesh={"dp": 8, "tp": 2})
    calls = Counter((op.collective, op.group, op.bytes) for op in workload.ops if op.collective)
    layer = 2 * (4096 * 4096 + 4096)
    replicas = tuple(range(0, 16, 2))
    assert calls == {
        ("all_gather", replicas, layer): 6,
        ("reduce_scatter", replicas, layer): 3,
        ("all_reduce", (0, 1), 2 * 2 * 4096 * 4096): 6,
    }
    assert not torch.distributed.is_initialized()
    with pytest.raises(SteplensError, match="needs 16 devices"):
        Cluster("8xh100").measure_costs(workload)
    with pytest.raises(SteplensError, match="torchrun"):
        Cluster().measure_costs(workload)

    cluster = Cluster("16xh100")
    costs = cluster.measure_costs(workload)
    peaks = cluster.peak_memory_usage(workload)
    assert costs.low_ns < costs.run_time_ns < costs.high_ns
    assert costs.run.steps()["duration_ns"].item() == costs.run_time_ns
    assert costs.run.memory()["peak_bytes"].item() == peaks["gpu:15"].peak_bytes
    exposed = dict(costs.run.comm().select("operation", "exposed_share").rows())
    assert exposed["all_reduce"] == 1 and exposed["all_gather"] < 0.5
    assert_sound(costs.run)
    run_every_command(cli, costs.run.export(tmp_path / "saved"), tmp_path, styles=())


@pytest.mark.parametrize("is_async", [False, True])
def test_only_an_asynchronous_collective_overlaps_what_follows(is_async):
    def build(device, mesh):
        gradient, square = torch.ones(2**26), torch.ones(4096, 4096)
        return lambda: (torch.distributed.all_reduce(gradient, async_op=is_async), square @ square)

    costs = Cluster("2xh100").measure_costs(Workload.from_torch(build, mesh={"dp": 2}))
    reduce, product = (op for op in costs.ops if op.time_ns)
    assert (product.start_ns < reduce.start_ns + reduce.time_ns) == is_async


def test_an_op_without_a_model_is_bounded_and_noted_once():
    def step(device):
        square = torch.ones(256, 256)
        return [torch.linalg.svdvals(square @ square) for _ in range(3)]

    costs = Cluster(CPU).measure_costs(Workload.from_torch(running(step)))
    bounded = [op for op in costs.ops if not op.modelled]
    assert [op.time_ns for op in bounded] == [round(op.bytes / 20) for op in bounded]
    known = 1 - sum(op.time_ns for op in bounded) / sum(op.time_ns for op in costs.ops)
    assert costs.modelled_share == pytest.approx(known, abs=1e-4) and known < 1
    assert [(n.kind, n.count) for n in costs.notes] == [("modelled", 1), ("partly_modelled", 3)]


def test_what_depends_on_data_is_assumed_and_said():
    def step(device):
        values = torch.rand(100)
        return values[values > 0.5].sum().item()

    workload = Workload.from_torch(running(step))
    assert {note.kind for note in workload.notes} == {"shapes_bounded", "values_assumed"}
    assert [op.shapes[0] for op in workload.ops if op.kind == "reduction"] == [(100,)]
    assert workload.ops[-1].kind == "sync"


def test_a_step_that_cannot_be_captured_is_refused_and_nothing_is_changed():
    outside = nn.Linear(4, 4)
    state = torch.get_rng_state()
    for step, words in [
        (lambda _: outside(torch.ones(4)).sum().backward(), "make the model inside"),
        (lambda _: torch.rand(9).unique(), "depends on data"),
    ]:
        with pytest.raises(SteplensError, match=words):
            Cluster("h100").measure_costs(Workload.from_torch(running(step)))
    assert outside.weight.grad is None and torch.equal(state, torch.get_rng_state())
    assert Attention()(torch.ones(1, 4, 64)).isfinite().all()


def test_a_model_made_on_the_meta_device_counts_once():
    def build(device):
        layer = nn.Linear(64, 64, bias=False, device="meta").to_empty(device=device)
        return lambda: layer(torch.ones(3, 64))

    lasting = [each for each in Workload.from_torch(build).tensors if each.made_by is None]
    assert [(each.role, each.bytes) for each in lasting] == [("weights", 4 * 64 * 64)]


def test_ddp_is_refused_with_what_to_do():
    def build(device, mesh):
        return nn.parallel.DistributedDataParallel(nn.Linear(4, 4), device_mesh=mesh)

    with pytest.raises(SteplensError, match="use fully_shard"):
        Cluster("h100").measure_costs(Workload.from_torch(build, mesh={"dp": 2}))
    assert not torch.distributed.is_initialized()


def test_a_real_cluster_warms_up_and_repeats():
    calls = []
    Cluster().measure_costs(Workload.from_torch(running(calls.append)), warmup=2, repeats=5)
    assert len(calls) == 7


@pytest.mark.skipif(has_gpu, reason="needs a machine without a GPU")
def test_soft_placement_falls_back_to_the_cpu():
    workload = Workload.from_torch(MLP, device="gpu")
    for devices in (None, CPU):
        costs = Cluster(devices).measure_costs(workload, repeats=1)
        assert (costs.device, costs.notes[0].kind) == ("cpu:0", "soft_placement")
        with pytest.raises(SteplensError, match="allow soft placement"):
            Cluster(devices, allow_soft_placement=False).measure_costs(workload)


def test_a_precision_that_the_device_lacks():
    workload = Workload.from_torch(
        running(lambda _: torch.ones(8, 8).half() @ torch.ones(8, 8).half())
    )
    assert list(Cluster(CPU).supported_devices(workload).values())[-1] == ()
    assert "priced in fp32" in Cluster(CPU).measure_costs(workload).notes[0].message
    with pytest.raises(SteplensError, match="fp16_tflops"):
        Cluster(CPU, allow_soft_placement=False).measure_costs(workload)


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu, reason="needs a GPU")
def test_on_a_gpu():
    from steplens.cluster import calibrate

    workload = Workload.from_torch(
        training(lambda: Attention(1024), 8, 1024, 1024, dtype=torch.bfloat16)
    )
    real = Cluster(allow_soft_placement=False, detailed_stats=True, timeline=True)
    costs = real.measure_costs(workload)
    assert costs.device == "gpu:0" and costs.run.kernels()["calls"].sum() > 0
    assert sum(op.time_ns for op in costs.ops) <= 1.1 * costs.high_ns
    virtual = Cluster(calibrate("gpu", rounds=1))
    assert virtual.measure_costs(workload).run_time_ns == pytest.approx(costs.low_ns, rel=0.5)
    peaks = [each.peak_memory_usage(workload)["gpu:0"].peak_bytes for each in (real, virtual)]
    assert peaks[1] == pytest.approx(peaks[0], rel=0.3)
