"""All that touches the shared folder, which may block or be full for any length of time."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from steplens.core.errors import os_reason
from steplens.core.monitoring import Settings
from steplens.fs.disk import new_file
from steplens.monitor._capture import Capturer
from steplens.monitor._digest import Digest
from steplens.monitor._folder import Folder, Incident, Status
from steplens.monitor._health import look_at, of_one_job, survey, trouble_of
from steplens.monitor._stacks import dump_on_signals
from steplens.monitor._triggers import Triggers
from steplens.record.claims import Claim, claim_folder
from steplens.record.messages import say

_MAX_WAITING_LINES, _MAX_INCIDENTS = 20_000, 50
_ROUNDS_BETWEEN_LOOKS = 3
# By then every rank that waits for the hung one has said so.
_ROUNDS_OVERDUE = 2


class Writer:
    def __init__(self, settings: Settings, digest: Digest, capturer: Capturer) -> None:
        self._settings, self._digest, self._capturer = settings, digest, capturer
        self._rank = digest.rank
        self._claim: Claim | None = None
        self._use(Path(settings.output))
        self._lines = deque[str]()
        self._status: Status | None = None
        self._triggers: Triggers | None = None
        self._header = digest.header
        self._needs_header, self._has_complained = True, False
        self._size = self._rounds = self._incidents = 0
        self._known_trouble: tuple[str, int] | None = None

    def _use(self, path: Path) -> None:
        self._folder = Folder(path)
        self._log = self._folder.log(self._rank)
        self._status_path = self._folder.of_rank(self._rank, "status")

    def _claim_folder(self, status: Status) -> None:
        wanted = self._folder.path
        self._claim = claim_folder(wanted, "monitor", self._rank, status.world_size)
        self._use(self._claim.folder)
        if self._claim.is_first and self._claim.folder != wanted:
            say(f"another job is writing to {wanted}; this one is in {self._claim.folder}")

    def post(self, lines: list[str], status: Status) -> None:
        """From any thread. What does not fit while the disk is blocked is dropped."""
        room = max(_MAX_WAITING_LINES - len(self._lines), 0)
        if len(lines) > room:
            self._digest.lose("log_lines", len(lines) - room)
        self._lines.extend(lines[:room])
        self._status = status

    def write(self) -> None:
        status, lines = self._status, [self._lines.popleft() for _ in range(len(self._lines))]
        assert status
        try:
            if not self._claim:
                self._claim_folder(status)
            if not self._triggers:
                self._folder.live.mkdir(parents=True, exist_ok=True)
                dump_on_signals(self._folder, self._rank)
                self._triggers = Triggers(
                    self._settings, self._folder, self._digest, self._capturer, self._report
                )
            while lines:
                del lines[: self._append(lines)]
            with new_file(self._status_path, is_durable=False) as file:
                file.write(status.encoded())
            self._triggers.act(status)
            self._rounds += 1
            if self._rounds % _ROUNDS_BETWEEN_LOOKS == 0 or status.state == "failed":
                self._look_out(status)
        except OSError as error:
            self._digest.lose("log_lines", len(lines))
            self._digest.lose("writes")
            self._needs_header |= bool(lines)
            if isinstance(error, FileNotFoundError):
                with suppress(OSError):
                    self._folder.live.mkdir(parents=True, exist_ok=True)
            if not self._has_complained:
                self._has_complained = True
                say(f"cannot write to {self._folder.path}: {os_reason(error)}; the job carries on")

    def release(self) -> None:
        """Leaves the folder to the next job."""
        if self._claim:
            self._claim.release()

    def _append(self, lines: list[str]) -> int:
        """How many it took. The log is two files, and the older is dropped when both are full."""
        half = self._settings.log_mb * 1e6 / 2
        count, size = 0, 0
        while count < len(lines) and (not count or size + len(lines[count]) < half / 2):
            size, count = size + len(lines[count]) + 1, count + 1
        if self._needs_header:
            self._size = self._log.stat().st_size if self._log.exists() else 0
        header = f"\n{self._header}\n"
        if self._size and self._size + size + len(header) > half:
            self._log.replace(self._folder.log(self._rank, older=True))
            self._needs_header, self._size = True, 0
        # The line before a header may have been cut short.
        opening = header[not self._size :] * self._needs_header
        data = (opening + "\n".join(lines[:count]) + "\n").encode()
        _write(self._log, data, os.O_APPEND | os.O_CREAT * self._needs_header)
        self._needs_header, self._size = False, self._size + len(data)
        if self._header != (newest := self._digest.header) and newest in lines[:count]:
            self._header = newest
        return count

    def _look_out(self, own: Status) -> None:
        """Each rank minds the next, so that the cost does not grow with the job."""
        other = self._folder.status((self._rank + 1) % (own.world_size or 1))
        if not (other and of_one_job(other, own)):
            return
        state = look_at(self._folder, other, time.time_ns()).state
        is_long_overdue = other.overdue_ns > _ROUNDS_OVERDUE * other.interval_ns
        is_hung = state == "hung" and is_long_overdue and (self._rank == 0 or own.overdue_ns <= 0)
        if not (is_hung or state in ("dead", "stopped", "silent")):
            return
        if self._known_trouble == (state, other.step):
            return
        now_ns = time.time_ns()
        if incident := trouble_of(survey(self._folder, now_ns), now_ns):
            self._known_trouble = state, other.step
            self._report(incident)

    def _report(self, incident: Incident) -> None:
        if self._incidents < _MAX_INCIDENTS:
            self._incidents += 1
            if incident.create(self._folder.incident(incident)):
                say(incident.message)


def _write(path: os.PathLike[str], data: bytes, flags: int) -> None:
    """Closing it each time is what makes it visible on a network file system."""
    file = os.open(path, os.O_WRONLY | flags, 0o666)
    try:
        while data:
            data = data[os.write(file, data) :]
    finally:
        os.close(file)
