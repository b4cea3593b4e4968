"""Each case that was observed on TensorFlow's Cluster, under the name of its section."""

import json
import math
from dataclasses import replace

import pytest

from steplens import SteplensError
from steplens.cluster import Cluster, Device, DeviceInfo, Workload, provision
from tests.cluster.steps import running, torch
from tests.conftest import SHARED

NODES = ("x", "w1", "b1", "w2", "mm1", "bias1", "relu", "mm2", "softmax")
# Four cores at 2 GHz, and one at 1 GHz with the bandwidth that TensorFlow assumes.
CPUS = {"virtual_cpu": (0.008, 16), "virtual_cpu_default_bandwidth": (0.001, 32)}
GPU = Device("G", 900, fp32_tflops=15.36, multiprocessors=80)
# x, w1, b1, w2 and one product; then the first two go before the sum is made.
PEAK = 65536 + 524288 + 2048 + 20480 + 131072


def network(device):
    shapes = (64, 256), (256, 512), (512,), (512, 10)
    x, w1, b1, w2 = (torch.rand(shape, device=device) for shape in shapes)
    hidden = x @ w1
    del x, w1
    return ((hidden + b1).relu() @ w2).softmax(-1)


@pytest.fixture(scope="module")
def observed():
    if not (path := SHARED / "tensorflow" / "cluster.json").is_file():
        pytest.skip("TensorFlow's observed behaviour in ../shared is absent")
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def item():
    return Workload.from_torch(running(network))


def test_list_available_ops():
    real = Cluster().list_available_ops()
    virtual = Cluster("h100").list_available_ops()
    for names in (real, virtual):
        assert names == sorted(set(names)) and "aten::mm" in names
    assert "aten::linalg_svd" in set(real) - set(virtual)


def test_estimate_performance(observed):
    """TensorFlow's figure where it is right, and None where it makes one up."""
    # It has 64 lanes for Hopper and 32 for Blackwell, which both have 128.
    corrections = {"9.0": 2, "10.0": 4, "12.0": 4}
    for case in observed["EstimatePerformance"]:
        given = case["properties"]
        type_ = given.get("type", "").lower()
        architecture = given.get("environment", {}).get("architecture")
        device = DeviceInfo(
            name="d",
            type=type_,
            cores=int(given.get("num_cores", 0)),
            clock_mhz=int(given.get("frequency", 0)),
            architecture="scalar" if type_ == "cpu" else architecture,
        )
        expected = case["gigaops"] * corrections.get(architecture, 1)
        expected = None if case["gigaops"] in (0, 1, 100) else pytest.approx(expected)
        assert Cluster().estimate_performance(device) == expected, case


def test_cores_and_clock_give_the_data_sheets_peak():
    h100 = DeviceInfo(name="", type="gpu", cores=132, clock_mhz=1980, architecture="9.0")
    virtual = Cluster("h100")
    assert virtual.estimate_performance(h100) == pytest.approx(67_000, rel=0.01)
    assert virtual.estimate_performance("gpu:0") == pytest.approx(67_000, rel=0.01)
    assert virtual.estimate_performance("gpu:0", "bf16") == pytest.approx(989_000, rel=0.01)
    assert virtual.estimate_performance(replace(h100, architecture="13.0")) is None
    with pytest.raises(SteplensError, match="no device 'gpu:1'; use cpu:0, gpu:0"):
        virtual.estimate_performance("gpu:1")


@pytest.mark.parametrize("section", CPUS)
def test_virtual_cpu(observed, item, section):
    tflops, bandwidth = CPUS[section]
    cluster = Cluster(Device("C", bandwidth, fp32_tflops=tflops, family="cpu"))
    assert [each.name for each in cluster.list_devices()] == ["cpu:0"]
    assert set(cluster.supported_devices(item).values()) == {("cpu:0",)}

    theirs = observed[section]["MeasureCosts"]
    costs = cluster.measure_costs(item)
    records = {op["node"]: op for op in theirs["op_perfs"]}
    ours = dict(zip(NODES, costs.ops, strict=True))
    for node, op in ours.items():
        assert op.output_bytes == int(records[node]["op_memory"]["output_memory"][0])
        # TensorFlow cuts to whole microseconds.
        assert 0 <= op.memory_ns - records[node]["memory_time"] < 1000
    for node in ("mm1", "mm2"):
        assert list(map(list, ours[node].shapes)) == records[node]["inputs"]
        assert 0 <= ours[node].time_ns - records[node]["compute_cost"] < 1000
        assert 0 <= ours[node].compute_ns - records[node]["compute_time"] < 1000
    # We count no arithmetic outside products.
    assert costs.run_time_ns == pytest.approx(theirs["run_time_s"] * 1e9, rel=0.01)
    timeline = costs.run.table("events").filter(kind="op")
    assert timeline["duration_ns"].sum() == costs.run_time_ns

    peak = cluster.peak_memory_usage(item)["cpu:0"]
    (listed,) = observed[section]["DeterminePeakMemoryUsage"].values()
    # It also counts the sum, since it frees a tensor 1 ns after the next op has begun.
    assert peak.peak_bytes == listed[0] - 131072 == PEAK
    sizes = sorted(size for node, _, size, *_ in listed[1] if node != "bias1")
    assert sorted(each.bytes for each in peak.live) == sizes
    assert all(t.allocated_ns <= ours["mm1"].start_ns < t.freed_ns for t in peak.live)


def test_formula():
    cluster = Cluster(Device("C", 16, fp32_tflops=0.008, family="cpu"))
    product = cluster.measure_costs(Workload.from_torch(running(network))).ops[4]
    assert (product.flops, product.bytes) == (16777216, 720896)
    assert (product.compute_ns, product.memory_ns) == (2097152, 45056)


def test_virtual_gpu(observed, item):
    cluster = Cluster(GPU)
    ops = dict(zip(NODES, cluster.measure_costs(item).ops, strict=True))
    theirs = {op["node"]: op for op in observed["virtual_gpu"]["MeasureCosts"]["op_perfs"]}
    assert math.floor(ops["mm1"].compute_ns / 1000) * 1000 == theirs["mm1"]["compute_time"]
    # No cost is rounded to nothing, and speed does not change the peak.
    assert all(op.time_ns > 0 for op in ops.values())
    assert cluster.peak_memory_usage(item)["gpu:0"].peak_bytes == PEAK


def test_virtual_cpu_and_gpu(item):
    cluster = Cluster(GPU)
    assert [(d.name, d.cores) for d in cluster.list_devices()] == [("cpu:0", None), ("gpu:0", 80)]
    assert {op.device for op in cluster.measure_costs(item).ops} == {"gpu:0"}
    unused = cluster.peak_memory_usage(item)["cpu:0"]
    assert (unused.peak_bytes, unused.live) == (None, ())


def test_real_defaults(item):
    cluster = Cluster()
    here = cluster.list_devices()[0]
    assert (here.name, here.type) == ("cpu:0", "cpu") and here.cores >= 1
    supported = cluster.supported_devices(item)
    assert len(supported) == len(NODES) and all("cpu:0" in own for own in supported.values())
    costs = cluster.measure_costs(item)
    assert 0 < costs.low_ns <= costs.run_time_ns <= costs.high_ns
    assert (costs.ops, costs.run, costs.modelled_share) == ((), None, None)
    assert [note.kind for note in costs.notes] == ["not_recorded"]


def test_real_detailed():
    item = Workload.from_torch(running(network), device="cpu")
    cluster = Cluster(detailed_stats=True, timeline=True)
    costs = cluster.measure_costs(item, warmup=0, repeats=1)
    names = [op.name.partition("#")[0].removeprefix("aten::") for op in costs.ops]
    assert names == [*["rand"] * 4, "mm", "add", "relu", "mm", "_softmax"]
    assert (costs.ops[4].flops, costs.ops[4].output_bytes) == (16777216, 131072)
    assert all(op.time_ns > 0 for op in costs.ops)
    assert costs.run.ops().filter(name="aten::mm")["calls"].item() == 2
    peak = cluster.peak_memory_usage(item)["cpu:0"]
    assert peak.peak_bytes == PEAK and len(peak.live) == 5


def test_second_real_cluster(item):
    with provision() as first, provision() as second:
        assert all(each.measure_costs(item, repeats=1).run_time_ns for each in (first, second))


@pytest.mark.parametrize("devices", [None, "h100"])
def test_after_shutdown(item, devices):
    cluster = Cluster(devices)
    cluster.shutdown()
    cluster.shutdown()
    calls = [(cluster.list_devices,), (cluster.list_available_ops,)]
    calls += [(cluster.estimate_performance, "cpu:0"), (cluster.supported_devices, item)]
    for call, *arguments in [
        *calls,
        (cluster.measure_costs, item),
        (cluster.peak_memory_usage, item),
    ]:
        with pytest.raises(SteplensError, match="shut down"):
            call(*arguments)


def test_provision_body_raises():
    with pytest.raises(KeyError), provision() as cluster:
        raise KeyError
    with pytest.raises(SteplensError, match="shut down"):
        cluster.list_devices()


@pytest.mark.parametrize("devices", [[], "0xh100", ""])
def test_virtual_no_devices(devices):
    with pytest.raises(SteplensError, match="device"):
        Cluster(devices)


def test_item_without_fetch():
    with pytest.raises(SteplensError, match="computes nothing"):
        Cluster("h100").measure_costs(Workload.from_torch(running(lambda device: None)))
    with pytest.raises(SteplensError, match="return a function"):
        Cluster().measure_costs(Workload.from_torch(network))
