"""Values and gradients on real gloo processes."""

import itertools
from unittest import mock

import numpy as np
import pytest

from steplens.sharding import (
    Layout,
    Mesh,
    ShardingError,
    copy_to_mesh,
    copy_to_mesh_grad,
    layout_of,
    pack,
    relayout,
    relayout_grad,
    unpack,
)
from tests.sharding import oracle
from tests.sharding.processes import on_ranks
from tests.versions import has, needs

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")

from torch.distributed.device_mesh import init_device_mesh  # noqa: E402

from steplens.core.torch_compat import (  # noqa: E402
    CHUNKS_STRIDES_IN_TURN,
    DTensor,
    Partial,
    Replicate,
    Shard,
    StridedShard,
    distribute_tensor,
)

SQUARE = Mesh("x=2,y=2")


def spread(whole, layout):
    own = oracle.partial_shards(whole, layout).get(dist.get_rank(), whole.reshape(-1)[:0])
    return pack([torch.tensor(own)], layout, whole.shape)


def assert_holds(tensor, whole, layout):
    expected = oracle.shards(whole, layout).get(dist.get_rank())
    assert tuple(tensor.shape) == whole.shape and layout_of(tensor) == layout
    if expected is None:
        assert unpack(tensor) == []
    else:
        np.testing.assert_array_equal(unpack(tensor)[0].detach().numpy(), expected, strict=True)


def received(call):
    """The result, and the size of each message that this rank asked gloo for."""
    sizes, real = [], dist.ProcessGroup.recv

    def recv(group, tensors, *rest):
        sizes.append(tensors[0].nbytes)
        return real(group, tensors, *rest)

    with mock.patch.object(dist.ProcessGroup, "recv", recv):
        return call(), sizes


def check_pairs(rank, shape, sources, targets):
    whole = oracle.numbered(shape, "float32")
    for source, target in itertools.product(sources, targets):
        tensor = spread(whole, source).requires_grad_()
        moved, sizes = received(lambda: relayout(tensor, target))  # noqa: B023
        assert_holds(moved, whole, target)
        missing = dict(
            zip(target.mesh.devices, oracle.missing_elements(shape, source, target), strict=True)
        )
        assert sum(sizes) == 4 * missing.get(rank, 0)
        moved.backward(spread(whole + 100, target))
        assert_holds(tensor.grad, whole + 100, source)


@on_ranks(4)
def test_all_pairs_on_four_ranks(rank):
    layouts = list(oracle.all_layouts(SQUARE, 2))
    if StridedShard:
        layouts.append(Layout("y+x,*", SQUARE))
    check_pairs(rank, (8, 6), layouts, layouts)


@on_ranks(6)
def test_all_uneven_pairs_on_six_ranks(rank):
    layouts = list(oracle.all_layouts(Mesh("x=2,y=3"), 2))
    check_pairs(rank, (5, 7), layouts, layouts)


@on_ranks(6)
def test_between_meshes_of_any_members(rank):
    meshes = [Mesh("x=2,y=2"), Mesh("t=2@4,5"), Mesh("t=3@5,0,3"), Mesh("t=6")]
    for mesh in meshes:
        mesh.to_device_mesh()
    layouts = list(map(Layout, ["y,x", "*,t", "t,*", "t,*"], meshes))
    check_pairs(rank, (5, 10), layouts, layouts)


@on_ranks(4)
def test_layouts_mean_what_pytorch_means(rank):
    device_mesh, whole = init_device_mesh("cpu", (2, 2)), oracle.numbered((5, 10))
    choices = [Replicate(), Shard(0), Shard(1)]
    strided = [(StridedShard(1, split_factor=2), Shard(1))] if CHUNKS_STRIDES_IN_TURN else []
    unsent = {"src_data_rank": None} if strided else {}
    for placements in [*itertools.product(choices, choices), *strided]:
        theirs = distribute_tensor(torch.tensor(whole), device_mesh, placements, **unsent)
        layout = Layout.from_placements(placements, device_mesh, 2)
        assert layout.to_placements() == placements and layout.mesh.to_device_mesh() is device_mesh
        ours = relayout(whole, layout)
        assert torch.equal(ours.to_local(), theirs.to_local())
        assert (ours + theirs).full_tensor().tolist() == (2 * whole).tolist()
    rows = relayout(whole, Layout("x,*", Mesh("x=4")))
    assert len(rows.to_local()) == [2, 2, 1, 0][rank]
    assert relayout(rows, Layout("*,*", Mesh("x=4"))).to_local().tolist() == whole.tolist()
    # PyTorch's own collectives must work on a mesh whose ranks do not count up.
    shuffled = relayout(rows, Layout("x,y", Mesh("x=2,y=2@3,1,0,2")))
    assert shuffled.full_tensor().tolist() == whole.tolist()


@on_ranks(4)
def test_every_type_keeps_its_bits(rank):
    names = "bool uint8 int16 int64 float8_e4m3fn bfloat16 float16 float32 float64 complex64"
    noise = torch.randint(256, (7, 5 * 8), generator=torch.manual_seed(0), dtype=torch.uint8)
    wholes = {
        n: (noise % 2 if n == "bool" else noise).view(getattr(torch, n)) for n in names.split()
    }
    placed = relayout(wholes, Layout("x,y", SQUARE))
    for cap in (None, 24):
        moved = relayout(placed, Layout("y,x", SQUARE), max_temp_bytes=cap)
        for name, back in relayout(moved, Layout("*,*", SQUARE)).items():
            assert torch.equal(back.to_local().view(torch.uint8), wholes[name].view(torch.uint8))


@on_ranks(4)
def test_odd_tensors(rank):
    whole, line = oracle.numbered((4, 6), "float32"), Mesh("t=2@3,1")
    line.to_device_mesh()
    state = {
        "scalar": spread(np.array(2.5), Layout("", SQUARE)),
        "empty": spread(np.zeros((0, 3)), Layout("x,y", SQUARE)),
        "nested": [{"turned": spread(whole, Layout("x,y", SQUARE)).t()}, "kept", None],
    }
    moved = relayout(state, {"scalar": line, "*": Layout("t,*", line)})
    assert_holds(moved["scalar"], np.array(2.5), Layout("", line))
    assert_holds(moved["empty"], np.zeros((0, 3)), Layout("t,*", line))
    assert_holds(moved["nested"][0]["turned"], whole.T, Layout("t,*", line))
    assert moved["nested"][1:] == ["kept", None]
    assert relayout({}, line) == {}


@on_ranks(4)
def test_large_tensors_stay_under_the_cap(rank):
    from steplens.sharding._pytorch import transport

    whole, cap = oracle.numbered((1024, 1030), "float32"), 1 << 20
    for source, target in [("x,y", "*,*"), ("x+y,*", "*,*"), ("*,x;partial=y", "*,*")]:
        tensor = spread(whole, Layout(source, SQUARE))
        with mock.patch.object(transport, "allocate", wraps=transport.allocate) as allocations:
            moved = relayout(tensor, Layout(target, SQUARE), max_temp_bytes=cap)
        assert_holds(moved, whole, Layout(target, SQUARE))
        buffers = [c.args[0][0] for c in allocations.call_args_list if c.args[1] == torch.uint8]
        assert max(buffers) <= (0 if source == "x+y,*" else cap + 256)


@on_ranks(4)
def test_partial_sums(rank):
    whole, line = oracle.numbered((5, 7), "float32"), Mesh("t=3@2,3,0")
    line.to_device_mesh()
    targets = [Layout("*,*", SQUARE), Layout("y,x", SQUARE), Layout("*,t", line)]
    for spec, target in itertools.product(["x,*;partial=y", "*,*;partial=x+y"], targets):
        source = Layout(spec, SQUARE)
        tensor = spread(whole, source).requires_grad_()
        moved = relayout(tensor, target, max_temp_bytes=64)
        assert_holds(moved, whole, target)
        moved.backward(spread(whole + 1, target))
        assert_holds(tensor.grad, whole + 1, Layout(source.spec, SQUARE))
    terms = relayout(spread(whole, Layout("x,y", SQUARE)), Layout("*,x;partial=y", SQUARE))
    assert terms.placements == (Shard(1), Partial())
    assert terms.full_tensor().tolist() == whole.tolist()


@on_ranks(4)
def test_other_reductions_and_an_uneven_mean(rank):
    line, values = Mesh("x=4"), torch.tensor([[1.0, -8], [3, -2], [2, -4], [6, -6]])
    for reduce, expected in (("avg", [3, -5]), ("max", [6, -2]), ("min", [1, -8])):
        terms = pack([values[rank]], Layout("*", line, partial="x", reduce=reduce), [2])
        assert relayout(terms, Layout("*", line)).to_local().tolist() == expected
    uneven = relayout(torch.arange(1.0, 6), Layout("x", SQUARE))
    # Older versions give the mean of the shards' means, (2 + 4.5) / 2.
    expected = 3 if has("torch", "2.10") else 3.25
    assert relayout(uneven.mean(), Layout("", SQUARE)).to_local().item() == expected


@on_ranks(6)
def test_copies_of_a_sum_have_the_same_bits(rank):
    mesh = Mesh("x=2,y=3@4,0,5,1,3,2")
    term = torch.randn(50, generator=torch.manual_seed(mesh.coordinates(rank)["y"]))
    for target in (Layout("*", mesh), Layout("*", Mesh("t=6"))):
        total = relayout(pack([term], Layout("*;partial=y", mesh), [50]), target).to_local()
        everyones = [torch.empty(50) for _ in range(6)]
        dist.all_gather(everyones, total)
        assert all(torch.equal(total, other) for other in everyones)


@pytest.mark.skipif(CHUNKS_STRIDES_IN_TURN, reason="for PyTorch before 2.10")
@on_ranks(4)
def test_shards_that_an_older_dtensor_would_misread_are_refused(rank):
    with pytest.raises(ShardingError, match=r"needs PyTorch 2\.(10; use a size that 4|5; reorder)"):
        relayout(torch.arange(10), Layout("y+x", SQUARE))


@needs("torch", "2.10", "an uneven strided shard")
@on_ranks(4)
def test_strided_shards(rank):
    own = torch.tensor([[0.0, 1, 5], [2.0, 3, 6], [4.0, 7], [8.0]][rank], requires_grad=True)
    line, placements = Mesh("x=4"), [StridedShard(0, split_factor=2)]
    tensor = DTensor.from_local(own, line.to_device_mesh(), placements, shape=(9,), stride=(1,))
    whole = relayout(tensor, Layout("*", line)).to_local()
    assert whole.tolist() == list(range(9))
    (whole**2).sum().backward()
    assert torch.equal(own.grad, 2 * own)
    with pytest.raises(ShardingError, match="several separate ranges"):
        layout_of(tensor)


@needs("torch", "2.10", "shard_order")
@on_ranks(4)
def test_an_order_of_splits_kept_beside_the_placements(rank):
    from torch.distributed.tensor._dtensor_spec import ShardOrderEntry

    tensor = pack([torch.tensor([[0, 2, 1, 3][rank]])], Layout("x+y", SQUARE), [4])
    assert relayout(tensor, Layout("*", SQUARE)).to_local().tolist() == [0, 2, 1, 3]
    tensor._spec.shard_order = (ShardOrderEntry(tensor_dim=0, mesh_dims=(1, 0)),)
    assert relayout(tensor, Layout("*", SQUARE)).to_local().tolist() == [0, 1, 2, 3]
    assert layout_of(tensor) == Layout("y+x", SQUARE)


@on_ranks(4)
def test_match_and_the_gradient_operations(rank):
    whole, pair = oracle.numbered((4, 6), "float32"), Mesh("x=2@3,2")
    forward = spread(whole, Layout("x,*", SQUARE))
    assert_holds(relayout(forward, Layout("match,y", SQUARE)), whole, Layout("x,y", SQUARE))
    assert_holds(copy_to_mesh(forward, pair), whole, Layout("x,*", pair))
    gradient, reference = spread(whole + 1, Layout("*,x", pair)), Layout("y,x", SQUARE)
    for operation in (relayout_grad, copy_to_mesh_grad):
        assert_holds(operation(gradient, forward), whole + 1, Layout("x,*", SQUARE))
    for given in (reference, reference.to_string()):
        assert_holds(copy_to_mesh_grad(gradient, forward, given), whole + 1, reference)
    terms = spread(whole, Layout("x,*;partial=y", SQUARE))
    assert_holds(relayout_grad(gradient, terms), whole + 1, Layout("x,*", SQUARE))


@on_ranks(4)
def test_gradients_of_plain_tensors_casts_and_gradients(rank):
    plain = torch.arange(8.0, requires_grad=True)
    state = {"w": plain, "step": torch.arange(8), "unused": torch.ones(8, requires_grad=True)}
    moved = relayout(state, Layout("y", SQUARE), dtype="float64")
    assert (moved["w"].dtype, moved["step"].dtype) == (torch.float64, torch.int64)
    exact = {"a.step": torch.tensor(1001.0), "a.weight_scale_inv": torch.tensor([0.1])}
    exact["a.weight"] = torch.ones(2).to(torch.float8_e4m3fn)
    exact["b.weight"] = torch.tensor([0.1])
    halves = relayout(exact, SQUARE, dtype="bf16")
    assert [name for name in exact if halves[name].dtype != exact[name].dtype] == ["b.weight"]
    cubes = relayout(moved["w"] ** 3, Layout("*", SQUARE)).to_local()
    (first,) = torch.autograd.grad(cubes.sum(), plain, create_graph=True)
    assert torch.equal(first, 3 * plain**2)
    first.sum().backward()
    assert torch.equal(plain.grad, 6 * plain) and state["unused"].grad is None


@on_ranks(4)
def test_a_state_dict_shares_messages(rank):
    wholes = {f"layer.{i}.w": oracle.numbered((8, 4 + i), "float32") for i in range(40)}
    line = Mesh("x=4")
    state = {name: spread(whole, Layout("x,*", line)) for name, whole in wholes.items()}
    state = dict(reversed(state.items())) if rank else state
    moved, sizes = received(lambda: relayout(state, Layout("*,*", line)))
    assert len(sizes) == 3 and list(moved) == list(state)
    for name, whole in wholes.items():
        assert_holds(moved[name], whole, Layout("*,*", line))


@on_ranks(4)
def test_slices_of_a_mesh(rank):
    device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole, own = oracle.numbered((4, 6), "float32"), Mesh.from_device_mesh(device_mesh["tp"])
    apart = whole + 100 * (rank // 2)
    moved = relayout(spread(apart, Layout("tp,*", own)), Layout("*,tp", own))
    assert moved.device_mesh == device_mesh["tp"]
    assert_holds(moved, apart, Layout("*,tp", own))
    tensor, target = spread(whole, Layout("tp,*", own)).requires_grad_(), Layout("*,t", Mesh("t=4"))
    moved = relayout(tensor, target)
    assert_holds(moved, whole, target)
    moved.backward(moved.detach())
    assert_holds(tensor.grad, whole, Layout("tp,*", own))


@on_ranks(8)
def test_a_slice_of_several_axes_finds_its_copies(rank):
    device_mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    whole, target = oracle.numbered((4, 8), "float32"), Layout("*,t", Mesh("t=8"))
    for axes, spec in [(("pp", "dp"), "pp,dp"), ("dp", "dp,*")]:
        own = Mesh.from_device_mesh(device_mesh[axes])
        assert_holds(relayout(spread(whole, Layout(spec, own)), target), whole, target)
