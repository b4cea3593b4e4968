"""Replicated variables, and drift within them and across ranks."""

import io
import pickle
import threading
from unittest import mock

import numpy as np
import pytest

from steplens.sharding import (
    DisagreementError,
    Drift,
    Layout,
    Mesh,
    ReplicatedVariable,
    ShardingError,
    ShardingTypeError,
    find_drift,
    pack,
    relayout,
    repair_drift,
    replica_scope,
    unpack,
)
from tests.sharding.processes import on_jax_devices, on_ranks


@pytest.fixture(params=["numpy", "torch", "jax.numpy"])
def library(request):
    return pytest.importorskip(request.param)


def variable_of(library, *values, dtype="float32"):
    copies = [library.asarray(np.array(value, dtype)) for value in values]
    return ReplicatedVariable(copies, "w")


def values(variable):
    return [copy.tolist() for copy in variable]


def test_properties(library):
    variable = variable_of(library, [1, 2], [10, 20])
    assert (variable.name, variable.shape, variable.dtype) == ("w", (2,), library.float32)
    assert variable.is_initialized() and variable.constraint is None
    assert variable.device == getattr(variable.variables[0], "device", "cpu")
    assert variable.synchronization.name == variable.aggregation.name == "NONE"
    assert variable.trainable == (library.__name__ != "torch")
    assert not variable_of(library, 1, dtype="int32").trainable
    assert ReplicatedVariable(variable.variables, constraint=abs).constraint is abs


def test_updates_reach_every_copy_and_leave_earlier_reads(library):
    variable = variable_of(library, [1, 2], [10, 20])
    before = variable.read_value()
    variable.assign_add([1, 1])
    variable -= variable
    assert values(variable) == [[0, 0], [9, 18]] and before.tolist() == [1, 2]
    variable.assign(variable.variables[1])
    variable.assign_add(variable.variables[0])
    assert values(variable) == [[18, 36], [18, 36]]


def test_use_as_a_tensor(library):
    variable = variable_of(library, [1, 2], [10, 20])
    tensor = variable.read_value()
    results = [variable + 1, 2 * variable, tensor - variable, variable @ tensor, -variable[1:]]
    assert [result.tolist() for result in results] == [[2, 3], [2, 4], [0, 0], 5, [-2]]
    assert library.sum(variable) == 3 and library.stack([variable, tensor]).shape == (2, 2)
    assert np.asarray(variable).tolist() == variable.numpy().tolist() == [1, 2]


def test_a_replica_scope_reads_its_own_copy(library):
    variable = variable_of(library, [1, 2], [10, 20])
    with replica_scope(1):
        assert variable.handle is variable.variables[1] and (variable * 1).tolist() == [10, 20]
    assert variable.handle is variable.variables[0]
    with replica_scope(2), pytest.raises(ShardingError, match="2 copies, so no replica 2"):
        variable.read_value()


def test_one_copy_is_saved(library):
    variable = variable_of(library, np.arange(4096), np.zeros(4096), np.zeros(4096))
    saved = pickle.dumps(variable)
    assert len(saved) < 4096 * 4 * 1.2
    restored, state = pickle.loads(saved), variable.state_dict()
    variable.assign(np.ones(4096, "float32"))
    variable.load_state_dict(state)
    assert values(restored) == values(variable) == [list(range(4096))] * 3


def test_bad_copies(library):
    for copies in ([], [1.0], iter([library.ones(1)]), library.ones((2, 1))):
        with pytest.raises(ShardingTypeError, match="non-empty list"):
            ReplicatedVariable(copies)
    with pytest.raises(ShardingError, match=r"one shape, not \(1,\), \(2,\)"):
        variable_of(library, [1], [1, 2])
    with pytest.raises(ShardingError, match=r"one dtype, not .*float32, .*int32"):
        ReplicatedVariable(
            [library.ones(1, dtype=dtype) for dtype in (library.float32, library.int32)]
        )


def test_a_refused_value_changes_nothing(library):
    variable = variable_of(library, [1, 2], [1, 2], dtype="int8")
    for value in ([1, 2, 3], 1, [1.5, 2], [300, 1], "ab", None, library.ones(2), [[1], [1, 2]]):
        with pytest.raises(ShardingError, match=r"w is .*int8"):
            variable.assign(value)
    assert values(variable) == [[1, 2], [1, 2]]


def test_a_failure_on_one_device_changes_nothing(library):
    variable = variable_of(library, [1, 2], [1, 2], [1, 2])
    for stage in ("place", "write"):
        real, calls = getattr(variable._ops, stage), iter(range(9))

        def failing(*arguments, real=real, calls=calls):
            if next(calls) == 2:
                raise MemoryError
            return real(*arguments)

        with mock.patch.object(variable._ops, stage, failing), pytest.raises(MemoryError):
            variable.assign_add([5, 5])
        assert values(variable) == [[1, 2]] * 3


def test_a_read_only_copy_changes_nothing():
    variable = variable_of(np, [1], [1])
    variable.variables[1].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        variable.assign([2])
    assert values(variable) == [[1], [1]]


def test_updates_from_threads_all_count():
    variable = variable_of(np, 0, 0)
    threads = [
        threading.Thread(target=lambda: [variable.assign_add(1) for _ in range(300)])
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert values(variable) == [1200, 1200]


def test_torch_parameters():
    torch = pytest.importorskip("torch")
    variable = ReplicatedVariable([torch.nn.Parameter(torch.ones(2)) for _ in range(2)])
    variable.assign([3, 4])
    with replica_scope(1):
        torch.nn.functional.linear(torch.ones(2), variable).backward()
    assert variable.trainable and [p.grad is None for p in variable] == [True, False]
    for one_sided in (torch.relu_, lambda v: torch.add(v, 1, out=v)):
        with pytest.raises(ShardingError, match="one copy only"):
            one_sided(variable)
    torch.save(variable.state_dict(), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["value"].tolist() == [3, 4]
    assert all(isinstance(p, torch.nn.Parameter) for p in pickle.loads(pickle.dumps(variable)))
    assert not ReplicatedVariable([torch.ones(2, device="meta")]).is_initialized()


@on_jax_devices
def test_jax_copies_join_into_one_handle():
    import jax

    devices = jax.devices()[5:1:-1]
    variable = ReplicatedVariable([jax.device_put(np.float32([d.id]), d) for d in devices])
    handle = variable.handle
    addresses = [
        [piece.unsafe_buffer_pointer() for piece in own] for own in (unpack(handle), variable)
    ]
    assert handle.is_fully_replicated and addresses[0] == addresses[1]
    variable.assign(jax.jit(lambda w: w * 0 + 7)(handle))
    for own in (variable, pickle.loads(pickle.dumps(variable))):
        assert values(own) == [[7]] * 4 and [copy.device for copy in own] == devices
    with pytest.raises(ShardingError, match="it is traced"):
        jax.jit(variable.assign)(handle)
    variable.variables[1].delete()
    assert not variable.is_initialized()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_any_small_change_is_drift(library, dtype):
    good = np.random.default_rng(0).normal(size=3 * 4096 + 3).astype(dtype)
    flipped = [good.copy() for _ in range(3)]
    for copy, at in zip(flipped, (0, 5000, -1), strict=True):
        copy.view(np.uint8)[at] ^= 1
    rows_swapped = np.concatenate([good[4096:8192], good[:4096], good[8192:]])
    for bad in (*flipped, -good, np.roll(good, 1), rows_swapped):
        assert find_drift(variable_of(library, good, bad, good, dtype=dtype)) == [
            Drift("w", (1,), (0, 2))
        ]


def test_drift_goes_by_bits(library):
    assert find_drift(variable_of(library, np.nan, np.nan)) == []
    assert find_drift(variable_of(library, [], [])) == []
    assert find_drift(variable_of(library, 0.0, -0.0)) == [Drift("w", (0, 1), ())]


def test_repair_takes_the_majority_or_changes_nothing(library):
    model = {"a": [variable_of(library, 9, 1, 1)], "b": variable_of(library, 1, 2)}
    assert list(map(str, find_drift(model))) == [
        "'a.0' differs on replica 0 from replicas 1,2",
        "'b' differs among replicas 0,1, with no majority",
    ]
    with pytest.raises(ShardingError, match=r"'b' .* no majority"):
        repair_drift(model)
    assert values(model["a"][0]) == [9, 1, 1]
    assert values(repair_drift(model["a"])[0]) == [1, 1, 1]


def test_nothing_to_compare():
    with pytest.raises(ShardingTypeError, match="no copies to compare"):
        find_drift({"w": np.ones(2)})


@on_ranks(6)
def test_drift_in_a_model_across_ranks(rank):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Linear(3, 2))
    state = {"model": model, "shard": relayout(torch.arange(7.0), Layout("x", Mesh("x=2,y=3")))}
    good = model[1].weight.clone()
    assert find_drift(state) == []
    if rank in (0, 4):
        model[1].weight.data[1, 2] += rank + 1e-6
    if rank == 5:
        state["shard"].to_local()[0] = -1
    assert find_drift(state) == [
        Drift("model.1.weight", (0, 4), (1, 2, 3, 5)),
        Drift("shard", (5,), (3, 4)),
    ]
    if rank in (1, 2):
        assert find_drift(model, ranks=[2, 1]) == []
    assert repair_drift(state) is state and torch.equal(model[1].weight, good)
    assert state["shard"].to_local().tolist() == [[0, 1, 2, 3], [4, 5, 6]][rank // 3]
    with pytest.raises(
        DisagreementError, match=r"shape of 'w': \(2,\) on ranks 0-4; \(3,\) on rank 5"
    ):
        find_drift({"w": torch.ones(2 + (rank == 5))})


@on_jax_devices
def test_drift_among_jax_devices():
    layout = Layout("x", Mesh("x=2,y=4"))
    pieces = [np.float32([device // 4, 2 if device in (1, 6) else 1]) for device in range(8)]
    import jax.numpy as jnp

    state = {"w": pack(pieces, layout, [4]), "step": 3, "v": variable_of(jnp, 1, 1)}
    assert repair_drift(state)["v"] is state["v"]
    assert find_drift(state) == [Drift("w", (1,), (0, 2, 3)), Drift("w", (6,), (4, 5, 7))]
    assert [p.tolist() for p in unpack(repair_drift(state)["w"])] == [[0, 1]] * 4 + [[1, 1]] * 4


def test_pytorchs_initialisers_are_refused_and_narrow_floats_reach_numpy():
    torch = pytest.importorskip("torch")
    variable = ReplicatedVariable([torch.full([2], 1.5, dtype=torch.bfloat16) for _ in range(2)])
    with pytest.raises(ShardingError, match="one copy only"):
        torch.nn.init.uniform_(variable)
    assert (variable.numpy().dtype.name, variable.numpy().tolist()) == ("bfloat16", [1.5, 1.5])


def test_the_names_in_stored_pickles_stay_where_they_are():
    mesh = Mesh("x=2")
    stored = pickle.dumps([ReplicatedVariable([np.ones(1)]), Layout("x", mesh)], protocol=0)
    for name in ("_variable\n_revived", "_layout\nLayout", "_mesh\nMesh"):
        assert f"steplens.sharding.{name}\n".encode() in stored
