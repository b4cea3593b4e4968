"""Gives each running job a folder of its own: the one asked for, or else `NAME-2`, `NAME-3`, ….

A job holds one claim on its folder, and each rank another on its own files. A claim is a numbered
file that is made exclusively, so of two that want it one wins, also on a network file system.
"""

import atexit
import itertools
import json
import os
import re
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from steplens.core.processes import Process

_CLAIMS = ".claims"
# The same in all ranks of a job. MASTER_ADDR is not: the first node may call itself localhost.
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID", "MASTER_PORT")
_RENEW_SECONDS = 5
# A claim from another machine lapses if it is not renewed for this long.
_LAPSE_SECONDS = 20
_POLL_SECONDS = 0.05
_MAX_READS = 20


@dataclass(frozen=True)
class _Owner:
    job: str
    process: Process


class Claim:
    """This rank's hold on `folder`, until `release` or the end of the process."""

    def __init__(self, folder: Path, own: list[Path], job_file: Path) -> None:
        self.folder = folder
        self.is_first = job_file in own
        """Whether this rank took the folder for its job."""
        self._own = own
        self._renewed = {*own, job_file}
        self._pid = os.getpid()
        self._is_released = threading.Event()
        threading.Thread(target=self._renew, name="steplens-claim", daemon=True).start()
        atexit.register(self.release)

    def release(self) -> None:
        if os.getpid() != self._pid or self._is_released.is_set():
            return
        self._is_released.set()
        atexit.unregister(self.release)
        for path in self._own:
            _give_up(path)

    def _renew(self) -> None:
        while not self._is_released.wait(_RENEW_SECONDS):
            for path in self._renewed:
                with suppress(OSError):
                    if path.stat().st_mtime:
                        os.utime(path)


def reply_variable(wanted: Path) -> str:
    """Names a local file in which ranks tell their launcher which folder they took."""
    return f"_STEPLENS_REPLY_{zlib.crc32(os.fsencode(wanted)):08X}"


def claim_folder(wanted: Path, use: str, rank: int, world_size: int | None) -> Claim:
    """Joins the folder that this job holds, or takes the first that no running job does.

    Claims for different uses, such as recording and monitoring, do not exclude each other.
    """
    facts = [world_size or 1, *(os.environ.get(name) for name in _JOB_VARIABLES)]
    me = _Owner(f"{zlib.crc32(repr(facts).encode()):08x}", Process.of(os.getpid()))
    held = [path for path in job_folders(wanted) if _job_in(path, use) == me.job]
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    fresh = filter(_is_spare, numbered)
    for folder in itertools.chain(held, [wanted], fresh):
        if claim := _try_folder(folder, use, rank, me):
            break
    assert claim
    if reply := os.environ.get(reply_variable(wanted)):
        with suppress(OSError), Path(reply).open("r+b") as file:
            file.write(os.fsencode(claim.folder) + b"\0")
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


def _job_in(folder: Path, use: str) -> str | None:
    with suppress(OSError):
        if owner := _live_owner(_newest(folder, use)):
            return owner.job
    return None


def _is_spare(folder: Path) -> bool:
    """A folder that no job took is the user's own, unless it is empty."""
    if not folder.is_dir():
        return not folder.exists()
    names = {path.name for path in folder.iterdir()}
    return not names or _CLAIMS in names


def _try_folder(folder: Path, use: str, rank: int, me: _Owner) -> Claim | None:
    (folder / _CLAIMS).mkdir(parents=True, exist_ok=True)
    job_file, job_owner = _take(folder, use, me, may_join=True)
    if job_owner and job_owner.job != me.job:
        return None
    # Jobs whose launchers set the same variables still differ in that each has its own rank 0.
    rank_file, rank_owner = _take(folder, f"{use}-rank{rank}", me, may_join=False)
    if rank_owner:
        if not job_owner:
            _give_up(job_file)
        return None
    return Claim(folder, [rank_file] if job_owner else [rank_file, job_file], job_file)


def _take(folder: Path, name: str, me: _Owner, may_join: bool) -> tuple[Path, _Owner | None]:
    """The claim's file, and its owner unless this call made it."""
    while True:
        newest = _newest(folder, name)
        if owner := _live_owner(newest):
            is_joined = may_join and owner.job == me.job
            if is_joined or owner.process.state() or _is_renewed(newest):
                return newest, owner
        path = newest.with_name(str(int(newest.name) + 1))
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            with path.open("x") as file:
                json.dump([me.job, *me.process], file)
            return path, None


def _newest(folder: Path, name: str) -> Path:
    """Number 0 never exists."""
    claims = folder / _CLAIMS / name
    numbers = [0]
    with suppress(FileNotFoundError):
        numbers += [int(path.name) for path in claims.iterdir() if path.name.isdecimal()]
    return claims / str(max(numbers))


def _live_owner(path: Path) -> _Owner | None:
    for _ in range(_MAX_READS):
        try:
            renewed = _renewed(path)
            is_recent = time.time() - renewed < _LAPSE_SECONDS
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
        return _Owner(str(job), process) if is_live else None
    return None


def _renewed(path: Path) -> float:
    """0 if it was given up. Opening it makes a network file system look again."""
    file = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
    try:
        return os.fstat(file).st_mtime
    finally:
        os.close(file)


def _is_renewed(path: Path) -> bool:
    """Waits to see whether an owner on another machine lives.

    Its own machine sees at once that it was killed, and all ranks of a restart must agree.
    """
    first = _renewed(path)
    until = min(first, time.time()) + _LAPSE_SECONDS
    while (latest := _renewed(path)) == first and time.time() < until:
        time.sleep(10 * _POLL_SECONDS)
    return latest > first


def _give_up(path: Path) -> None:
    """The file stays, so that no number is used twice."""
    with suppress(OSError):
        os.utime(path, (0, 0))
