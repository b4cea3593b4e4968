"""Gathers an XSpace's lines into records, from its protobuf or from its JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steplens.core.arrays import Ints, find, follow
from steplens.readers.builder.arguments import Arg
from steplens.readers.builder.capture import (
    CaptureBuilder,
    EventType,
    RawCapture,
    SparseValues,
    TimedEvent,
    Track,
)
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.readers.xplane.meaning import FREEING, Line, describe, device_of, is_tpu, line_kind
from steplens.readers.xplane.tpu import Described, on_chip_clock, with_joined_pairs
from steplens.store.schema import Kind

_VERSIONS = ("jax_version", "jaxlib_version")


@dataclass(frozen=True)
class Events:
    """Those of one line."""

    start: Ints
    duration: Ints
    case: Ints
    spell: Callable[[int], tuple[str, Mapping[str, Any]]]
    """The name and statistics of a case."""
    values: SparseValues


class Space:
    def __init__(self, format_: str) -> None:
        self.entries = 0
        self.settings: dict[str, Any] = {}
        self._builder = CaptureBuilder(format_)
        self._accelerators: dict[str, DeviceProperties] = {}
        self._host_steps: dict[Track, list[TimedEvent]] = {}
        self._device_steps: dict[str, tuple[int, int]] = {}
        self._has_tpu = False
        self._tpu_lines: dict[str, list[Described]] = {}

    def add_plane(self, name: str, stats: Mapping[str, Any]) -> None:
        self.settings |= {key: stats[key] for key in _VERSIONS if key in stats}
        if (device := device_of(name)) is not None:
            self._accelerators[device] = DeviceProperties(
                device,
                name=stats.get("gpu_device_name", stats.get("device_type_string")),
                memory_bytes=stats.get("memory_size"),
                compute_major=stats.get("compute_cap_major"),
                compute_minor=stats.get("compute_cap_minor"),
                multiprocessors=stats.get("core_count"),
            )

    def add_line(self, plane: str, identity: str, name: str, events: Events) -> None:
        self.entries += len(events.case)
        if not len(events.case):
            return
        kind, device = line_kind(plane, name), device_of(plane)
        place = Track(plane if device is None else device, identity)
        variant = 2 * events.case + (events.duration == 0)
        used = np.flatnonzero(np.bincount(variant))
        cases = [describe(kind, *events.spell(each // 2), bool(each % 2)) for each in used.tolist()]
        numbers = np.zeros(used[-1] + 1, np.int32)
        numbers[used] = np.arange(len(used))
        case, values = numbers.take(variant), dict(events.values)
        if Arg.BYTES in values:
            rows, size = values[Arg.BYTES]
            frees = np.array([each.category == FREEING for each in cases])[case[rows]]
            values[Arg.BYTES] = rows, np.where(frees, -size, size)
        self._has_tpu |= kind == Line.OPS
        line = Described(
            kind, place, plane, name, events.start, events.duration, cases, case, values
        )
        if device is not None and is_tpu(plane):
            self._tpu_lines.setdefault(device, []).append(line)
        else:
            self._add(line)

    def _add(self, line: Described) -> None:
        if line.kind == Line.STEPS:
            self._note_device_steps(line)
        cases = self._without_steps(line)
        self._builder.add_columns(
            line.place, line.start, line.duration, cases, line.case, line.values
        )
        self._builder.name_track(line.place, line.name, line.plane)

    def _add_tpus(self) -> None:
        """A TPU is called one even where the file does not give its model."""
        for device in list(self._tpu_lines):
            known = self._accelerators.get(device, DeviceProperties(device))
            self._accelerators[device] = known._replace(name="TPU") if known.name is None else known
            for line in with_joined_pairs(on_chip_clock(self._tpu_lines.pop(device))):
                self._add(line)

    def _without_steps(self, line: Described) -> list[EventType]:
        """Which markers count is known only at the end, so for now they are plain instants."""
        cases = line.cases
        case = line.case
        rows = np.flatnonzero(np.array([each.kind == Kind.STEP for each in cases])[case])
        owners, numbers = line.values.get("step_num", (rows[:0], rows[:0]))
        for row, number in zip(rows, follow(numbers, find(owners, rows), 0).tolist(), strict=True):
            marker = EventType(Kind.STEP, f"{cases[case[row]].name}#{number}")
            step = (line.start[row], line.duration[row], marker)
            self._host_steps.setdefault(line.place, []).append(step)
        return [c._replace(kind=Kind.INSTANT) if c.kind == Kind.STEP else c for c in cases]

    def _note_device_steps(self, line: Described) -> None:
        names = [each.name for each in line.cases]
        columns = (line.start, line.duration.clip(min=0), line.case)
        for start, length, code in zip(*(each.tolist() for each in columns), strict=True):
            first, last = self._device_steps.get(names[code], (start, start + length))
            self._device_steps[names[code]] = min(first, start), max(last, start + length)

    def finish(self, is_truncated: bool, base_ns: int | None = None) -> RawCapture:
        """A TPU's work names no launch, so there the host's markers do not say when it ran."""
        self._add_tpus()
        if self._device_steps and (self._has_tpu or not self._host_steps):
            steps = self._device_steps.items()
            markers = [
                (a, min(b - a, 2**62), EventType(Kind.STEP, f"step#{name}"))
                for name, (a, b) in steps
            ]
            self._builder.add_events(Track("/host:CPU", "Steps"), markers)
        else:
            for place, own in self._host_steps.items():
                self._builder.add_events(place, own)
        accelerators = list(self._accelerators.values())
        metadata = CaptureMetadata(base_ns, settings=self.settings, accelerators=accelerators)
        return self._builder.finish(metadata, self.entries, is_truncated)
