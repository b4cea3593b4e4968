"""Builds a capture from the lines of an XSpace, whether they come from protobuf or from JSON."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steplens.core.arrays import MISSING, NONE, Flags, Ints, index_of, renumbering, take_or
from steplens.readers.builder import capture
from steplens.readers.builder.arguments import Arg
from steplens.readers.builder.capture import CaptureBuilder, EventType, SparseValues, TrackId
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.readers.xplane import semantics
from steplens.readers.xplane.semantics import LineKind, classify_event, device_of
from steplens.store.schema import Kind

_START = re.compile(r"-start(\.\d+)?$")
_DONE = re.compile(r"-done(?=(\.\d+)?$)")
_START_OPERAND = re.compile(r"%([\w-]{1,80}-start(\.\d+)?)\b")
_NO_PAIRS = (np.empty(0, np.int64), np.empty(0, np.int64))
_PS_PER_NS = 1000
_MAX_CORRECTION_NS = 2**60

_VERSIONS = ("jax_version", "jaxlib_version")


@dataclass(frozen=True)
class ClassifiedLine:
    """The events of one line. Event `i` is of `types[type_index[i]]`."""

    kind: LineKind
    track: TrackId
    plane: str
    name: str
    start: Ints
    duration: Ints
    types: list[EventType]
    type_index: Ints
    values: SparseValues

    def column(self, key: str) -> Ints:
        """A lifted statistic for each event, or `MISSING`."""
        result = np.full(len(self.type_index), MISSING)
        if key in self.values:
            rows, values = self.values[key]
            result[rows] = values
        return result

    def take(self, rows: Ints) -> "ClassifiedLine":
        return replace(
            self,
            start=self.start[rows],
            duration=self.duration[rows],
            type_index=self.type_index[rows],
            values=capture.sparse_values({key: self.column(key)[rows] for key in self.values}),
        )


def retime_to_chip_clock(lines: list[ClassifiedLine]) -> list[ClassifiedLine]:
    """The lines of one core, timed by the chip.

    The profiler maps the chip's times to the host's clock in pieces, which can stretch one op by
    half and shrink the next to nothing. Ops also state the chip's own times, so they take those,
    moved as a whole onto the host's clock. Other events keep their place among the ops.
    """
    host, chip = _matching_times(lines)
    if not len(host):
        return [_with_chip_lengths(line) for line in lines]
    shift = _densest_value(host - chip)
    correction = chip + shift - host

    def corrected(times: Ints) -> Ints:
        by = np.interp(times - host[0], host - host[0], correction)
        return np.asarray(times + by.clip(-_MAX_CORRECTION_NS, _MAX_CORRECTION_NS).astype(np.int64))

    result = []
    for line in lines:
        is_stated, chip_start, chip_end = _chip_times(line)
        start = np.where(is_stated, chip_start + shift, corrected(line.start))
        end = np.where(is_stated, chip_end + shift, corrected(line.start + line.duration))
        duration = np.where(is_stated | (line.duration > 0), end - start, line.duration)
        result.append(replace(line, start=start, duration=duration))
    return result


def _chip_times(line: ClassifiedLine) -> tuple[Flags, Ints, Ints]:
    """Which events state the chip's times, and their starts and ends in nanoseconds."""
    offset = line.column("device_offset_ps")
    length = line.column("device_duration_ps")
    # Rounding both ends, and not the length, keeps neighbours from overlapping.
    start = (offset + _PS_PER_NS // 2) // _PS_PER_NS
    end = (offset + length + _PS_PER_NS // 2) // _PS_PER_NS
    return (offset >= 0) & (length >= 0), start, end


def _matching_times(lines: list[ClassifiedLine]) -> tuple[Ints, Ints]:
    """The instants that are known on both clocks, in the host's order."""
    host: list[Ints] = []
    chip: list[Ints] = []
    for line in lines:
        is_stated, start, end = _chip_times(line)
        host += [line.start[is_stated], (line.start + line.duration)[is_stated]]
        chip += [start[is_stated], end[is_stated]]
    on_host = np.concatenate(host)
    order = np.argsort(on_host, kind="stable")
    return on_host[order], np.concatenate(chip)[order]


def _with_chip_lengths(line: ClassifiedLine) -> ClassifiedLine:
    length = line.column("device_duration_ps")
    return replace(line, duration=np.where(length >= 0, length // _PS_PER_NS, line.duration))


def _densest_value(differences: Ints) -> int:
    """The middle of the densest quarter. Errors are large and one-sided, which biases a median."""
    ordered = np.sort(differences)
    count = max(len(ordered) // 4, 1)
    first = int(np.argmin(ordered[count:] - ordered[:-count]))
    return int(ordered[first + count // 2])


def join_async_pairs(lines: list[ClassifiedLine]) -> list[ClassifiedLine]:
    """Makes one collective of each `-start` and its `-done`, on a line beside the core's ops.

    It runs from the one's start to the other's end, so it is exposed while the core waits and
    overlapped while the core computes. The `-done`, and the profiler's own span for the pair,
    stay as annotations.
    """
    result: list[ClassifiedLine] = []
    joined: set[str] = set()
    for line in lines:
        starts, dones = _find_pairs(line) if line.kind == LineKind.OPS else _NO_PAIRS
        if len(starts):
            result += _split_off_pairs(line, starts, dones)
            joined.update(line.types[code].name for code in np.unique(line.type_index[starts]))
        else:
            result.append(line)
    return [
        replace(line, types=[_as_annotation(c) if c.name in joined else c for c in line.types])
        if line.kind == LineKind.ASYNC_OPS
        else line
        for line in result
    ]


def _find_pairs(line: ClassifiedLine) -> tuple[Ints, Ints]:
    """The rows of each `-start` and of the `-done` that follows it."""
    numbers: dict[str, int] = {}
    key = np.full(len(line.types), NONE)
    is_start = np.zeros(len(line.types), bool)
    for code, type_ in enumerate(line.types):
        if type_.kind == Kind.COLLECTIVE and (name := _name_of_start(type_)):
            key[code] = numbers.setdefault(name, len(numbers))
            is_start[code] = name == type_.name
    rows = np.flatnonzero(key[line.type_index] >= 0)
    rows = rows[np.lexsort((line.start[rows], key[line.type_index[rows]]))]
    first = line.type_index[rows[:-1]]
    second = line.type_index[rows[1:]]
    is_pair = (key[first] == key[second]) & is_start[first] & ~is_start[second]
    return rows[:-1][is_pair], rows[1:][is_pair]


def _name_of_start(type_: EventType) -> str | None:
    """The `-start` that an instruction is or ends. The two need not have the same number."""
    if _START.search(type_.name):
        return type_.name
    if not _DONE.search(type_.name):
        return None
    operand = _START_OPERAND.search(str((type_.args or {}).get("long_name", "")))
    return operand[1] if operand else _DONE.sub("-start", type_.name)


def _split_off_pairs(line: ClassifiedLine, starts: Ints, dones: Ints) -> list[ClassifiedLine]:
    """The line without its paired starts, and a line of the pairs."""
    types = list(line.types)
    both = zip(line.type_index[starts].tolist(), line.type_index[dones].tolist(), strict=True)
    for start, done in dict(both).items():
        types[start] = semantics.merge_async_pair(line.types[start], line.types[done])
    pairs = replace(
        line.take(starts),
        track=TrackId(line.track.owner, f"{line.track.id} async"),
        name="Async collectives",
        duration=line.start[dones] + line.duration[dones] - line.start[starts],
        types=types,
    )
    type_index = line.type_index.copy()
    type_index[dones] += len(line.types)
    annotations = map(_as_annotation, line.types)
    rest = replace(line, types=[*line.types, *annotations], type_index=type_index)
    rest = rest.take(np.setdiff1d(np.arange(len(type_index)), starts))
    return [_drop_unused_types(rest), _drop_unused_types(pairs)]


def _drop_unused_types(line: ClassifiedLine) -> ClassifiedLine:
    used, type_index = np.unique(line.type_index, return_inverse=True)
    return replace(line, types=[line.types[code] for code in used.tolist()], type_index=type_index)


def _as_annotation(type_: EventType) -> EventType:
    return type_._replace(kind=Kind.DEVICE_ANNOTATION)


@dataclass(frozen=True)
class LineEvents:
    """The events of one line. Events with the same name and statistics share a `template`."""

    start: Ints
    duration: Ints
    template: Ints
    decode: Callable[[int], tuple[str, Mapping[str, Any]]]
    """Returns the name and statistics of a template."""
    values: SparseValues


class SpaceBuilder:
    def __init__(self, format_: str) -> None:
        self.entries = 0
        self.settings: dict[str, Any] = {}
        self._builder = CaptureBuilder(format_)
        self._accelerators: dict[str, DeviceProperties] = {}
        self._host_steps: dict[TrackId, list[capture.TimedEvent]] = {}
        self._device_steps: dict[str, tuple[int, int]] = {}
        self._has_tpu = False
        self._tpu_lines: dict[str, list[ClassifiedLine]] = {}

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

    def add_line(self, plane: str, identity: str, name: str, events: LineEvents) -> None:
        self.entries += len(events.template)
        if not len(events.template):
            return
        kind = semantics.line_kind(plane, name)
        device = device_of(plane)
        track = TrackId(plane if device is None else device, identity)
        variant = 2 * events.template + (events.duration == 0)
        used = np.flatnonzero(np.bincount(variant))
        types = [
            classify_event(kind, *events.decode(each // 2), bool(each % 2))
            for each in used.tolist()
        ]
        type_index = renumbering(used, used[-1] + 1).take(variant)
        values = dict(events.values)
        if Arg.BYTES in values:
            rows, size = values[Arg.BYTES]
            frees = np.array([each.category == semantics.DEALLOCATION for each in types])
            values[Arg.BYTES] = rows, np.where(frees[type_index[rows]], -size, size)
        self._has_tpu |= kind == LineKind.OPS
        line = ClassifiedLine(
            kind, track, plane, name, events.start, events.duration, types, type_index, values
        )
        if device is not None and semantics.is_tpu(plane):
            self._tpu_lines.setdefault(device, []).append(line)
        else:
            self._add(line)

    def _add(self, line: ClassifiedLine) -> None:
        if line.kind == LineKind.STEPS:
            self._record_device_steps(line)
        types = self._defer_step_markers(line)
        self._builder.add_columns(
            line.track, line.start, line.duration, types, line.type_index, line.values
        )
        self._builder.name_track(line.track, line.name, line.plane)

    def _add_tpus(self) -> None:
        """Adds the lines of each TPU. One whose model the file does not give is named "TPU"."""
        for device in list(self._tpu_lines):
            known = self._accelerators.get(device, DeviceProperties(device))
            self._accelerators[device] = known._replace(name="TPU") if known.name is None else known
            for line in join_async_pairs(retime_to_chip_clock(self._tpu_lines.pop(device))):
                self._add(line)

    def _defer_step_markers(self, line: ClassifiedLine) -> list[EventType]:
        """Sets step markers aside for `finish`. Returns the types with instants in their place."""
        types = line.types
        type_index = line.type_index
        rows = np.flatnonzero(np.array([type_.kind == Kind.STEP for type_ in types])[type_index])
        owners, numbers = line.values.get("step_num", (rows[:0], rows[:0]))
        numbers = take_or(numbers, index_of(owners, rows), 0)
        for row, number in zip(rows, numbers.tolist(), strict=True):
            marker = EventType(Kind.STEP, f"{types[type_index[row]].name}#{number}")
            step = (line.start[row], line.duration[row], marker)
            self._host_steps.setdefault(line.track, []).append(step)
        return [
            type_._replace(kind=Kind.INSTANT) if type_.kind == Kind.STEP else type_
            for type_ in types
        ]

    def _record_device_steps(self, line: ClassifiedLine) -> None:
        names = [each.name for each in line.types]
        columns = (line.start, line.duration.clip(min=0), line.type_index)
        for start, duration, code in zip(*(each.tolist() for each in columns), strict=True):
            first, last = self._device_steps.get(names[code], (start, start + duration))
            self._device_steps[names[code]] = min(first, start), max(last, start + duration)

    def finish(self, is_truncated: bool, base_ns: int | None = None) -> capture.RawCapture:
        """Adds the host's step markers, or the device's on a TPU, whose work names no launch."""
        self._add_tpus()
        if self._device_steps and (self._has_tpu or not self._host_steps):
            markers = [
                (a, min(b - a, 2**62), EventType(Kind.STEP, f"step#{name}"))
                for name, (a, b) in self._device_steps.items()
            ]
            self._builder.add_events(TrackId("/host:CPU", "Steps"), markers)
        else:
            for track, on_host in self._host_steps.items():
                self._builder.add_events(track, on_host)
        accelerators = list(self._accelerators.values())
        metadata = CaptureMetadata(base_ns, settings=self.settings, accelerators=accelerators)
        return self._builder.finish(metadata, self.entries, is_truncated)
