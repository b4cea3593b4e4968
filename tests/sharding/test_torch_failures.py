"""Bad calls fail on every rank and before data moves. Dead ranks are named."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest

from steplens.sharding import (
    DisagreementError,
    Layout,
    Mesh,
    PeerTimeoutError,
    ShardingError,
    ShardingTypeError,
    find_drift,
    layout_of,
    pack,
    relayout,
)
from tests.sharding.processes import on_ranks

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")

from steplens.core.torch_compat import DTensor, Shard  # noqa: E402
from steplens.sharding._pytorch.transport import Transport  # noqa: E402

LINE = Mesh("x=4")
ROWS, COLUMNS = Layout("x,*", LINE), Layout("*,x", LINE)
TERMS = Layout("*,*;partial=x", LINE)


def rows(shape=(4, 8), dtype=torch.float32):
    return pack([torch.ones(shape[0] // 4, shape[1], dtype=dtype)], ROWS, shape)


@contextmanager
def refused(words, kind=ShardingError):
    with mock.patch.object(Transport, "run") as run, pytest.raises(kind, match=words):
        yield
    run.assert_not_called()


def assert_still_works():
    assert relayout(rows(), COLUMNS).full_tensor().sum() == 32


@on_ranks(4)
def test_ranks_that_disagree(rank):
    odd = rank == 2
    with refused(
        r"target of the tensor: '\*,x' on x=4 on ranks 0,1,3; 'x,\*' on x=4 on rank 2",
        DisagreementError,
    ):
        relayout(rows(), ROWS if odd else COLUMNS)
    with refused(r"shape of 'w': \(4, 8\) on ranks 0,1,3; \(4, 9\) on rank 2", DisagreementError):
        relayout({"w": rows((4, 8 + odd))}, COLUMNS)
    with refused("torch.float32 on cpu on ranks 0,1,3; torch.int32", DisagreementError):
        relayout(rows(dtype=torch.int32 if odd else torch.float32), COLUMNS)
    with refused("'b': absent on ranks 0,1,3", DisagreementError):
        relayout({"a": rows(), **({"b": rows()} if odd else {})}, COLUMNS)
    with refused("max_temp_bytes: None on ranks 0,1,3; 64 on rank 2", DisagreementError):
        relayout(rows(), COLUMNS, max_temp_bytes=64 if odd else None)
    with refused("x=4 on ranks 0,1,3; .* x=4@3,2,1,0 on rank 2", DisagreementError):
        relayout(rows(), Layout("*,x", Mesh("x=4@3-0" if odd else "x=4")))
    with refused("the operation: relayout on ranks 0,1,3; find_drift on rank 2", DisagreementError):
        find_drift(torch.ones(2)) if odd else relayout(rows(), COLUMNS)
    assert_still_works()


@on_ranks(4)
def test_one_ranks_bad_input_is_raised_on_all(rank):
    odd = rank == 1
    with refused(r"on rank 1: w: the layout 'x' has rank 1, but the shape \(4, 8\) has rank 2"):
        relayout({"w": rows()}, Layout("x", LINE) if odd else COLUMNS)
    with refused("on rank 1: a target is a Layout, .* not 'x'", ShardingTypeError):
        relayout(rows(), "x" if odd else COLUMNS)
    with refused(r"on rank 1: `out` has shape \(3,\)"):
        relayout(rows(), COLUMNS, out=torch.empty(3) if odd else None)
    with refused("on rank 1: it passed None, but holds a shard"):
        relayout(None if odd else rows(), COLUMNS, source=LINE)
    with refused("on rank 1: a rank with no tensors must say who has them"):
        relayout(None if odd else rows(), COLUMNS)
    with refused("on rank 1: a str is no tensor", ShardingTypeError):
        relayout("w" if odd else rows(), COLUMNS)
    chosen = torch.ones(2, 2 + rank)
    tensor = DTensor.from_local(
        chosen, LINE.to_device_mesh(), [Shard(1)], run_check=False, shape=(2, 14), stride=(14, 1)
    )
    with refused(
        r"on rank 0: its shard has shape \(2, 2\), .* gives this rank \(2, 4\) of \(2, 14\)"
    ):
        relayout(tensor, Layout("*,*", LINE))
    assert_still_works()


@on_ranks(4)
def test_calls_that_cannot_work(rank):
    for arguments, options, words in [
        ((rows(), Layout("match,x", LINE)), {}, "cannot match"),
        ((rows(), Layout("x,*", Mesh("x=6"))), {}, "needs ranks 4,5, but the world has 4"),
        (({"a": rows(), "b": rows()}, {"b*": COLUMNS}), {}, "no layout is given for 'a'"),
        (({"a": rows()}, {"*b": ROWS, "*": COLUMNS}), {}, "but no tensor has such a name"),
        ((pack([torch.ones(4, 8)], TERMS, (4, 8)), ROWS), {"dtype": "bf16"}, "round the terms"),
        (({"a": rows()}, {"ab": ROWS, "*": COLUMNS}), {}, "given for 'ab', but no tensor"),
        (
            (rows((4, 5)), Layout("*,x;uneven=balanced", LINE)),
            {},
            "DTensor cuts dimension 1 of size 5",
        ),
        ((rows(), rows((4, 9))), {}, r"\(4, 8\) cannot lie like one of shape \(4, 9\)"),
        ((rows(), COLUMNS), {"out": rows()}, r"`out` is \(4, 8\) as 'x,\*'"),
        ((rows(), ROWS), {"out": rows(dtype=torch.half)}, "`out` is torch.float16"),
        (({"a": rows()}, ROWS), {"out": {"b": rows()}}, "`out` has 'b', which no rank sends"),
        ((rows(), ROWS), {"dtype": "int8"}, "dtype=.* is no float"),
        ((None, ROWS), {"source": LINE}, "no rank passed tensors"),
        ((torch.ones(4, 8, device="meta"), ROWS), {}, "not meta or sparse"),
        ((rows(), ROWS), {"timeout": 0}, "timeout=0 is no time"),
    ]:
        with refused(words):
            relayout(*arguments, **options)
    with refused(r"piece of shape \(2,\), but .* gives it \(1, 8\)"):
        pack([torch.ones(2)], ROWS, (4, 8))
    with refused("a Tensor has no layout", ShardingTypeError):
        layout_of(torch.ones(2))
    assert_still_works()


@on_ranks(4)
def test_ranks_outside_both_meshes_need_not_call(rank):
    first, second = Layout("x", Mesh("x=2")), Layout("x", Mesh("x=2@1,2"))
    tensor = pack([torch.tensor([float(rank)])], first, [2])
    if rank < 3:
        with refused(r"call its to_device_mesh\(\) on every rank first"):
            relayout(tensor, second)
    second.mesh.to_device_mesh()
    for check in (True, False)[: 2 * (rank < 3)]:
        assert relayout(tensor, second, check=check).to_local().tolist() == [[], [0], [1]][rank]


@on_ranks(4)
def test_out_may_overlap_the_source(rank):
    tensor = relayout(torch.arange(16.0).reshape(4, 4), ROWS)
    out = tensor.to_local().view(4, 1)
    assert relayout(tensor, COLUMNS, out=out, max_temp_bytes=4) is out
    assert out.flatten().tolist() == list(range(rank, 16, 4))
    state = {"a": rows(), "b": 2 * rows()}
    relayout(state, ROWS, out={"a": state["b"], "b": state["a"]})
    assert [state[name].to_local().unique().item() for name in "ab"] == [2, 1]


@on_ranks(4)
def test_out_may_be_an_inference_tensor(rank):
    with torch.inference_mode():
        out = torch.zeros(4, 2)
    assert relayout(rows(), COLUMNS, out=out).sum() == 8


@on_ranks(4)
def test_after_a_missed_call_the_ranks_never_mix_two_steps(rank):
    pair = Layout("x", Mesh("x=2"))
    pair.mesh.to_device_mesh()
    for turn in (0, 1):
        if rank == turn:
            with refused("rank 1 did not join the call within", PeerTimeoutError):
                relayout(torch.ones(2), pair, timeout=0.2)
        dist.barrier()
    if rank < 2:
        with refused("rank 1 missed an earlier call", PeerTimeoutError):
            relayout(torch.ones(2), pair)


@on_ranks(4, dying=[2])
def test_a_rank_that_died_before_the_call(rank):
    tensor = rows()
    dist.barrier()
    if rank == 2:
        os._exit(1)
    with refused("did not join the call within 1 s", PeerTimeoutError):
        try:
            relayout(tensor, COLUMNS, timeout=1)
        except PeerTimeoutError as error:
            assert 2 in error.ranks and isinstance(error, TimeoutError)
            raise


@on_ranks(4, dying=[2])
def test_a_rank_that_dies_while_data_moves(rank):
    tensor = rows()
    if rank == 2:
        mock.patch.object(Transport, "_exchange", lambda *_: os._exit(1)).start()
    with pytest.raises(PeerTimeoutError, match="rank 2 died") as raised:
        relayout(tensor, COLUMNS, timeout=60)
    assert raised.value.ranks == (2,)


@on_ranks(2)
def test_a_rank_that_falls_silent(rank):
    tensor = pack([torch.ones(1)], Layout("x", Mesh("x=2")), [2])
    if rank == 0:
        with pytest.raises(PeerTimeoutError, match=r"rank 1 died or was silent for 0\.3 s"):
            relayout(tensor, Layout("*", Mesh("x=2")), timeout=0.3, check=False)


@on_ranks(2, dying=[0])
def test_the_rank_that_hosts_the_store_dies(rank):
    tensor = pack([torch.ones(1)], Layout("x", Mesh("x=2")), [2])
    if rank == 1:
        dist.send(torch.ones(1), 0)
    else:
        dist.recv(torch.ones(1), 1)
        os._exit(1)
    with pytest.raises(PeerTimeoutError, match="rank 0") as raised:
        relayout(tensor, Layout("*", Mesh("x=2")), timeout=60)
    assert raised.value.ranks == (0,)


@on_ranks(2)
def test_a_rank_outside_the_target_mesh_holds_a_sound_placeholder(rank):
    first, second = Mesh("a=1"), Mesh("b=1@1")
    for spec in ("*,*", "b,*", "*,b"):
        tensor = torch.ones(4, 6, requires_grad=True)
        moved = relayout(None if rank else tensor, Layout(spec, second), source=first, timeout=60)
        (3 * moved.to_local()).sum().backward()
        assert rank or tensor.grad.unique().tolist() == [3]
    step = None if rank else torch.tensor(7, dtype=torch.int32)
    assert relayout(step, Layout("", second), source=first).dtype == torch.int32


@on_ranks(4)
def test_an_optimizers_state_can_lie_like_another(rank):
    moved = relayout(
        {"avg": rows(), "step": torch.tensor(2.0)}, {"avg": rows(), "step": torch.tensor(0.0)}
    )
    assert moved["step"].item() == 2 and layout_of(moved["avg"]) == ROWS
