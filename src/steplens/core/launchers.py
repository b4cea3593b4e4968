"""A process's place in its job, from the variables that its launcher set. No server is asked."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from steplens.core.processes import parent_of

SLURM = "Slurm"
OPEN_MPI = "Open MPI"
# Below Linux's ephemeral ports, which any outgoing connection may take.
_FIRST_PORT = 20000
_PORT_COUNT = 10000
_LOOPBACK = "127.0.0.1"
# Slurm's batch, extern and interactive steps have ids from here up. Each is one process.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# A process with one of these above 0 runs on a later node of its job.
_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", "PET_NODE_RANK", "LWS_WORKER_INDEX")


class Launch(NamedTuple):
    """What a launcher says of this process. What it does not say is None."""

    launcher: str
    rank: int
    world_size: int | None
    local_rank: int | None
    job: str | None
    """The same in all of the job's ranks, and different in the launcher's other jobs."""
    address: str | None
    """`host:port` at which the ranks can meet, on rank 0's machine."""


class _Variables(NamedTuple):
    launcher: str
    rank: str
    world_size: str = ""
    local_rank: str = ""
    job: tuple[str, ...] = ()


# The innermost first: a launcher passes the variables of those around it on to all its processes.
_LAUNCHERS = (
    # Also Ray Train, DeepSpeed, Accelerate and Kubeflow's PyTorchJob.
    _Variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    # Kubeflow Trainer's JAX runtime.
    _Variables("JAX", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES"),
    _Variables(
        OPEN_MPI,
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    # MPICH's and Intel MPI's Hydra.
    _Variables("MPI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    # SLURM_NTASKS is the allocation's, also in a batch script, which runs alone.
    _Variables(
        SLURM,
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
    _Variables("Kubeflow", "PROCESS_ID", "NUM_PROCESSES"),
    # An indexed Job or a JobSet. Only the API server knows its size.
    _Variables("Kubernetes", "JOB_COMPLETION_INDEX"),
)


def find_launch(variables: Mapping[str, str] = os.environ) -> Launch | None:
    """This process's rank and more, or None if no launcher has started it."""
    for names in _LAUNCHERS:
        rank = _number(variables, names.rank)
        size = _number(variables, names.world_size)
        if rank is None or not _is_in_force(names, size, variables):
            continue
        job = ".".join(variables[name] for name in names.job if name in variables) or None
        if size is not None and rank >= size:
            size = None
        address = _given_address(variables) or _derived_address(names, size, job, variables)
        local_rank = _number(variables, names.local_rank)
        return Launch(names.launcher, rank, size, local_rank, job, address)
    return None


def launcher_rank() -> tuple[int, int | None]:
    """The rank and the world size from the launcher's variables; `(0, None)` without one."""
    launch = find_launch()
    return (launch.rank, launch.world_size) if launch else (0, None)


def is_first_process() -> bool:
    """False if a launcher says that this process is not the first of its job, or of its nodes."""
    return not (launcher_rank()[0] or any(_number(os.environ, name) for name in _NODE_VARIABLES))


def _number(variables: Mapping[str, str], name: str) -> int | None:
    text = variables.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _is_in_force(names: _Variables, size: int | None, variables: Mapping[str, str]) -> bool:
    """Whether the variables describe this process, and are not there for another reason."""
    if names.launcher == SLURM:
        return size is not None and not _is_slurm_script(variables)
    if names.launcher == "MPI" and "MPI_LOCALRANKID" not in variables:
        # `srun --mpi=pmi2` sets these too, and its own variables say more.
        return _number(variables, "SLURM_STEP_NUM_TASKS") != size or size is None
    if names.launcher == "Kubeflow":
        return size is not None and "COORDINATOR_ADDRESS" in variables
    return True


def _is_slurm_script(variables: Mapping[str, str]) -> bool:
    """Whether this is a batch script. One that a task submitted has that task's step variables."""
    if (_number(variables, "SLURM_STEP_ID") or 0) >= _FIRST_SPECIAL_STEP:
        return True
    task = _number(variables, "SLURM_TASK_PID")
    with suppress(OSError):
        if task and (daemon := parent_of(task)):
            # Its title is such as `slurmstepd: [123.batch]`.
            return b".batch]" in Path(f"/proc/{daemon}/cmdline").read_bytes()
    return False


def _given_address(variables: Mapping[str, str]) -> str | None:
    for host, port in (("MASTER_ADDR", "MASTER_PORT"), ("COORDINATOR_ADDRESS", "COORDINATOR_PORT")):
        if variables.get(host) and variables.get(port):
            return f"{variables[host]}:{variables[port]}"
    return variables.get("JAX_COORDINATOR_ADDRESS") or None


def _derived_address(
    names: _Variables, size: int | None, job: str | None, variables: Mapping[str, str]
) -> str | None:
    """An address that every rank works out alike, where the launcher gives none."""
    host = variables.get("MASTER_ADDR")
    if not host and names.launcher == SLURM:
        is_one_node = _number(variables, "SLURM_STEP_NUM_NODES") == 1
        host = _LOOPBACK if is_one_node else _first_host(variables.get("SLURM_STEP_NODELIST", ""))
    elif not host and names.launcher == OPEN_MPI and size:
        host = _LOOPBACK if _number(variables, "OMPI_COMM_WORLD_LOCAL_SIZE") == size else None
    port = _number(variables, "MASTER_PORT") or _number(variables, "JAX_COORDINATOR_PORT")
    if not port and job:
        port = _FIRST_PORT + zlib.crc32(job.encode()) % _PORT_COUNT
    return f"{host}:{port}" if host and port else None


def _first_host(hosts: str) -> str:
    """The first name of a Slurm host list: `a1-03` of `a[1-2]-[03,07-09],b`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
