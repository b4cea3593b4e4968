"""Gathers an XSpace's lines into records, from its protobuf or from its JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steplens.core.arrays import Ints, find, follow
from steplens.readers.chrome import vocabulary as words
from steplens.readers.scan.raw import RawTrace
from steplens.readers.translation import Case, Records, Values
from steplens.readers.xplane.meaning import FREEING, Line, describe, device_of, is_tpu, line_kind
from steplens.readers.xplane.tpu import Described, on_chip_clock, with_joined_pairs

_DEVICE_PROPERTIES = {
    "device_type_string": "name",
    "gpu_device_name": "name",
    "memory_size": "totalGlobalMem",
    "core_count": "numSms",
    "compute_cap_major": "computeMajor",
    "compute_cap_minor": "computeMinor",
}
_VERSIONS = ("jax_version", "jaxlib_version")


@dataclass(frozen=True)
class Events:
    """Those of one line."""

    start: Ints
    duration: Ints
    case: Ints
    spell: Callable[[int], tuple[str, Mapping[str, Any]]]
    """The name and statistics of a case."""
    values: Values


class Space:
    def __init__(self, format_: str) -> None:
        self.records = Records(format_)
        self.records.header["deviceProperties"] = []
        self._host_steps: dict[tuple[str, str], list[tuple[int, int, Case]]] = {}
        self._device_steps: dict[str, tuple[int, int]] = {}
        self._has_tpu = False
        self._tpu_lines: dict[str, list[Described]] = {}

    def add_plane(self, name: str, stats: Mapping[str, Any]) -> None:
        header = self.records.header
        header |= {key: stats[key] for key in _VERSIONS if key in stats}
        if (device := device_of(name)) is not None:
            known = {to: stats[key] for key, to in _DEVICE_PROPERTIES.items() if key in stats}
            header["deviceProperties"].append({"id": device, **known})

    def add_line(self, plane: str, identity: str, name: str, events: Events) -> None:
        self.records.entries += len(events.case)
        if not len(events.case):
            return
        kind, device = line_kind(plane, name), device_of(plane)
        place = (plane if device is None else device, identity)
        variant = 2 * events.case + (events.duration == 0)
        used = np.flatnonzero(np.bincount(variant))
        cases = [describe(kind, *events.spell(each // 2), bool(each % 2)) for each in used.tolist()]
        numbers = np.zeros(used[-1] + 1, np.int32)
        numbers[used] = np.arange(len(used))
        case, values = numbers.take(variant), dict(events.values)
        if "Bytes" in values:
            rows, size = values["Bytes"]
            frees = np.array([each.category == FREEING for each in cases])[case[rows]]
            values["Bytes"] = rows, np.where(frees, -size, size)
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
        self.records.add(line.place, line.start, line.duration, cases, line.case, line.values)
        self.records.name(line.place, line.name, line.plane)

    def _add_tpus(self) -> None:
        """A TPU is called one even where the file does not give its model."""
        listed = self.records.header["deviceProperties"]
        properties = {each["id"]: each for each in listed}
        for device in list(self._tpu_lines):
            if device not in properties:
                properties[device] = {"id": device}
                listed.append(properties[device])
            properties[device].setdefault("name", "TPU")
            for line in with_joined_pairs(on_chip_clock(self._tpu_lines.pop(device))):
                self._add(line)

    def _without_steps(self, line: Described) -> list[Case]:
        """Which markers count is known only at the end, so for now they are plain instants."""
        cases = line.cases
        case = line.case
        rows = np.flatnonzero(np.array([each.category == words.STEP for each in cases])[case])
        owners, numbers = line.values.get("step_num", (rows[:0], rows[:0]))
        for row, number in zip(rows, follow(numbers, find(owners, rows), 0).tolist(), strict=True):
            marker = Case(words.STEP, f"{cases[case[row]].name}#{number}")
            step = (line.start[row], line.duration[row], marker)
            self._host_steps.setdefault(line.place, []).append(step)
        return [
            c._replace(category=None, phase="i") if c.category == words.STEP else c for c in cases
        ]

    def _note_device_steps(self, line: Described) -> None:
        names = [each.name for each in line.cases]
        columns = (line.start, line.duration.clip(min=0), line.case)
        for start, length, code in zip(*(each.tolist() for each in columns), strict=True):
            first, last = self._device_steps.get(names[code], (start, start + length))
            self._device_steps[names[code]] = min(first, start), max(last, start + length)

    def finish(self, truncated: bool) -> RawTrace:
        """A TPU's work names no launch, so there the host's markers do not say when it ran."""
        self._add_tpus()
        if self._device_steps and (self._has_tpu or not self._host_steps):
            steps = self._device_steps.items()
            markers = [
                (a, min(b - a, 2**62), Case(words.STEP, f"step#{name}")) for name, (a, b) in steps
            ]
            self.records.add_each(("/host:CPU", "Steps"), markers)
        else:
            for place, own in self._host_steps.items():
                self.records.add_each(place, own)
        return self.records.finish(truncated)
