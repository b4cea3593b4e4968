"""Values, bytes and gradients on eight virtual devices, in one process and in two."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest

from steplens.sharding import (
    DisagreementError,
    Drift,
    Layout,
    Mesh,
    PeerTimeoutError,
    ShardingError,
    copy_to_mesh,
    copy_to_mesh_grad,
    find_drift,
    layout_of,
    pack,
    relayout,
    relayout_grad,
    repair_drift,
    unpack,
)
from tests.sharding import oracle
from tests.sharding.processes import on_jax_devices, on_ranks

jax = pytest.importorskip("jax")
jnp = pytest.importorskip("jax.numpy")

from steplens.sharding._xla import program  # noqa: E402

GRID, OTHERS = Mesh("x=2,y=4"), Mesh("t=3@6,1,5")
WHOLE = oracle.numbered((24, 24), "float32")


def spread(whole, layout):
    own = {device.id for device in jax.local_devices()}
    pieces = oracle.partial_shards(whole, layout).items()
    return pack([piece for device, piece in pieces if device in own], layout, whole.shape)


def assert_holds(array, whole, layout):
    assert array.shape == whole.shape and layout_of(array) == layout
    expected = oracle.shards(whole, layout)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(
            np.asarray(shard.data), expected[shard.device.id], strict=True
        )


def with_programs(call):
    """The result, and the text of each program that ran."""
    texts, real = [], program.compiled

    def compiled(*arguments):
        def run(*inputs):
            texts.append(real(*arguments).lower(*inputs).as_text())
            return real(*arguments)(*inputs)

        return run

    with mock.patch.object(program, "compiled", compiled):
        return call(), texts


def permuted_elements(text):
    found = re.findall(
        r"collective_permute.*pairs = .*?tensor<(\d+)x2xi64>.*-> tensor<(\d+)x", text
    )
    return sum(int(pairs) * int(size) for pairs, size in found)


@on_jax_devices
def test_all_pairs():
    pairs = list(itertools.product(oracle.all_layouts(GRID, 2), repeat=2))
    moved = relayout(
        [spread(WHOLE, source) for source, _ in pairs], [target for _, target in pairs]
    )
    for array, (_, target) in zip(moved, pairs, strict=True):
        assert_holds(array, WHOLE, target)


@on_jax_devices
def test_the_compiled_program_moves_the_lower_bound_and_skips_the_host():
    turned = Mesh("a=4,b=2@7-0")
    for source, target in [
        (Layout("x,y", GRID), Layout("y,x", GRID)),
        (Layout("*,y", GRID), Layout("*,x+y", GRID)),
        (Layout("y+x,*", GRID), Layout("b,a", turned)),
        (Layout("x,y", GRID), Layout("*,t", OTHERS)),
        (Layout("t,*", OTHERS), Layout("u,*", Mesh("u=2@0,7"))),
    ]:
        array = spread(WHOLE, source)
        moved, (text,) = with_programs(lambda: relayout(array, target))  # noqa: B023
        assert_holds(moved, WHOLE, target)
        assert array._npy_value is None and "all_" not in text
        assert permuted_elements(text) == sum(oracle.missing_elements(WHOLE.shape, source, target))


@on_jax_devices
def test_native_collectives_and_partial_sums():
    shuffled = Mesh("x=2,y=4@3,1,7,5,0,2,6,4")
    for source, target, word in [
        ("x,y", "x,*", "all_gather"),
        ("y+x,*", "*,y+x", "all_to_all"),
        ("x,*;partial=y", "x,y", "reduce_scatter"),
        ("*,x;partial=y", "*,x", "all_reduce"),
        ("*,*;partial=x+y", "y,x", "collective_permute"),
    ]:
        array, wanted = spread(WHOLE, Layout(source, shuffled)), Layout(target, shuffled)
        moved, (text,) = with_programs(lambda: relayout(array, wanted))  # noqa: B023
        assert word in text
        assert_holds(moved, WHOLE, wanted)
    terms = spread(WHOLE, Layout("*,*;partial=x", GRID))
    assert_holds(
        relayout(terms, Layout("*,*", OTHERS), max_temp_bytes=1024), WHOLE, Layout("*,*", OTHERS)
    )
    for given in (WHOLE, spread(WHOLE, Layout("y,x", GRID))):
        assert np.array_equal(
            np.sum(unpack(relayout(given, Layout("*,*;partial=x+y", GRID))), 0), WHOLE
        )


@on_jax_devices
def test_a_tree_shares_messages_and_keeps_its_bits():
    noise = np.random.default_rng(0).integers(256, size=(8, 64), dtype=np.uint8)
    types = [jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16, jnp.int16, jnp.float32, jnp.complex64]
    wholes = [noise.view(dtype) for dtype in types] + [noise > 99]
    moved = relayout(relayout(wholes, Layout("x,y", GRID)), Layout("y,x", GRID))
    assert [np.asarray(array).tobytes() for array in moved] == [w.tobytes() for w in wholes]
    array, target = spread(WHOLE, Layout("x,y", GRID)), Layout("y,x", GRID)
    _, one = with_programs(lambda: relayout(array, target))
    _, many = with_programs(lambda: relayout([array] * 5, target))
    assert one[0].count("collective_permute") == "".join(many).count("collective_permute") > 0


@on_jax_devices
def test_odd_leaves():
    state = {
        "scalar": spread(np.array(2.5, "float32"), Layout("", GRID)),
        "empty": spread(np.zeros((0, 4), "float32"), Layout("x,y", GRID)),
        "pinned": jax.device_put(WHOLE, jax.devices()[7]),
        "count": jnp.arange(3),
        "key": jax.random.key(7),
        "step": 3,
        "adam": {"step": jnp.float32(2049)},
        "weight_scale": jnp.full(2, 1e-9),
    }
    moved = relayout(state, {"pinned": Layout("t,*", OTHERS), "*": OTHERS}, dtype="float16")
    assert_holds(moved["scalar"], np.array(2.5, "float16"), Layout("", OTHERS))
    assert_holds(moved["empty"], np.zeros((0, 4), "float16"), Layout("*,*", OTHERS))
    assert_holds(moved["pinned"], WHOLE.astype("float16"), Layout("t,*", OTHERS))
    assert_holds(moved["count"], np.arange(3, dtype="int32"), Layout("*", OTHERS))
    assert jax.random.key_data(moved["key"]).tolist() == [0, 7] and moved["step"] == 3
    assert moved["adam"]["step"].item() == 2049 and moved["weight_scale"].dtype == "float32"


@on_jax_devices
def test_layouts_mean_what_jax_means():
    mesh = Mesh("x=2,y=4@3,1,7,5,0,2,6,4")
    for layout in [*oracle.all_layouts(mesh, 2), Layout("y+x,*", mesh)]:
        sharding = layout.to_named_sharding()
        assert Layout.from_named_sharding(sharding) == layout
        assert_holds(jax.device_put(WHOLE, sharding), WHOLE, layout)
    short = jax.NamedSharding(mesh.to_jax(), jax.sharding.PartitionSpec("y"))
    assert Layout.from_named_sharding(short, 3) == Layout("y,*,*", Mesh.from_jax(short.mesh))


@on_jax_devices
def test_gradients_return_in_the_forward_layout():
    source = Layout("x,y", GRID)
    array, counts = spread(WHOLE, source), spread(WHOLE.astype("int32"), source)
    for target in (Layout("match,*", GRID), Layout("t,*", OTHERS)):

        def loss(array, target=target):
            moved, factors = copy_to_mesh([array, counts], target)
            return (moved * factors).sum()

        assert_holds(jax.grad(loss)(array), WHOLE, source)
    gradient = spread(WHOLE + 1, Layout("t,*", OTHERS))
    assert_holds(relayout_grad(gradient, array), WHOLE + 1, source)
    assert_holds(
        copy_to_mesh_grad(gradient, array, Layout("y,*", GRID)), WHOLE + 1, Layout("y,*", GRID)
    )


@on_jax_devices
def test_inside_jit_and_on_explicit_axes():
    def doubled(array):
        return relayout(2 * array, Layout("y,x", GRID))

    def check(array):
        for run in (doubled, jax.jit(doubled)):
            assert_holds(run(array), 2 * WHOLE, Layout("y,x", GRID))
        assert np.array_equal(
            jax.jit(jax.grad(lambda a: (doubled(a) ** 2).sum()))(array), 8 * WHOLE
        )

    check(spread(WHOLE, Layout("x,y", GRID)))
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
        check(array := jax.device_put(WHOLE, jax.sharding.PartitionSpec("x", "y")))
        kept = jax.jit(lambda a: relayout(a, Layout("match,*", GRID)))(array)
        assert_holds(kept, WHOLE, Layout("x,*", GRID))
        terms = relayout(array, Layout("x,*;partial=y", GRID))
        gradient = jax.grad(lambda a: (relayout(a, Layout("y,x", GRID)) ** 2).sum())(terms)
        assert_holds(gradient, 2 * WHOLE, Layout("x,*", GRID))


@on_jax_devices
def test_changing_layout_keeps_the_loss():
    @jax.jit
    @jax.value_and_grad
    def loss(weights, data):
        return ((jnp.tanh(data @ weights[0]) @ weights[1]) ** 2).mean()

    def train(place):
        random = np.random.default_rng(0)
        data, *weights = (
            random.normal(size=s).astype("float32") for s in ((8, 6), (6, 24), (24, 5))
        )
        for step in range(6):
            weights, data = place(step, [weights, data])
            value, gradients = loss(weights, data)
            weights = [w - 0.05 * g for w, g in zip(weights, gradients, strict=True)]
            yield np.concatenate([np.ravel(array) for array in (value, *gradients)])

    first = [[Layout("x,y", GRID), Layout("y,*", GRID)], Layout("x+y,*", GRID)]
    second = [[Layout("*,t", OTHERS), Layout("t,*", OTHERS)], OTHERS]
    plain = list(train(lambda _, state: state))
    sharded = list(train(lambda step, state: relayout(state, first if step < 3 else second)))
    assert plain[-1][0] < plain[0][0] / 2
    np.testing.assert_allclose(sharded, plain, rtol=1e-4, atol=1e-5)


@on_jax_devices
def test_calls_that_cannot_work():
    array = spread(WHOLE, Layout("x,y", GRID))
    for call, words in [
        (
            lambda: relayout({"w": np.ones(5)}, Layout("x", GRID)),
            "w: dimension 0 of size 5 .* 'x' of size 2",
        ),
        (lambda: relayout(array, Layout("x", GRID)), "has rank 1"),
        (lambda: relayout(array, Layout("t,*", Mesh("t=2@7,8"))), "no device 8, only 0-7"),
        (lambda: relayout(array, Layout("y,match", GRID)), "'y' twice"),
        (lambda: relayout(array, GRID, out=array), "immutable"),
        (lambda: jax.jit(lambda a: relayout(a, GRID))(array), "pass a Layout, not a Mesh"),
        (
            lambda: pack([WHOLE] * 3, Layout("x,y", GRID), WHOLE.shape),
            r"8 pieces of shape \(12, 6\)",
        ),
    ]:
        with pytest.raises(ShardingError, match=words):
            call()


@on_ranks(2, "jax")
def test_two_processes(rank):
    ids = [device.id for device in jax.devices()]
    grid, trainers, servers = Mesh("x=2,y=4", ids), Mesh("t=4", ids[:4]), Mesh("t=2", ids[5:7])
    array = relayout(WHOLE, Layout("x,y", grid))
    for target in (
        Layout("y,x", grid),
        Layout("t,*", trainers),
        Layout("*,t", servers),
        Layout("*,*", grid),
    ):
        array = relayout(array, target)
        assert_holds(array, WHOLE, target)
    with pytest.raises(DisagreementError, match=r"'x,\*' on .* on rank 0; 'y,\*' on .* on rank 1"):
        relayout(array, Layout("xy"[rank] + ",*", grid))
    with pytest.raises(ShardingError, match="on rank 1: the layout 'x' has rank 1"):
        relayout(array, Layout("x" if rank else "x,*", grid))
    pieces = [WHOLE + (rank == 1 and index == 2) for index in range(4)]
    drifted = pack(pieces, Layout("*,*", grid), WHOLE.shape)
    assert find_drift(drifted) == [Drift("", (ids[6],), (*ids[:6], ids[7]))]
    assert_holds(repair_drift(drifted), WHOLE, Layout("*,*", grid))
    if rank == 0:
        with pytest.raises(PeerTimeoutError, match=r"rank 1 did not join the call within 0\.2 s"):
            relayout(array, Layout("x,*", grid), timeout=0.2)
