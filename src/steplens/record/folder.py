"""The output folder of a recording or a monitor: claiming it, and storing files in it.

Each running job gets a folder of its own: the one asked for, or else `NAME-2`, `NAME-3`, ….
A job holds one claim on its folder, and each rank another on its own files. A claim is a numbered
file that is created exclusively, so only one of two rivals wins, on a network file system too.
"""

import atexit
import gzip
import itertools
import json
import os
import re
import shutil
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from steplens.core.launchers import find_launch
from steplens.core.processes import Process
from steplens.core.recording import SUFFIX, VERSION
from steplens.fs.disk import new_file

TORCH_SUFFIX = ".pt.trace.json.gz"
JAX_SUFFIX = ".xplane.pb"
_CLAIMS = ".claims"
# The same in all ranks of a job. MASTER_ADDR is not: the first node may call itself localhost.
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID", "MASTER_PORT")
_RENEW_SECONDS = 5
# A claim from another machine lapses if it is not renewed for this long.
_EXPIRY_SECONDS = 20
_POLL_SECONDS = 0.05
_MAX_READS = 20


class _ClaimOwner(NamedTuple):
    job: str
    process: Process


class FolderClaim:
    """This rank's hold on `folder`, until `release` or the end of the process."""

    def __init__(self, folder: Path, own: list[Path], job_file: Path) -> None:
        self.folder = folder
        self.is_first = job_file in own
        """Whether this rank took the folder for its job."""
        self._own = own
        self._renewed = {*own, job_file}
        self._pid = os.getpid()
        self._is_released = threading.Event()
        # Python 3.12 starts no thread once the job is ending, and then nothing needs renewing.
        with suppress(RuntimeError):
            threading.Thread(target=self._renew, name="steplens-claim", daemon=True).start()
        atexit.register(self.release)

    def release(self) -> None:
        if os.getpid() != self._pid or self._is_released.is_set():
            return
        self._is_released.set()
        atexit.unregister(self.release)
        for path in self._own:
            _release_file(path)

    def _renew(self) -> None:
        while not self._is_released.wait(_RENEW_SECONDS):
            for path in self._renewed:
                with suppress(OSError):
                    if path.stat().st_mtime:
                        os.utime(path)


def launch_variable(wanted: Path) -> str:
    """Holds an id with which ranks mark the folder that they took, for their launcher to find."""
    return f"_STEPLENS_LAUNCH_{zlib.crc32(os.fsencode(wanted)):08X}"


def take_launch_mark(wanted: Path, launch_id: str) -> Path | None:
    """Removes a launch's mark, and returns the folder that had it. Any node may have made it."""
    for folder in job_folders(wanted):
        with suppress(OSError):
            (folder / _CLAIMS / f"launch-{launch_id}").unlink()
            return folder
    return None


def claim_folder(wanted: Path, use: str, rank: int, world_size: int | None) -> FolderClaim:
    """Joins the folder that this job holds, or takes the first that no running job does.

    Claims for different uses, such as recording and monitoring, do not exclude each other.
    """
    facts = [world_size or 1, *(os.environ.get(name) for name in _JOB_VARIABLES)]
    # A launcher that started only some of the ranks has another id for the rest.
    if (launch := find_launch()) and launch.job and launch.world_size == world_size:
        facts.append(launch.job)
    me = _ClaimOwner(f"{zlib.crc32(repr(facts).encode()):08x}", Process.of(os.getpid()))
    held = [path for path in job_folders(wanted) if _job_holding(path, use) == me.job]
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    for folder in itertools.chain(held, [wanted], filter(_is_available, numbered)):
        if claim := _try_folder(folder, use, rank, me):
            break
    assert claim
    if launch_id := os.environ.get(launch_variable(wanted)):
        with suppress(OSError):
            (claim.folder / _CLAIMS / f"launch-{launch_id}").touch()
    return claim


def job_folders(first: Path) -> list[Path]:
    """`first`, and the folders beside it that jobs took because it was in use."""
    pattern = re.compile(re.escape(first.name) + r"-(\d{1,9})")
    numbered = []
    with suppress(OSError):
        for path in first.parent.iterdir():
            if (match := pattern.fullmatch(path.name)) and (path / _CLAIMS).is_dir():
                numbered.append((int(match[1]), path))
    return [first, *(path for _, path in sorted(numbered))]


def _job_holding(folder: Path, use: str) -> str | None:
    with suppress(OSError):
        if owner := _live_owner(_newest_claim(folder, use)):
            return owner.job
    return None


def _is_available(folder: Path) -> bool:
    """Whether a job may use this folder: it is absent, empty, or an earlier job's."""
    if not folder.is_dir():
        return not folder.exists()
    names = {path.name for path in folder.iterdir()}
    return not names or _CLAIMS in names


def _try_folder(folder: Path, use: str, rank: int, me: _ClaimOwner) -> FolderClaim | None:
    (folder / _CLAIMS).mkdir(parents=True, exist_ok=True)
    job_file, job_owner = _acquire(folder, use, me, may_join=True)
    if job_owner and job_owner.job != me.job:
        return None
    # Jobs whose launchers set the same variables still differ in that each has its own rank 0.
    rank_file, rank_owner = _acquire(folder, f"{use}-rank{rank}", me, may_join=False)
    if rank_owner:
        if not job_owner:
            _release_file(job_file)
        return None
    return FolderClaim(folder, [rank_file] if job_owner else [rank_file, job_file], job_file)


def _acquire(
    folder: Path, name: str, me: _ClaimOwner, may_join: bool
) -> tuple[Path, _ClaimOwner | None]:
    """Returns the claim's file and its owner; the owner is None if this call acquired it."""
    while True:
        newest = _newest_claim(folder, name)
        if owner := _live_owner(newest):
            is_joined = may_join and owner.job == me.job
            if is_joined or owner.process.state() or _wait_for_renewal(newest):
                return newest, owner
        path = newest.with_name(str(int(newest.name) + 1))
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            with path.open("x") as file:
                json.dump([me.job, *me.process], file)
            return path, None


def _newest_claim(folder: Path, name: str) -> Path:
    """The claim file with the highest number, or the absent file `0` if there is no claim."""
    claims = folder / _CLAIMS / name
    numbers = [0]
    with suppress(FileNotFoundError):
        numbers += [int(path.name) for path in claims.iterdir() if path.name.isdecimal()]
    return claims / str(max(numbers))


def _live_owner(path: Path) -> _ClaimOwner | None:
    for _ in range(_MAX_READS):
        try:
            renewed = _renewal_time(path)
            is_recent = time.time() - renewed < _EXPIRY_SECONDS
            if not renewed:
                return None
            job, machine, pid, started = json.loads(path.read_bytes())
            process = Process(str(machine), int(pid), int(started))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            if not is_recent:
                return None
            # Its owner may be writing it.
            time.sleep(_POLL_SECONDS)
            continue
        state = process.state()
        is_live = is_recent if state is None else state != "gone"
        return _ClaimOwner(str(job), process) if is_live else None
    return None


def _renewal_time(path: Path) -> float:
    """The claim's mtime, 0 once released. Opening it refreshes a network file system's cache."""
    file = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
    try:
        return os.fstat(file).st_mtime
    finally:
        os.close(file)


def _wait_for_renewal(path: Path) -> bool:
    """Waits to see whether an owner on another machine lives.

    Its own machine sees at once that it was killed, and all ranks of a restart must agree.
    """
    first = _renewal_time(path)
    until = min(first, time.time()) + _EXPIRY_SECONDS
    while (latest := _renewal_time(path)) == first and time.time() < until:
        time.sleep(10 * _POLL_SECONDS)
    return latest > first


def _release_file(path: Path) -> None:
    """Releases a claim by zeroing its mtime. The file stays, so that no number is reused."""
    with suppress(OSError):
        os.utime(path, (0, 0))


def archive_earlier(folder: Path, rank: str = "*") -> None:
    """Moves earlier files into a folder named by their time, on which all nodes agree.

    Raises `OSError` if they cannot be moved, so that nothing is written over them.
    """
    earlier = [f for s in (SUFFIX, TORCH_SUFFIX, JAX_SUFFIX) for f in folder.glob(f"rank{rank}{s}")]
    # With no such file, or one that another rank has just moved, there is nothing to do.
    with suppress(FileNotFoundError, ValueError):
        when = time.localtime(min(file.stat().st_mtime for file in earlier))
        target = folder / time.strftime("earlier-%Y%m%d-%H%M%S", when)
        while any((target / file.name).exists() for file in earlier):
            target = target.with_name(f"{target.name}+")
        target.mkdir(exist_ok=True)
        for file in earlier:
            with suppress(FileNotFoundError):
                file.rename(target / file.name)


def store_trace(trace: Path, path: Path) -> None:
    """Copies a trace from the profiler's scratch folder, with gzip if `path` ends in `.gz`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with trace.open("rb") as source, new_file(path) as file:
        if path.suffix == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as packed:
                shutil.copyfileobj(source, packed, 1 << 20)
        else:
            shutil.copyfileobj(source, file, 1 << 20)


def store_metadata(folder: Path, facts: dict[str, object]) -> None:
    with new_file(folder / f"rank{facts['rank']}{SUFFIX}") as file:
        file.write(json.dumps({"version": VERSION, **facts}, indent=1).encode() + b"\n")
