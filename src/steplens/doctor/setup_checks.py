"""Checks of the software, the launcher and the shared folder."""

import os
import shutil
import time
from collections import Counter, defaultdict
from pathlib import Path

from steplens.core.errors import os_reason
from steplens.core.launchers import find_launch
from steplens.core.notes import format_list
from steplens.core.units import plural
from steplens.core.versions import FRAMEWORKS, parse_version
from steplens.doctor.job import DoctorJob, JobDevice
from steplens.doctor.results import CheckResult, name_ranks

# The monitor takes a rank for silent when its clock is some intervals behind.
_MAX_CLOCK_SKEW_SECONDS = 3
_VISIBLE_WITHIN_SECONDS = 5
_GPU_DRIVERS = {"NVIDIA": "/dev/nvidiactl", "AMD": "/dev/kfd"}


def check_versions(job: DoctorJob) -> CheckResult:
    settings = job.backend.settings()
    supported = FRAMEWORKS[job.backend.framework]
    version = settings[f"{job.backend.framework}_version"]
    own = f"Python {settings['python_version']}, {supported.title} {version}"
    everyone = job.gather(own)
    usual = Counter(everyone).most_common(1)[0][0]
    if odd := [rank for rank, each in enumerate(everyone) if each != usual]:
        message = f"{everyone[odd[0]]} on {name_ranks(odd)}, and {usual} on the others."
        return CheckResult("versions", "warning", message, "Use one environment for all.", odd)
    if job.is_cpu and (vendor := _gpu_vendor()):
        message = f"{own} runs on the CPU, though this machine has {vendor}'s driver."
        fix = "Install its GPU build, and check CUDA_VISIBLE_DEVICES and JAX_PLATFORMS."
        return CheckResult("versions", "warning", message, fix)
    if (parse_version(version) or supported.newest) > supported.newest:
        return CheckResult("versions", "warning", f"{own} is newer than any tested: {supported}.")
    return CheckResult("versions", "ok", f"{own}.")


def _gpu_vendor() -> str | None:
    return next((name for name, path in _GPU_DRIVERS.items() if Path(path).exists()), None)


def check_ranks(job: DoctorJob) -> CheckResult:
    listed = job.gather(job.backend.devices)
    job.devices = sorted(JobDevice(*device) for own in listed for device in own)
    # All ranks have just left the same gather.
    clocks = job.gather(time.time())
    users = defaultdict(list)
    for device in job.devices:
        if device.serial:
            users[device.host, device.serial].append(device)
    if sharing := next((devices for devices in users.values() if len(devices) > 1), None):
        ranks = [device.rank for device in sharing]
        message = f"One GPU of {sharing[0].host} is used by {name_ranks(ranks)}."
        return CheckResult("ranks", "failed", message, "Start one process for each GPU.", ranks)
    usual = sorted(clocks)[len(clocks) // 2]
    if off := [r for r, clock in enumerate(clocks) if abs(clock - usual) > _MAX_CLOCK_SKEW_SECONDS]:
        message = f"The clock of {name_ranks(off)} is {abs(clocks[off[0]] - usual):.0f} s off."
        fix = "Synchronize the hosts' clocks, or the monitor may take a rank for silent."
        return CheckResult("ranks", "warning", message, fix, off)
    if (launch := find_launch()) and not launch.world_size and job.backend.world_size == 1:
        message = f"{launch.launcher} numbers this process {launch.rank}, but it runs alone."
        fix = "If it has peers, set WORLD_SIZE, RANK, MASTER_ADDR and MASTER_PORT."
        return CheckResult("ranks", "warning", message, fix)
    return CheckResult("ranks", "ok", _describe_job(job))


def _describe_job(job: DoctorJob) -> str:
    products = Counter(device.product for device in job.devices)
    devices = format_list(f"{count} × {product}" for product, count in products.items())
    hosts = plural(len({device.host for device in job.devices}), "host")
    launch = find_launch()
    source = f", from {launch.launcher}'s variables" if launch and launch.world_size else ""
    return f"{plural(job.backend.world_size, 'rank')} on {hosts}{source}: {devices}."


def check_folder(job: DoctorJob) -> CheckResult:
    """Each rank writes a file in rank 0's folder, and looks for the next rank's."""
    rank = job.backend.rank
    world_size = job.backend.world_size
    problem = _write_mark(job.shared, rank) if rank == 0 else None
    folder, problem = job.gather([str(job.shared), problem])[0]
    job.shared = Path(folder)
    if rank and not problem:
        problem = _write_mark(job.shared, rank) if _appears(job.shared) else "it is another folder"
    if not any(job.gather(problem)) and not _appears(job.shared / f"{(rank + 1) % world_size}"):
        problem = "another rank's file does not appear in it"
    job.is_shared = not any(job.gather(problem))
    if problem:
        message = f"{job.shared.parent} cannot be used: {problem}."
        fix = "Pass as --folder, and to record and monitor as -o, one that all ranks can write to."
        return CheckResult("folder", "failed", message, fix)
    free_bytes = shutil.disk_usage(job.shared.parent).free
    shared = " by all ranks" if world_size > 1 else ""
    message = f"{job.shared.parent} can be written{shared}."
    return CheckResult("folder", "ok", message, figures={"free_bytes": free_bytes})


def _write_mark(folder: Path, rank: int) -> str | None:
    try:
        folder.mkdir(exist_ok=True)
        (folder / str(rank)).write_text("steplens doctor")
    except OSError as error:
        return os_reason(error)
    return None


def _appears(path: Path) -> bool:
    """Waits for a path that another host has made. A network file system may be slow to show it."""
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not os.path.lexists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
