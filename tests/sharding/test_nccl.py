"""The paths that GPUs take, on a stand-in that keeps NCCL's rules."""

import itertools
from datetime import timedelta
from unittest import mock

import pytest

from steplens.sharding import Layout, Mesh, ShardingError, pack, relayout, repair_drift
from tests.sharding import oracle
from tests.sharding.processes import on_ranks

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")

from steplens.sharding._pytorch import transport  # noqa: E402
from tests.sharding.nccl import OWN_DEVICE, NcclError, as_nccl, index_of  # noqa: E402
from tests.sharding.test_torch import SQUARE, assert_holds, spread  # noqa: E402

FIRST, SECOND = Mesh("x=1@0"), Mesh("x=1@1")
SHORT = timedelta(seconds=0.3)


def batch(*calls):
    (work,) = dist.batch_isend_irecv([dist.P2POp(*call) for call in calls])
    return work


@on_ranks(2)
def test_the_stand_in_deadlocks_if_both_send_first(rank):
    with pytest.raises(NcclError, match="deadlock in a batch"), as_nccl(patience=SHORT):
        dist.isend(torch.ones(1), 1 - rank)


@on_ranks(3)
def test_the_stand_in_deadlocks_if_a_rank_misses_the_first_batch(rank):
    if rank < 2:
        with pytest.raises(NcclError, match="deadlock in conn"), as_nccl(False, patience=SHORT):
            batch(((dist.isend, dist.irecv)[rank], torch.ones(1), 1 - rank))


@on_ranks(2)
def test_the_stand_in_keeps_the_other_rules(rank):
    def swap(sent, received):
        return batch((dist.isend, sent, 1 - rank), (dist.irecv, received, 1 - rank))

    sent, received = torch.full([2], rank), torch.zeros(2, dtype=torch.int64)
    with as_nccl():
        work = swap(sent, received)
        assert received.tolist() == [-1, -1]
        with pytest.raises(NcclError, match="blocks the host"):
            work.wait(SHORT)
        work.wait()
        assert received.tolist() == [1 - rank] * 2
    for words, options, mistake in [
        ("nothing waits", {}, lambda: swap(sent, received)),
        ("changed while", {}, lambda: [swap(sent, received), sent.add_(1)][0].wait()),
        ("contiguous", {}, lambda: swap(torch.ones(4)[::2], received)),
        ("no torch.int16", {}, lambda: dist.all_reduce(sent.short())),
        ("on device 0, not 1", {"has_devices": True}, lambda: swap(sent, received)),
        ("another call, count or type", {}, lambda: swap(sent, torch.zeros(3))),
    ]:
        with pytest.raises(NcclError, match=words), as_nccl(**options):
            mistake()


@on_ranks(4)
def test_all_pairs_and_their_gradients(rank):
    shuffled = Mesh("t=3@2,3,0")
    SQUARE.to_device_mesh(), shuffled.to_device_mesh()
    targets = [*oracle.all_layouts(SQUARE, 2), Layout("*,t", shuffled)]
    sources = [*targets[::2], Layout("x,*;partial=y", SQUARE), Layout("*,*;partial=x+y", SQUARE)]
    cases = itertools.cycle([((4, 8), None), ((5, 7), 64), ((5, 7), None)])
    with as_nccl(is_bound=False):
        for source, target in itertools.product(sources, targets):
            shape, cap = next(cases)
            whole = oracle.numbered(shape, "float32")
            tensor = spread(whole, source).requires_grad_()
            moved = relayout(tensor, target, max_temp_bytes=cap)
            assert_holds(moved, whole, target)
            moved.backward(spread(whole + 1, target))
            assert_holds(tensor.grad, whole + 1, Layout(source.spec, source.mesh))


@on_ranks(4)
def test_a_single_axis_takes_a_collective(rank):
    SQUARE.to_device_mesh()
    for source, target, dtype, expected in [
        ("x+y,*", "x,*", "float32", "all_gather"),
        ("x,y", "x,*", "int16", "all_gather"),
        ("x,*", "*,x", "float32", "all_to_all"),
        ("*,y", "y,*", "complex64", "all_to_all"),
        ("x,*;partial=y", "x,y", "float32", "reduce_scatter"),
        ("*,*;partial=x", "*,*", "float32", "all_reduce"),
        ("x,y", "*,*", "float32", "batch"),
        ("x,*;partial=y", "x,y", "int16", "batch"),
    ]:
        whole = oracle.numbered((4, 8), dtype)
        with as_nccl() as nccl:
            moved = relayout(spread(whole, Layout(source, SQUARE)), Layout(target, SQUARE))
        assert nccl.calls == {expected: 1}
        assert_holds(moved, whole, Layout(target, SQUARE))


@on_ranks(4)
def test_a_state_dict_of_collectives_and_many_rounds_takes_one_buffer(rank):
    SQUARE.to_device_mesh()
    cases = {
        "gathered": ((1024, 1024), "x,*", "x,*"),
        "large": ((2048, 1024), "x,*", "*,*"),
        "uneven": ((1023, 1025), "x,y", "y,x"),
        "summed": ((515, 513), "*,x;partial=y", "*,*"),
        "tiny": ((3, 5), "x,y", "*,*"),
    }
    wholes = {name: oracle.numbered(case[0], "float32") for name, case in cases.items()}
    state = {name: spread(wholes[name], Layout(case[1], SQUARE)) for name, case in cases.items()}
    targets = {name: Layout(case[2], SQUARE) for name, case in cases.items()}
    with (
        as_nccl() as nccl,
        mock.patch.object(transport, "allocate", wraps=transport.allocate) as allocate,
    ):
        moved = relayout(state, targets, max_temp_bytes=1 << 20)
    assert nccl.calls["all_gather"] == 1 and nccl.calls["batch"] > 2
    assert sum(call.args[1] == torch.uint8 for call in allocate.call_args_list) == 1
    for name, whole in wholes.items():
        assert_holds(moved[name], whole, targets[name])
    # In one round, a peer gets several messages of different sizes.
    with as_nccl():
        moved = relayout(state, Layout("*,*", SQUARE), max_temp_bytes=1 << 28)
    for name, whole in wholes.items():
        assert_holds(moved[name], whole, Layout("*,*", SQUARE))


@on_ranks(3)
def test_a_group_that_is_not_connected(rank):
    whole, line = oracle.numbered((4,), "float32"), Mesh("x=3")
    SECOND.to_device_mesh(), line.to_device_mesh()
    tensor = spread(whole, Layout("x", FIRST))
    with as_nccl(is_bound=False) as nccl:
        if rank < 2:
            with pytest.raises(ShardingError, match="pass device_id= to init_process_group"):
                relayout(tensor, SECOND)
            assert_holds(relayout(tensor, FIRST), whole, Layout("x", FIRST))
        # All three call, but rank 2 has nothing to send or receive.
        relayout({"w": tensor, "b": torch.ones(1)}, {"w": SECOND, "b": line})
        if rank < 2:
            assert_holds(relayout(tensor, SECOND), whole, Layout("x", SECOND))
    assert nccl.calls["all_reduce"] == 1


@on_ranks(4)
def test_drift_is_repaired_though_some_ranks_send_nothing(rank):
    tensor = torch.full([3], float(rank == 2))
    with as_nccl(is_bound=False):
        repair_drift(tensor)
    assert not tensor.any()


@on_ranks(4)
def test_buffers_and_results_lie_on_the_tensors_device(rank):
    SQUARE.to_device_mesh()
    whole = oracle.numbered((4, 8), "float32")
    source = Layout("x,y", SQUARE)
    for is_bound, spec in itertools.product((False, True), ("y,x", "x,*", "*,*")):
        with as_nccl(is_bound, has_devices=True):
            own = torch.tensor(oracle.shards(whole, source)[rank], device=OWN_DEVICE)
            moved = relayout(pack([own], source, whole.shape), Layout(spec, SQUARE))
        assert index_of(moved._local_tensor) == OWN_DEVICE.index
        assert_holds(moved, whole, Layout(spec, SQUARE))


@on_ranks(2)
def test_a_rank_without_tensors_uses_its_outs_device_or_the_groups(rank):
    SECOND.to_device_mesh()
    for is_bound in (False, True):
        with as_nccl(is_bound, has_devices=True):
            own = torch.full((2, 3), float(rank), device=OWN_DEVICE).t()
            out = own if rank and not is_bound else None
            moved = relayout(None if rank else own, SECOND, source=FIRST, out=out)
        if rank:
            local = moved._local_tensor if is_bound else moved
            assert index_of(local) == OWN_DEVICE.index and not local.any()
