"""Where a rank's Python stands: from its own threads, or by a signal when they cannot run."""

import faulthandler
import linecache
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType

from steplens.monitor.folder import MonitorFolder, RankStatus

_MAX_FRAMES = 40
_TAIL_BYTES = 1 << 16
_PACKAGE_FOLDER = str(Path(__file__).parents[1]) + os.sep
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_SYNC = re.compile(
    r"\.(item|cpu|tolist|numpy|wait)\(\)|synchronize\(|block_until_ready\(|device_get\("
)
_dumps: dict[str, int] = {}


def thread_stack(thread: int) -> list[str]:
    frame = sys._current_frames().get(thread)
    return format_frames(traceback.walk_stack(frame)) if frame else []


def is_in_sync(thread: int) -> bool:
    """Whether the innermost line waits for the device. The call itself has no Python frame."""
    if not (frame := sys._current_frames().get(thread)):
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    return bool(_SYNC.search(line.partition("#")[0]))


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has launched in each of PyTorch's process groups."""
    counts = {}
    with suppress(Exception):
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        for group, name in list(world.pg_names.items()):
            with suppress(Exception):
                # The groups that one call splits off may share a name.
                key = f"{name}@{min(world.pg_group_ranks[group])}"
                counts[key] = int(group._get_sequence_number_for_group())
    return counts


def format_frames(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return _format_stack((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)


def _format_stack(frames: Iterable[tuple[str, int | str, str]]) -> list[str]:
    own = [
        f"{file}:{line} {name}"
        for file, line, name in frames
        if not file.startswith(_PACKAGE_FOLDER)
    ]
    # The script's own lines are the outermost.
    return own if len(own) <= _MAX_FRAMES else own[: _MAX_FRAMES // 2] + own[-_MAX_FRAMES // 2 :]


def dump_on_signals(folder: MonitorFolder, rank: int) -> None:
    """Has signals dump this rank's stacks to its files, which needs neither GIL nor loop.

    SIGURG harms no process that gets it by mistake. The dump on SIGTERM tells a rank that was
    asked to end from the one whose death made the launcher ask.
    """
    if not hasattr(faulthandler, "register"):
        return
    for what, number in (("stack", signal.SIGURG), ("terminated", signal.SIGTERM)):
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        file = os.open(folder.of_rank(rank, what), flags, 0o666)
        if what in _dumps:
            _redirect(_dumps[what], file)
        elif signal.getsignal(number) == signal.SIG_DFL:
            _dumps[what] = file
            # Without chaining, a system call that the signal interrupts is restarted.
            is_fatal = number == signal.SIGTERM
            faulthandler.register(number, file, all_threads=not is_fatal, chain=is_fatal)
        else:
            os.close(file)


def withdraw_stack_dump(folder: MonitorFolder, rank: int) -> None:
    """Removes the file that lets watchers send SIGURG, if the job handles that signal itself.

    LSF sends it ahead of a time limit, so a job may answer it by saving and stopping.
    """
    if hasattr(signal, "SIGURG") and signal.getsignal(signal.SIGURG) != signal.SIG_DFL:
        folder.of_rank(rank, "stack").unlink(missing_ok=True)


def stop_dumping() -> None:
    """Sends dumps to the null device. Unregistering would undo the job's later handlers."""
    for dump in _dumps.values():
        _redirect(dump, os.open(os.devnull, os.O_WRONLY))


def _redirect(dump: int, file: int) -> None:
    os.dup2(file, dump, inheritable=False)
    os.close(file)


def ask_for_stacks(folder: MonitorFolder, statuses: list[RankStatus]) -> None:
    """Signals silent local ranks to dump their stacks, once until they next write a status."""
    asked = False
    for status in statuses:
        with suppress(OSError):
            dump = folder.of_rank(status.rank, "stack").stat()
            if not dump.st_size or dump.st_mtime_ns < status.time_ns:
                os.kill(status.pid, signal.SIGURG)
                asked = True
    if asked:
        time.sleep(0.2)


def dumped_stack(folder: MonitorFolder, status: RankStatus, what: str) -> list[str] | None:
    """The stack in a rank's dump file; None if it has dumped nothing since its last status."""
    try:
        with folder.of_rank(status.rank, what).open("rb") as file:
            found = os.fstat(file.fileno())
            file.seek(max(found.st_size - _TAIL_BYTES, 0))
            text = file.read().decode(errors="replace")
    except OSError:
        return None
    if not text or (what == "stack" and found.st_mtime_ns < status.time_ns):
        return None
    own = text.rpartition(f"{status.thread:016x}")[2].partition("\n\n")[0]
    return _format_stack(_DUMPED_FRAME.findall(own))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=stop_dumping)
