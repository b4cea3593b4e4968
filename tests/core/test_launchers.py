"""Slurm's and Open MPI's variables are as 22.05 and 4.1 set them; the rest follow their sources."""

import subprocess
import sys

import pytest

from steplens.core.launchers import find_launch, is_first_process


def variables(text):
    return dict(pair.split("=") for pair in text.split())


BATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8"
STEP = (
    f"{BATCH} SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=8 "
    "SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[08-09]"
)
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=91"
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", None),
        (BATCH, None),
        (f"{STEP} SLURM_STEP_ID=4294967290", None),
        (STEP, ("Slurm", 5, 8, 1)),
        (f"{STEP} PMI_RANK=5 PMI_SIZE=8", ("Slurm", 5, 8, 1)),
        (f"{STEP} RANK=21 WORLD_SIZE=32 LOCAL_RANK=2", ("torchrun", 21, 32, 2)),
        (f"{STEP} PMI_RANK=6 PMI_SIZE=8 MPI_LOCALRANKID=0", ("MPI", 6, 8, 0)),
        (f"{BATCH} {OPEN_MPI}", ("Open MPI", 3, 4, 1)),
        (f"{STEP} {OPEN_MPI}", ("Open MPI", 3, 4, 1)),
        ("JOB_COMPLETION_INDEX=3", ("Kubernetes", 3, None, None)),
        ("JOB_COMPLETION_INDEX=3 RANK=25 WORLD_SIZE=32", ("torchrun", 25, 32, None)),
        ("JOB_COMPLETION_INDEX=1 JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=2", ("JAX", 1, 2, None)),
        ("PROCESS_ID=1 NUM_PROCESSES=2 COORDINATOR_ADDRESS=a", ("Kubeflow", 1, 2, None)),
        ("PROCESS_ID=4711 NUM_PROCESSES=2", None),
        ("RANK=high WORLD_SIZE=2", None),
        ("RANK=8 WORLD_SIZE=2", ("torchrun", 8, None, None)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(text, expected):
    launch = find_launch(variables(text))
    assert (launch and launch[:4]) == expected


@pytest.mark.parametrize(
    ("text", "host"),
    [
        (STEP, "gpu08"),
        (f"{STEP} SLURM_STEP_NODELIST=a[1-2]-[03,07-09],b", "a1-03"),
        (f"{STEP} SLURM_STEP_NODELIST=left,right[1,2]", "left"),
        (f"{STEP} SLURM_STEP_NUM_NODES=1", "127.0.0.1"),
        (f"{STEP} MASTER_ADDR=head", "head"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", "127.0.0.1"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2", None),
        ("PROCESS_ID=1 NUM_PROCESSES=2 COORDINATOR_ADDRESS=a COORDINATOR_PORT=6666", "a"),
    ],
)
def test_ranks_meet_on_the_first_host(text, host):
    address = find_launch(variables(text)).address
    assert (address and address.partition(":")[0]) == host


def test_a_steps_ranks_agree_on_a_port_that_the_next_step_does_not_take():
    def address(more):
        return find_launch(variables(f"{STEP} {more}")).address

    assert address("") == address("SLURM_PROCID=0") != address("SLURM_STEP_ID=3")
    assert address("MASTER_PORT=1234") == "gpu08:1234"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("step", "is_task"), [("7.2", True), ("7.batch", False)])
def test_a_batch_script_that_a_task_submitted_runs_alone(step, is_task):
    daemon = ["sh", "-c", "exec 3<&0; cat <&3 & echo $!; wait", f"slurmstepd: [{step}]"]
    with subprocess.Popen(daemon, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        task = int(process.stdout.readline())
        assert bool(find_launch(variables(f"{STEP} SLURM_TASK_PID={task}"))) == is_task


@pytest.mark.parametrize("name", ["RANK", "NODE_RANK", "PET_NODE_RANK", "JOB_COMPLETION_INDEX"])
def test_only_the_first_process_reports(monkeypatch, name):
    monkeypatch.setenv(name, "0")
    assert is_first_process()
    monkeypatch.setenv(name, "1")
    assert not is_first_process()
