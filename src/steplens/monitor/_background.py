"""The monitor's threads. One each for the disk and the sensors, since either may block."""

import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from steplens import metrics
from steplens.core.errors import SteplensError
from steplens.core.monitoring import Settings
from steplens.monitor._capture import Capturer
from steplens.monitor._digest import Digest
from steplens.monitor._evaluation import ProgressWatch
from steplens.monitor._stacks import of_frames, stop_dumping
from steplens.monitor._writer import Writer
from steplens.record.messages import harmlessly, one_line

_ROUNDS_BETWEEN_READINGS = 3
_SECONDS_BETWEEN_LOOKS = 2.0
_SECONDS_BETWEEN_LATE_LOOKS = 0.25
_SECONDS_TO_END, _SECONDS_TO_STORE = 3, 60


class Background:
    def __init__(
        self, settings: Settings, digest: Digest, capturer: Capturer, progress: ProgressWatch
    ) -> None:
        self._progress = progress
        self._settings, self._digest, self._capturer = settings, digest, capturer
        self._writer = Writer(settings, digest, capturer)
        self._server: metrics.Server | None = None
        self._is_ending, self._has_posted = threading.Event(), threading.Semaphore(0)
        self._is_last_round = False
        self._digesting = _started(self._keep_digesting)
        self._writing = _started(self._keep_writing)
        self._looking = _started(self._keep_looking)
        _started(self._keep_sensing)

    def end(self, error: BaseException | None) -> None:
        """Waits a little for the last write, but not for a disk that is blocked."""
        has_trace = bool(self._capturer.taken)
        self._is_ending.set()
        self._digesting.join(_SECONDS_TO_END)
        self._looking.join(_SECONDS_TO_END)
        lines = self._digest.lines()
        status = replace(self._digest.status(), state="finished", stack=[], is_evaluating=False)
        if error:
            stack = of_frames(reversed(list(traceback.walk_tb(error.__traceback__))))
            status = replace(status, state="failed", error=one_line(error), stack=stack)
        self._digest.exported.running.set(error is not None)
        self._digest.exported.evaluating.set(False)
        self._writer.post(lines, status)
        self._is_last_round = True
        self._has_posted.release()
        self._writing.join(_SECONDS_TO_STORE if has_trace else _SECONDS_TO_END)
        stop_dumping()
        if self._server:
            self._server.close()

    def _keep_digesting(self) -> None:
        while True:
            self._writer.post(self._digest.lines(), self._digest.status())
            self._has_posted.release()
            if self._is_ending.wait(self._settings.interval_seconds):
                return

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            self._has_posted.acquire()
            while self._has_posted.acquire(blocking=False):
                pass
            is_last = self._is_last_round
            self._writer.write()
        self._writer.release()

    def _keep_looking(self) -> None:
        seconds = _SECONDS_BETWEEN_LOOKS
        while not self._is_ending.wait(min(seconds, self._settings.interval_seconds)):
            is_late = self._progress.look(self._digest.waited_ns(), self._digest.pauses.usual()[0])
            seconds = _SECONDS_BETWEEN_LATE_LOOKS if is_late else _SECONDS_BETWEEN_LOOKS
        self._progress.stop()

    def _keep_sensing(self) -> None:
        self._find_peak()
        while True:
            self._serve()
            self._digest.inbox.append(self._digest.sensors.read())
            if self._is_ending.wait(_ROUNDS_BETWEEN_READINGS * self._settings.interval_seconds):
                return

    def _find_peak(self) -> None:
        if self._digest.peak_tflops or not (names := self._digest.sensors.device_names):
            return
        # Under the launcher, the job's Python may lack what the catalogue needs.
        with suppress(ImportError):
            from steplens.devices.catalogue import recognise

            if (device := recognise(names[0])) and (
                peak := device.bf16_tflops or device.fp16_tflops
            ):
                self._digest.peak_tflops = peak * len(names)

    def _serve(self) -> None:
        """One rank of each machine gets the port, and another takes over if that one ends."""
        if self._settings.port and not self._server:
            with suppress(SteplensError):
                self._server = metrics.serve(self._settings.port, self._settings.host)
            self._digest.is_serving = self._server is not None


def _started(loop: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        with harmlessly("go on monitoring"):
            loop()

    thread = threading.Thread(target=run, name="steplens-monitor", daemon=True)
    thread.start()
    return thread
