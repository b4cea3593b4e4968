import os
import time
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from steplens import SteplensWarning, checkpoint
from steplens.sharding import (
    Layout,
    Mesh,
    PeerTimeoutError,
    ShardingError,
    Topology,
    create_mesh,
    get_topology,
    initialize_system,
    relayout,
    set_topology,
    shutdown_system,
    unpack,
)
from tests.sharding.processes import on_ranks


def assert_works(devices):
    mesh = create_mesh(f"x={len(devices)}")
    rows = relayout(np.arange(16, dtype="float32"), Layout("x", mesh))
    assert unpack(relayout(rows, Layout("*", mesh)))[0].tolist() == list(range(16))


def check_restarts(framework, count, **peers):
    for _ in range(2):
        devices = initialize_system(framework, **peers)
        assert len(set(devices)) == count
        assert initialize_system(framework) == initialize_system(framework, **peers) == devices
        assert_works(devices)
        assert shutdown_system() and shutdown_system() and get_topology() is None


@on_ranks(4, joined=False)
def test_torch_restarts_at_the_same_address(rank, address):
    check_restarts("torch", 4, address=address, rank=rank, world_size=4)


@on_ranks(2, joined=False)
def test_torch_reads_a_launchers_variables(rank, address):
    host, port = address.split(":")
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="2")
    assert initialize_system("torch") == [0, 1] and get_topology().island_of == (0, 0)
    with pytest.raises(ShardingError, match="runs with world_size=2, not 3; shut it down"):
        initialize_system("torch", world_size=3)
    with pytest.raises(ShardingError, match="does not fit the system's 2 devices"):
        set_topology(Topology.islands(2, 2))
    set_topology(Topology.from_hosts("ab"))
    assert get_topology().island_of == (0, 1)
    assert_works([0, 1])


def as_slurm_task(rank, address):
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS="2")
    os.environ.update(SLURM_STEP_NUM_NODES="1", MASTER_PORT=address.split(":")[1])


@on_ranks(2, joined=False)
def test_torch_joins_the_tasks_of_a_slurm_step(rank, address):
    as_slurm_task(rank, address)
    assert initialize_system("torch", world_size=1) == [0] and shutdown_system()
    assert_works(devices := initialize_system("torch"))
    assert devices == [0, 1]


@on_ranks(2, "jax", joined=False)
def test_jax_joins_the_tasks_of_a_slurm_step(rank, address):
    as_slurm_task(rank, address)
    assert_works(devices := initialize_system("jax"))
    assert len(devices) == 8 and shutdown_system()


@on_ranks(1, joined=False)
def test_one_of_many_never_acts_alone_in_silence(rank, address):
    os.environ.update(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="16")
    with pytest.raises(ShardingError, match=r"Open MPI started 16 processes, .* set MASTER_ADDR"):
        initialize_system("torch")
    with TemporaryDirectory() as folder, pytest.warns(SteplensWarning, match="saves alone"):
        checkpoint.save(f"{folder}/step", {"w": np.ones(2)})


@on_ranks(1, joined=False)
def test_each_process_takes_its_own_gpu_among_those_it_sees(rank, address):
    """Against stand-ins: no GPU is looked for."""
    import torch

    from steplens.sharding._pytorch import runtime

    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="5")
    for visible, index in ((8, 5), (1, 0)):
        with (
            mock.patch.object(runtime, "accelerator_type", lambda: "cuda"),
            mock.patch.object(torch.cuda, "device_count", return_value=visible),
            mock.patch.object(torch.cuda, "set_device") as set_device,
            mock.patch.object(runtime.dist, "init_process_group", side_effect=EOFError) as start,
            pytest.raises(EOFError),
        ):
            initialize_system("torch")
        set_device.assert_called_once_with(index)
        assert start.call_args.args == ("cpu:gloo,cuda:nccl",)
        assert start.call_args.kwargs["device_id"] == torch.device("cuda", index)


@on_ranks(1, "jax", joined=False)
def test_jax_takes_the_gpu_of_its_local_rank(rank, address):
    """Against stand-ins: no runtime starts, and nothing is looked for."""
    import jax

    from steplens.sharding._xla import runtime

    as_slurm_task(1, address)
    for variables, expected in [
        ({}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "5"}, [0]),
        ({"JAX_LOCAL_DEVICE_IDS": "2,3"}, None),
    ]:
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(runtime, "_has_plugin", lambda platform: platform == "cuda"),
            mock.patch.object(jax.distributed, "initialize", side_effect=EOFError) as start,
            pytest.raises(EOFError),
        ):
            initialize_system("jax", device_type="gpu")
        assert start.call_args.args == (address, 2, 1)
        assert start.call_args.kwargs["local_device_ids"] == expected


@on_ranks(1, joined=False)
def test_torch_alone_and_beside_the_jobs_own_group(rank, address):
    import torch.distributed as dist

    check_restarts("torch", 1)
    assert not dist.is_initialized()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    check_restarts("torch", 1)
    assert dist.is_initialized()
    initialize_system("torch")
    dist.destroy_process_group()
    assert get_topology() is None and initialize_system("torch") == [0]
    with (
        mock.patch.object(dist, "destroy_process_group", side_effect=RuntimeError("stuck")),
        pytest.warns(SteplensWarning, match="stuck"),
    ):
        assert shutdown_system() is False


@on_ranks(2, joined=False)
def test_a_new_group_on_an_old_store_hears_no_old_answers(rank, address):
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    host, port = address.split(":")
    store, whole = dist.TCPStore(host, int(port), 2, rank == 0), np.ones(2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    relayout(whole, Layout("x", Mesh("x=2")))
    dist.barrier()
    dist.destroy_process_group()
    # Gloo cannot connect twice through one store, but comparing a call needs no connection.
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)
    with pytest.raises(ShardingError, match="ranks disagree"):
        relayout(whole, Layout("x*"[rank], Mesh("x=2")))


@on_ranks(1, joined=False)
def test_torch_refusals(rank, address):
    with pytest.raises(PeerTimeoutError, match="ranks 1,2 did not join"):
        initialize_system("torch", address=address, rank=0, world_size=3, timeout=1)
    with pytest.raises(ShardingError, match="rank=3 and world_size=2"):
        initialize_system("torch", address=address, rank=3, world_size=2)
    with pytest.raises(ShardingError, match="finds no 'cuda' here; use cpu"):
        initialize_system("torch", device_type="cuda")
    assert initialize_system("torch") == [0]


@on_ranks(1, "jax", joined=False)
def test_jax_alone_and_beside_the_jobs_own_runtime(rank, address):
    import jax

    with pytest.raises(ShardingError, match="JAX cannot start"):
        initialize_system("jax", device_type="abacus")
    check_restarts("jax", 8)
    array = jax.numpy.arange(3)
    with pytest.raises(ShardingError, match="already run alone"):
        initialize_system("jax", address=address, rank=0, world_size=2)
    check_restarts("jax", 8)
    assert array.device is jax.devices()[0]


@on_ranks(2, "jax", joined=False)
def test_jax_restarts_in_two_processes(rank, address):
    check_restarts("jax", 8, address=address, rank=rank, world_size=2)


@on_ranks(2, "jax", joined=False)
def test_jax_restarts_though_the_coordinator_is_slow_to_close(rank, address):
    from jax._src.distributed import global_state

    def start():
        return initialize_system("jax", address=address, rank=rank, world_size=2)

    before = start()
    if service := global_state.service:
        global_state.service = SimpleNamespace(shutdown=lambda: time.sleep(1) or service.shutdown())
    shutdown_system()
    assert start() == before
    shutdown_system()


@on_ranks(1, "jax", joined=False)
def test_jax_takes_a_tpu_only_when_asked(rank, address):
    """Against stand-ins: no runtime starts, and nothing is looked for."""
    import jax

    places = [(1, 0, 0), (0, 0, 0), (0, 1, 0), (1, 1, 0)]
    chips = [
        SimpleNamespace(
            id=i, process_index=i % 2, platform="tpu", coords=at, core_on_chip=0, client=None
        )
        for i, at in enumerate(places)
    ]
    jax.config.update("jax_platforms", None)
    with (
        mock.patch.multiple(jax, devices=lambda: chips, process_index=int, process_count=lambda: 2),
        mock.patch.object(jax.distributed, "initialize") as detect,
    ):
        initialize_system("jax")
        assert jax.config.jax_platforms == "cpu" and not detect.called
        assert initialize_system("jax", device_type="tpu") == [0, 2, 1, 3]
        assert jax.config.jax_platforms == "tpu,cpu" and detect.called
    from steplens.sharding._xla.runtime import topology_of

    topology = topology_of(chips)
    assert (topology.shape, topology.distance(0, 2), topology.distance(0, 3)) == (
        (2, 2, 1, 1),
        2,
        1,
    )


def test_bad_arguments():
    with pytest.raises(ShardingError, match="'tensorflow' is no framework"):
        initialize_system("tensorflow")
    with pytest.raises(ShardingError, match="TPUs go through JAX"):
        initialize_system("torch", device_type="tpu")
