"""Writes a rank's log and status to the shared folder, which may block or be full."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from steplens.core.errors import os_reason
from steplens.core.monitoring import MonitorSettings
from steplens.fs.disk import new_file
from steplens.monitor._aggregator import Aggregator
from steplens.monitor._capture import Capturer
from steplens.monitor._health import check_rank, check_ranks, find_incident, is_same_job
from steplens.monitor._stacks import dump_on_signals
from steplens.monitor._triggers import CaptureScheduler
from steplens.monitor.folder import Incident, MonitorFolder, RankStatus
from steplens.record.folder import FolderClaim, claim_folder
from steplens.record.messages import log

_MAX_WAITING_LINES = 20_000
_MAX_INCIDENTS = 50
_ROUNDS_BETWEEN_PEER_CHECKS = 3
# By then every rank that waits for the hung one has said so.
_ROUNDS_OVERDUE = 2


class FolderWriter:
    def __init__(
        self, settings: MonitorSettings, aggregator: Aggregator, capturer: Capturer
    ) -> None:
        self._settings = settings
        self._aggregator = aggregator
        self._capturer = capturer
        self._rank = aggregator.rank
        self._claim: FolderClaim | None = None
        self._use(Path(settings.output))
        self._lines = deque[str]()
        self._status: RankStatus | None = None
        self._scheduler: CaptureScheduler | None = None
        self._header = aggregator.header
        self._needs_header = True
        self._has_warned = False
        self._size = self._rounds = self._incidents = 0
        self._known_incident: tuple[str, int] | None = None

    def _use(self, path: Path) -> None:
        self._folder = MonitorFolder(path)
        self._log = self._folder.log(self._rank)
        self._status_path = self._folder.of_rank(self._rank, "status")

    def _claim_folder(self, status: RankStatus) -> None:
        wanted = self._folder.path
        self._claim = claim_folder(wanted, "monitor", self._rank, status.world_size)
        self._use(self._claim.folder)
        if self._claim.is_first and self._claim.folder != wanted:
            log(f"another job is writing to {wanted}; this one is in {self._claim.folder}")

    def post(self, lines: list[str], status: RankStatus) -> None:
        """Queues lines and a status from any thread. Overflow on a blocked disk is dropped."""
        room = max(_MAX_WAITING_LINES - len(self._lines), 0)
        if len(lines) > room:
            self._aggregator.count_lost("log_lines", len(lines) - room)
        self._lines.extend(lines[:room])
        self._status = status

    def write(self) -> None:
        status = self._status
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        assert status
        try:
            if not self._claim:
                self._claim_folder(status)
            if not self._scheduler:
                self._folder.live.mkdir(parents=True, exist_ok=True)
                dump_on_signals(self._folder, self._rank)
                self._scheduler = CaptureScheduler(
                    self._settings, self._folder, self._aggregator, self._capturer, self._report
                )
            while lines:
                del lines[: self._append(lines)]
            with new_file(self._status_path, is_durable=False) as file:
                file.write(status.encoded())
            self._scheduler.act(status)
            self._rounds += 1
            if self._rounds % _ROUNDS_BETWEEN_PEER_CHECKS == 0 or status.state == "failed":
                self._check_next_rank(status)
        except OSError as error:
            self._aggregator.count_lost("log_lines", len(lines))
            self._aggregator.count_lost("writes")
            self._needs_header |= bool(lines)
            if isinstance(error, FileNotFoundError):
                with suppress(OSError):
                    self._folder.live.mkdir(parents=True, exist_ok=True)
            if not self._has_warned:
                self._has_warned = True
                log(f"cannot write to {self._folder.path}: {os_reason(error)}; the job carries on")

    def release(self) -> None:
        """Releases the claim on the folder."""
        if self._claim:
            self._claim.release()

    def _append(self, lines: list[str]) -> int:
        """Appends some lines and returns how many. The log rotates between two files."""
        half = self._settings.log_mb * 1e6 / 2
        count = 0
        size = 0
        while count < len(lines) and (not count or size + len(lines[count]) < half / 2):
            size = size + len(lines[count]) + 1
            count = count + 1
        if self._needs_header:
            self._size = self._log.stat().st_size if self._log.exists() else 0
        header = f"\n{self._header}\n"
        if self._size and self._size + size + len(header) > half:
            self._log.replace(self._folder.log(self._rank, older=True))
            self._needs_header = True
            self._size = 0
        # The line before a header may have been cut short.
        opening = (header if self._size else header[1:]) if self._needs_header else ""
        data = (opening + "\n".join(lines[:count]) + "\n").encode()
        _write(self._log, data, os.O_APPEND | (os.O_CREAT if self._needs_header else 0))
        self._needs_header = False
        self._size += len(data)
        if self._header != (newest := self._aggregator.header) and newest in lines[:count]:
            self._header = newest
        return count

    def _check_next_rank(self, own: RankStatus) -> None:
        """Reports a stopped next rank. Checking only one keeps the cost flat as jobs grow."""
        other = self._folder.status((self._rank + 1) % (own.world_size or 1))
        if not (other and is_same_job(other, own)):
            return
        state = check_rank(self._folder, other, time.time_ns()).state
        is_long_overdue = other.overdue_ns > _ROUNDS_OVERDUE * other.interval_ns
        is_hung = state == "hung" and is_long_overdue and (self._rank == 0 or own.overdue_ns <= 0)
        if not (is_hung or state in ("dead", "stopped", "silent")):
            return
        if self._known_incident == (state, other.step):
            return
        now_ns = time.time_ns()
        if incident := find_incident(check_ranks(self._folder, now_ns), now_ns):
            self._known_incident = state, other.step
            self._report(incident)

    def _report(self, incident: Incident) -> None:
        if self._incidents < _MAX_INCIDENTS:
            self._incidents += 1
            if incident.create(self._folder.incident(incident)):
                log(incident.message)


def _write(path: os.PathLike[str], data: bytes, flags: int) -> None:
    """Writes and closes the file, since a network file system shows data only after a close."""
    file = os.open(path, os.O_WRONLY | flags, 0o666)
    try:
        while data:
            data = data[os.write(file, data) :]
    finally:
        os.close(file)
