"""What takes all the lines of a TPU core: its own clock, and its asynchronous collectives."""

import re
from dataclasses import dataclass, replace

import numpy as np

from steplens.core.arrays import MISSING, NONE, Flags, Ints
from steplens.readers.builder.capture import (
    EventType,
    SparseValues,
    Track,
    sparse_values,
)
from steplens.readers.xplane.meaning import Line, collective_of_pair
from steplens.store.schema import Kind

_START = re.compile(r"-start(\.\d+)?$")
_DONE = re.compile(r"-done(?=(\.\d+)?$)")
_START_OPERAND = re.compile(r"%([\w-]{1,80}-start(\.\d+)?)\b")
_PS_PER_NS = 1000
_MAX_CORRECTION_NS = 2**60


@dataclass(frozen=True)
class Described:
    """The events of one line, with what each of them means."""

    kind: Line
    place: Track
    plane: str
    name: str
    start: Ints
    duration: Ints
    cases: list[EventType]
    case: Ints
    values: SparseValues

    def column(self, key: str) -> Ints:
        """A lifted statistic for each event, or `MISSING`."""
        found = np.full(len(self.case), MISSING)
        if key in self.values:
            rows, values = self.values[key]
            found[rows] = values
        return found

    def take(self, rows: Ints) -> "Described":
        return replace(
            self,
            start=self.start[rows],
            duration=self.duration[rows],
            case=self.case[rows],
            values=sparse_values({key: self.column(key)[rows] for key in self.values}),
        )


def on_chip_clock(lines: list[Described]) -> list[Described]:
    """The lines of one core, timed by the chip.

    The profiler maps the chip's times to the host's clock in pieces, which can stretch one op by
    half and shrink the next to nothing. Ops also state the chip's own times, so they take those,
    moved as a whole onto the host's clock. Other events keep their place among the ops.
    """
    host, chip = _matching_times(lines)
    if not len(host):
        return [_with_chip_lengths(line) for line in lines]
    shift = _usual(host - chip)
    correction = chip + shift - host

    def corrected(times: Ints) -> Ints:
        by = np.interp(times - host[0], host - host[0], correction)
        return np.asarray(times + by.clip(-_MAX_CORRECTION_NS, _MAX_CORRECTION_NS).astype(np.int64))

    found = []
    for line in lines:
        is_stated, chip_start, chip_end = _chip_times(line)
        start = np.where(is_stated, chip_start + shift, corrected(line.start))
        end = np.where(is_stated, chip_end + shift, corrected(line.start + line.duration))
        duration = np.where(is_stated | (line.duration > 0), end - start, line.duration)
        found.append(replace(line, start=start, duration=duration))
    return found


def _chip_times(line: Described) -> tuple[Flags, Ints, Ints]:
    """Which events state the chip's times, and their starts and ends in nanoseconds."""
    offset = line.column("device_offset_ps")
    length = line.column("device_duration_ps")
    # Rounding both ends, and not the length, keeps neighbours from overlapping.
    start = (offset + _PS_PER_NS // 2) // _PS_PER_NS
    end = (offset + length + _PS_PER_NS // 2) // _PS_PER_NS
    return (offset >= 0) & (length >= 0), start, end


def _matching_times(lines: list[Described]) -> tuple[Ints, Ints]:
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


def _with_chip_lengths(line: Described) -> Described:
    length = line.column("device_duration_ps")
    return replace(line, duration=np.where(length >= 0, length // _PS_PER_NS, line.duration))


def _usual(differences: Ints) -> int:
    """The middle of the densest quarter. The errors are large and one-sided: a median is off."""
    ordered = np.sort(differences)
    count = max(len(ordered) // 4, 1)
    first = int(np.argmin(ordered[count:] - ordered[:-count]))
    return int(ordered[first + count // 2])


def with_joined_pairs(lines: list[Described]) -> list[Described]:
    """Makes one collective of each `-start` and its `-done`, on a line beside the core's ops.

    It runs from the one's start to the other's end, so it is exposed while the core waits and
    overlapped while the core computes. The `-done`, and the profiler's own span for the pair,
    stay as annotations.
    """
    found: list[Described] = []
    joined: set[str] = set()
    for line in lines:
        starts, dones = _pairs(line) if line.kind == Line.OPS else (line.case[:0], line.case[:0])
        if len(starts):
            found += _join(line, starts, dones)
            joined.update(line.cases[code].name for code in np.unique(line.case[starts]))
        else:
            found.append(line)
    return [
        replace(line, cases=[_annotation(c) if c.name in joined else c for c in line.cases])
        if line.kind == Line.ASYNC_OPS
        else line
        for line in found
    ]


def _pairs(line: Described) -> tuple[Ints, Ints]:
    """The rows of each `-start` and of the `-done` that follows it."""
    numbers: dict[str, int] = {}
    key = np.full(len(line.cases), NONE)
    is_start = np.zeros(len(line.cases), bool)
    for code, case in enumerate(line.cases):
        if case.kind == Kind.COLLECTIVE and (name := _name_of_start(case)):
            key[code] = numbers.setdefault(name, len(numbers))
            is_start[code] = name == case.name
    rows = np.flatnonzero(key[line.case] >= 0)
    rows = rows[np.lexsort((line.start[rows], key[line.case[rows]]))]
    first = line.case[rows[:-1]]
    second = line.case[rows[1:]]
    is_pair = (key[first] == key[second]) & is_start[first] & ~is_start[second]
    return rows[:-1][is_pair], rows[1:][is_pair]


def _name_of_start(case: EventType) -> str | None:
    """The `-start` that an instruction is or ends. The two need not have the same number."""
    if _START.search(case.name):
        return case.name
    if not _DONE.search(case.name):
        return None
    operand = _START_OPERAND.search(str((case.args or {}).get("long_name", "")))
    return operand[1] if operand else _DONE.sub("-start", case.name)


def _join(line: Described, starts: Ints, dones: Ints) -> list[Described]:
    """The line without its paired starts, and a line of the pairs."""
    cases = list(line.cases)
    both = zip(line.case[starts].tolist(), line.case[dones].tolist(), strict=True)
    for start, done in dict(both).items():
        cases[start] = collective_of_pair(line.cases[start], line.cases[done])
    pairs = replace(
        line.take(starts),
        place=Track(line.place.owner, f"{line.place.id} async"),
        name="Async collectives",
        duration=line.start[dones] + line.duration[dones] - line.start[starts],
        cases=cases,
    )
    case = line.case.copy()
    case[dones] += len(line.cases)
    rest = replace(line, cases=[*line.cases, *map(_annotation, line.cases)], case=case)
    rest = rest.take(np.setdiff1d(np.arange(len(case)), starts))
    return [_compacted(rest), _compacted(pairs)]


def _compacted(line: Described) -> Described:
    used, case = np.unique(line.case, return_inverse=True)
    return replace(line, cases=[line.cases[code] for code in used.tolist()], case=case)


def _annotation(case: EventType) -> EventType:
    return case._replace(kind=Kind.DEVICE_ANNOTATION)
