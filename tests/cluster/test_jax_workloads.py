import pytest

from steplens import SteplensError
from steplens.cluster import Cluster, Workload

jax = pytest.importorskip("jax")
WEIGHTS, BATCH = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((10, 32, 32), (64, 32)))


def update(weights, batch):
    def loss(weights):
        return jax.lax.scan(lambda x, w: (jax.numpy.tanh(x @ w), None), batch, weights)[0].sum()

    return weights - 0.1 * jax.grad(loss)(weights)


def test_every_iteration_of_a_scan_counts():
    ops = Workload.from_jax(update, WEIGHTS, BATCH).ops
    flops = {p: sum(op.flops or 0 for op in ops if op.phase == p) for p in ("forward", "backward")}
    # The batch needs no gradient.
    assert flops == {"forward": 10 * 2 * 64 * 32 * 32, "backward": 19 * 2 * 64 * 32 * 32}
    assert ops[-1].phase == "optimizer"


def test_a_chain_of_elementwise_ops_is_one_kernel_and_dead_code_none():
    def chain(x):
        _ = x @ x.T
        return jax.numpy.exp(2 * x + 1).sum(0)

    (op,) = Workload.from_jax(chain, BATCH).ops
    assert (op.kind, op.bytes) == ("reduction", 4 * (64 * 32 + 32))


def test_a_product_has_the_precision_of_its_inputs_and_not_of_its_sum():
    square = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
    workload = Workload.from_jax(
        lambda x: jax.numpy.dot(x, x, preferred_element_type="float32"), square
    )
    (op,) = Cluster("h100").measure_costs(workload).ops
    assert op.compute_ns == round(2 * 4096**3 / 989e3)


def test_a_reduction_with_its_own_function_reads_the_whole_array():
    def total(x):
        return jax.lax.reduce(x, 0.0, lambda a, b: a + 2 * b, (0,))

    (op,) = Workload.from_jax(total, BATCH).ops
    assert (op.kind, op.bytes) == ("reduction", 4 * (64 * 32 + 32))


def test_a_donated_argument_is_freed():
    def two_products(x):
        return (y := x @ x) @ y

    square = jax.ShapeDtypeStruct((64, 64), "float32")
    for function, tensors in ((two_products, 3), (jax.jit(two_products, donate_argnums=0), 2)):
        peak = Cluster("h100").peak_memory_usage(Workload.from_jax(function, square))["gpu:0"]
        assert peak.peak_bytes == tensors * 4 * 64 * 64


def test_shard_map_gives_shards_and_collectives():
    spec = jax.sharding.PartitionSpec
    mesh = jax.sharding.AbstractMesh(
        (4, 2), ("dp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2
    )
    function = jax.shard_map(
        lambda x: jax.lax.psum(x.T @ x, "dp"), mesh=mesh, in_specs=spec("dp"), out_specs=spec()
    )
    product, total = Workload.from_jax(function, BATCH).ops
    assert product.flops == 2 * 32 * 32 * 16
    assert (total.collective, total.group, total.bytes) == ("all_reduce", (0, 2, 4, 6), 4 * 32 * 32)


def test_it_really_runs_and_keeps_the_users_arrays():
    batch = jax.numpy.ones((64, 64))
    workload = Workload.from_jax(jax.jit(lambda x: x @ x + 1, donate_argnums=0), batch)
    cluster = Cluster(detailed_stats=True, timeline=True)
    costs = cluster.measure_costs(workload, warmup=1, repeats=2)
    assert costs.run_time_ns > 0 and costs.ops and len(costs.run.steps()) == 2
    assert cluster.peak_memory_usage(workload)["cpu:0"].peak_bytes >= batch.nbytes
    assert set(cluster.supported_devices(workload).values()) == {("cpu:0",)}
    assert batch.sum() == 64 * 64


def test_only_the_weights_have_gradients():
    tensors = Workload.from_jax(update, WEIGHTS, BATCH).tensors
    assert [each.shape for each in tensors if each.role == "gradient"] == [WEIGHTS.shape]


@pytest.mark.parametrize("cluster", [None, "h100"])
def test_what_jax_cannot_trace_is_refused_with_what_to_do(cluster):
    reshape = jax.jit(lambda x, rows: x.reshape(rows, -1), static_argnums=1)
    for function, extra in [(reshape, 4), (lambda x, _: x, "train"), (lambda x, n: x[: int(n)], 4)]:
        with pytest.raises(SteplensError, match=r"functools\.partial"):
            Cluster(cluster).measure_costs(Workload.from_jax(function, BATCH, extra))
