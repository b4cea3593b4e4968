"""Holds steps back until the device has done their work, and gives them that work's time."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from statistics import median_low
from typing import Any

from steplens.core.monitoring import DEVICE
from steplens.core.units import MS, SECOND
from steplens.monitor._clock import Marks, StepNote, lengths, marks_of
from steplens.monitor._fences import Fences
from steplens.record.messages import one_line, say

# A fence costs some microseconds, so steps quicker than this share one.
_FENCE_EVERY_NS = 20 * MS
_MAX_BATCHES = 10_000
_RECENT_BATCHES = 5
# Steps that share a fence share its time evenly, unless that is this many times the usual step.
_MAX_EVEN_SHARE = 1.5
_MIN_PATIENCE_SECONDS = 3
_PATIENCE_STEPS = 5
# For the last few steps: a fence placed at closing would time what followed the loop too.
_TOO_LATE = object()

Batch = list[tuple[int, Any]]
"""When each step's host part ended, and its note. A step that was not timed has something else."""


class DeviceQueue:
    """A step ends at the latest of its host part's end, its work's end and the last step's end."""

    def __init__(self, fences: Fences, deliver: Callable[[Any], None]) -> None:
        self._fences: Fences | None = fences
        self._rest_seconds = fences.rest_seconds
        self._deliver = deliver
        self._batch: Batch = []
        self._batches = SimpleQueue[tuple[Batch, Any] | None]()
        self._fenced_ns = 0
        self._end_ns = 0
        self._recent = deque[int](maxlen=_RECENT_BATCHES)
        self._step_ns = _FENCE_EVERY_NS
        self._is_closing = threading.Event()
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="steplens-monitor", daemon=True)
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._batches.qsize() >= _MAX_BATCHES

    def add(self, note: Any, now_ns: int, needs_fence: bool, is_profiled: bool) -> None:
        """In the loop. No fence is placed in a capture, where it would pass for the job's work."""
        batch = self._batch
        batch.append((now_ns, note))
        # One reading may be far off, so steps share no fence until several agree on their length.
        needs_fence |= len(self._recent) < _RECENT_BATCHES
        due_ns = max(len(batch) * self._step_ns, now_ns - self._fenced_ns)
        if not is_profiled and (needs_fence or due_ns >= _FENCE_EVERY_NS):
            self._fenced_ns = now_ns
            self._send()

    def close(self, wait: bool) -> None:
        """Waits for the queued steps while they keep ending, or else only for the current one."""
        if self._batch:
            self._batches.put((self._batch, _TOO_LATE))
        self._is_abandoned = not wait
        self._batches.put(None)
        self._is_closing.set()
        reached_ns = None
        while self._thread.is_alive() and reached_ns != self._end_ns:
            reached_ns = self._end_ns
            self._thread.join(max(_MIN_PATIENCE_SECONDS, _PATIENCE_STEPS * self._step_ns / SECOND))
        self._is_abandoned = True

    def _send(self) -> None:
        fence = None
        try:
            if fences := self._fences:
                fence = fences.place()
        except Exception as error:
            self._fall_back(error)
        self._batches.put((self._batch, fence))
        self._batch = []

    def _fall_back(self, error: Exception) -> None:
        self._fences = None
        say(f"could not follow the device ({one_line(error)}); steps have the host's times")

    def _run(self) -> None:
        while not self._is_abandoned and (sent := self._batches.get()):
            batch, fence = sent
            end_ns = batch[-1][0]
            try:
                if fence is _TOO_LATE:
                    usual_ns = self._end_ns + len(batch) * self._step_ns
                    end_ns = max(end_ns, usual_ns)
                elif fence is not None and (fences := self._fences):
                    end_ns = max(end_ns, fences.wait(fence, end_ns))
            except Exception as error:
                self._fall_back(error)
            self._settle(batch, max(end_ns, self._end_ns))
            if self._rest_seconds and self._batches.empty():
                self._is_closing.wait(self._rest_seconds)

    def _settle(self, batch: Batch, fence_ns: int) -> None:
        share_ns = 0
        if self._end_ns:
            share_ns = (fence_ns - self._end_ns) // len(batch)
            self._recent.append(share_ns)
            self._step_ns = median_low(self._recent)
            if share_ns > _MAX_EVEN_SHARE * self._step_ns:
                share_ns = self._step_ns
        for place, (host_ns, note) in enumerate(batch):
            left = len(batch) - place
            end_ns = fence_ns
            if left > 1:
                end_ns = max(host_ns, self._end_ns + min(share_ns, (end_ns - self._end_ns) // left))
            if type(note) is tuple:
                note = _retimed(note, self._end_ns, end_ns)
            self._end_ns = end_ns
            self._deliver(note)


def _retimed(note: StepNote, after_ns: int, end_ns: int) -> StepNote:
    number, capture, samples, tokens, signs, marks, gc_ns, pauses = note
    start_ns = max(after_ns, marks[0])
    if (start_ns, end_ns) == (marks[0], marks[-1]):
        return note
    pauses = [(at + start_ns - marks[0], ns) for at, ns in pauses]
    return number, capture, samples, tokens, signs, _fit(marks, start_ns, end_ns), gc_ns, pauses


def _fit(marks: Marks, start_ns: int, end_ns: int) -> Marks:
    """Makes the host's phases add up to the step.

    A host part that is longer than its step waited for earlier steps, in its longest phases.
    """
    phases = lengths(marks)
    excess_ns = (marks[-1] - marks[0]) - (end_ns - start_ns)
    if excess_ns < 0:
        phases.append((DEVICE, -excess_ns))
    while excess_ns > 0:
        longest = max(range(len(phases)), key=lambda place: phases[place][1])
        name, ns = phases[longest]
        phases[longest] = name, max(ns - excess_ns, 0)
        excess_ns -= ns
    return marks_of(start_ns, phases)
