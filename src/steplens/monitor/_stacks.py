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

from steplens.monitor._folder import Folder, Status

_DEEPEST, _TAIL_BYTES = 40, 1 << 16
_OURS = str(Path(__file__).parents[1]) + os.sep
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_SYNC = re.compile(
    r"\.(item|cpu|tolist|numpy|wait)\(\)|synchronize\(|block_until_ready\(|device_get\("
)
_dumps: dict[str, int] = {}


def stack_of(thread: int) -> list[str]:
    frame = sys._current_frames().get(thread)
    return of_frames(traceback.walk_stack(frame)) if frame else []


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


def of_frames(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return _lines((each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames)


def _lines(frames: Iterable[tuple[str, int | str, str]]) -> list[str]:
    own = [f"{file}:{line} {name}" for file, line, name in frames if not file.startswith(_OURS)]
    # The script's own lines are the outermost.
    return own if len(own) <= _DEEPEST else own[: _DEEPEST // 2] + own[-_DEEPEST // 2 :]


def dump_on_signals(folder: Folder, rank: int) -> None:
    """Needs neither the GIL nor the loop.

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


def stop_dumping() -> None:
    """Unregistering would also undo any handler that the job has set since."""
    for dump in _dumps.values():
        _redirect(dump, os.open(os.devnull, os.O_WRONLY))


def _redirect(dump: int, file: int) -> None:
    os.dup2(file, dump, inheritable=False)
    os.close(file)


def ask_for_stacks(folder: Folder, statuses: list[Status]) -> None:
    """Of running processes on this machine. One dump serves until the rank is heard from again."""
    asked = False
    for status in statuses:
        with suppress(OSError):
            dump = folder.of_rank(status.rank, "stack").stat()
            if not dump.st_size or dump.st_mtime_ns < status.time_ns:
                os.kill(status.pid, signal.SIGURG)
                asked = True
    time.sleep(0.2 * asked)


def dumped_stack(folder: Folder, status: Status, what: str) -> list[str] | None:
    """None if the rank has dumped nothing since it last wrote."""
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
    return _lines(_DUMPED_FRAME.findall(own))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=stop_dumping)
