"""Which folder the processes of a job meet in."""

import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

from steplens.core.errors import SteplensError, os_reason
from steplens.core.processes import Process
from steplens.metrics._registry import FOLDER_VARIABLE, REGISTRY

# Set by launchers that are the parent of all of a machine's ranks.
_SIBLING_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
_IN_MEMORY = Path("/dev/shm")


def share(folder: str | os.PathLike[str] | None = None) -> Path:
    """Merges this process's metrics with those of the others that share `folder`.

    Its children share it too. The default is `STEPLENS_METRICS_DIR`, or else a folder in memory
    for this process, or for all that `torchrun`, Slurm, MPI or `multiprocessing` started here.
    """
    chosen = folder or REGISTRY.folder or os.environ.get(FOLDER_VARIABLE)
    try:
        from steplens.metrics._slots import Slot

        path = Path(chosen).expanduser().absolute() if chosen else _default_folder()
        if str(path) != REGISTRY.folder:
            REGISTRY.share(str(path), Slot.claim(path))
    except ImportError:
        raise SteplensError("sharing metrics between processes needs Linux or macOS") from None
    except OSError as error:
        raise SteplensError(
            f"cannot share metrics in {chosen or error.filename or 'memory'}: {os_reason(error)}; "
            f"set {FOLDER_VARIABLE} to a local folder"
        ) from None
    os.environ[FOLDER_VARIABLE] = str(path)
    return path


def _default_folder() -> Path:
    """A folder in memory that lasts as long as its owner, or any process that records in it."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and (parent := multiprocessing.parent_process()):
        pid = parent.pid
    else:
        pid = os.getppid() if os.environ.keys() & _SIBLING_VARIABLES else os.getpid()
    root = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else Path(tempfile.gettempdir())
    home = root / f"steplens-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    found = home.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(0, "It belongs to another user", str(home))
    for folder in home.iterdir():
        if _is_abandoned(folder):
            shutil.rmtree(folder, ignore_errors=True)
    owner = Process.of(pid)
    return home / f"{owner.machine}-{owner.pid}-{owner.started}"


def _is_abandoned(folder: Path) -> bool:
    from steplens.metrics._slots import SUFFIX, is_taken

    try:
        machine, pid, started = folder.name.split("-")
        is_gone = Process(machine, int(pid), int(started)).state() == "gone"
        return is_gone and not any(map(is_taken, folder.glob(f"*{SUFFIX}")))
    except (ValueError, OSError):
        return False
