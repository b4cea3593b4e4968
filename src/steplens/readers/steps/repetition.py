"""Steps that nobody marked: replays of a graph, runs of a program, or a cycle of ops or kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import and_

import numpy as np

from steplens.core.arrays import Ints
from steplens.core.units import MS
from steplens.readers.builder.capture import PROGRAM_CATEGORY
from steplens.readers.steps.cycles import Cycle, find_cycles, likeness, start_offsets
from steplens.readers.steps.loop import Calls, Contents, Loop
from steplens.readers.steps.markers import WHOLE, Markers, outermost, series_among
from steplens.store.schema import Kind, StepSource
from steplens.taxonomy import steps as names
from steplens.taxonomy.steps import Sign

# Graphs mark the steps if they hold this share of the device's time.
_MIN_GRAPH_SHARE = 0.5
# No layer normalizes more often than this.
_MAX_NORMS_IN_LAYER = 8
# A cycle that shows nothing of a whole model must be this share of all the work.
_MIN_PLAIN_SHARE = 0.8
# And if it has fewer calls than this, it must keep a pace, and be this long, or else wait for the
# device each time and come this often.
_FEW_CALLS = 5
_MANY_REPEATS = 20
# No model has this many layers, so it is a loop at any pace.
_COUNTLESS_REPEATS = 200
_MIN_PLAIN_NS = 1 * MS
# Less of a repeat than this is set-up or tear-down, and no cut step.
_MIN_PART = 0.25
_ENDS = Sign.INPUT | Sign.OUTPUT | Sign.OPTIMIZER


def repeated_markers(loop: Loop, start: int, end: int) -> Markers | None:
    """From the best kind of repetition between two times."""
    if markers := _from_replays(loop, start, end) or _from_programs(loop, start, end):
        return markers
    for calls in _sequences(loop, start, end):
        found = [_Repeat(loop, calls, cycle) for cycle in find_cycles(calls.token)]
        if step := _step_among(found):
            return _on_ranges(loop, step, start, end)
        if any(each.is_layer for each in found):
            return _from_modules(loop, start, end)
    return _from_modules(loop, start, end) or _from_passes(loop, start, end)


def _from_modules(loop: Loop, start: int, end: int) -> Markers | None:
    """Layers that run the same ops differ in their modules, if the trace has stacks."""
    calls = loop.of_rows(loop.events.of_kind(Kind.MODULE)).between(start, end)
    step = _step_among([_Repeat(loop, calls, cycle) for cycle in find_cycles(calls.token)])
    if step and len(step.cycle.anchors) > 2 and step.cycle.covered >= _MIN_PLAIN_SHARE * len(calls):
        return step.markers(StepSource.REPETITION)
    return None


def _sequences(loop: Loop, start: int, end: int) -> Iterator[Calls]:
    """Ops first: which kernel an op launches can change with its shapes."""
    calls = loop.calls.between(start, end)
    known = loop.events.name.values
    used = np.unique(calls.token).tolist()
    idle = [t for t in used if 0 <= t < len(known) and names.BOOKKEEPING_OP.match(known[t])]
    yield calls.take(~np.isin(calls.token, idle))
    if len(kernels := loop.kernels.between(start, end)) not in (0, len(calls)):
        yield kernels
    if not len(calls):
        spans = loop.ranges[loop.events.parent[loop.ranges] < 0]
        tracks = loop.events.track[spans]
        if len(spans):
            yield loop.of_rows(spans[tracks == np.bincount(tracks).argmax()]).between(start, end)


@dataclass(frozen=True)
class _Repeat:
    """A cycle of calls, which may be a step or a layer."""

    loop: Loop
    calls: Calls
    cycle: Cycle

    @cached_property
    def bounds(self) -> tuple[Ints, Ints]:
        """The first call of each repeat, and the one after its last."""
        anchors, period, calls = self.cycle.anchors, self.cycle.period, self.calls
        offset = max(start_offsets(calls.token, self.cycle), key=self._boundary_score)
        first = np.maximum(anchors - offset, np.append(0, anchors[:-1] + 1))
        stop = np.append(first[1:], len(calls))
        # Other work may follow a repeat. A repeat that is itself unusual keeps all it has.
        model = self.cycle.usual_repeat(calls.token)
        for at in np.flatnonzero(stop - first > period / WHOLE).tolist():
            is_usual = likeness(calls.token[first[at] :][:period], model) >= WHOLE
            if is_usual or at == len(first) - 1:
                stop[at] = first[at] + period
        stop[-1] = min(stop[-1], first[-1] + period)
        is_scrap = stop - first < _MIN_PART * period
        return first[~is_scrap], stop[~is_scrap]

    def _boundary_score(self, offset: int) -> tuple[bool, float]:
        """A step starts with its input, and otherwise where the host hesitates."""
        first = self.cycle.anchors[1:] - offset
        first = first[first > 0]
        if not len(first):
            return False, 0
        signs = self.loop.signs_of(self.calls.token[first[-1:]])
        wait = np.median(self.calls.start[first] - self.calls.start[first - 1])
        return bool(signs[0] & Sign.INPUT), float(wait)

    def markers(self, source: StepSource) -> Markers:
        first, stop = self.bounds
        start = self.calls.start[first]
        end = np.maximum.accumulate(self.calls.end)[stop - 1]
        end[:-1] = np.minimum(end[:-1], start[1:])
        markers = Markers.unnamed(source, start, end)
        is_short = stop - first < WHOLE * self.cycle.period
        markers.cut[[0, -1]] = is_short[[0, -1]]
        return markers

    def _contents(self, first: int, stop: int) -> Contents:
        start = self.calls.start
        end = start[stop] if stop < len(start) else self.calls.end[-1] + 1
        return self.loop.contents(int(start[first]), int(end))

    @cached_property
    def inside(self) -> Contents:
        """What every usual repeat holds. One of them may also hold the edge of a longer cycle."""
        first, *rest = (
            self._contents(*self.cycle.anchors[at : at + 2]) for at in self.cycle.samples
        )
        return replace(first, signs=reduce(and_, (each.signs for each in rest), first.signs))

    @cached_property
    def _others(self) -> Ints:
        """The calls that are in no usual repeat, and do more than set up."""
        first, stop = self.bounds
        edges = np.zeros(len(self.calls) + 1, np.int32)
        is_usual = np.abs(stop - first - self.cycle.period) <= (1 - WHOLE) * self.cycle.period
        is_usual[[0, -1]] = True
        edges[first[is_usual]] += 1
        edges[stop[is_usual]] -= 1
        rest = np.flatnonzero(np.cumsum(edges[:-1]) == 0)
        return rest.compress(self.loop.signs_of(self.calls.token[rest]) & Sign.SET_UP == 0)

    @cached_property
    def _same_layers(self) -> bool | None:
        """Whether two repeats call the same modules. None if the trace names none."""
        first = int(self.cycle.anchors[self.cycle.samples[0] + 1])
        following = self._contents(first, min(first + self.cycle.period, len(self.calls))).layers
        if not (following and self.inside.layers):
            return None
        return 2 * len(following & self.inside.layers) > len(following)

    @cached_property
    def is_layer(self) -> bool:
        if self._same_layers is not None:
            return not self._same_layers
        if self.inside.signs & _ENDS:
            return False
        # A diffusion model has no embedding of its own, and follows an encoder that has one.
        if self.inside.norms > _MAX_NORMS_IN_LAYER and 3 * len(self._others) > self.cycle.period:
            return False
        everywhere = self._contents(0, len(self.calls)).signs
        return bool(everywhere & ~self.inside.signs & (_ENDS | Sign.LOOKUP | Sign.BACKWARD))

    @cached_property
    def is_step(self) -> bool:
        if self.is_layer:
            return False
        inside, period = self.inside, self.cycle.period
        if self._same_layers or inside.signs & _ENDS or inside.norms > _MAX_NORMS_IN_LAYER:
            return True
        others = self._others
        if len(self.cycle.anchors) < 3 or len(others) > (1 - _MIN_PLAIN_SHARE) * len(self.calls):
            return False
        # A loop has set-up or tear-down. The layers of one pass have work on both sides.
        first, stop = self.bounds
        is_enclosed = len(others) and others[0] < first[0] and others[-1] >= stop[-1]
        if not inside.signs & Sign.HOST_SYNC and (is_enclosed or self._follows_a_stem()):
            return False
        return period >= _FEW_CALLS or self._keeps_a_pace()

    def _follows_a_stem(self) -> bool:
        """Whether it normalizes as a block does, beside work of a sort that no repeat has."""
        tokens = self.calls.token
        model = self.cycle.usual_repeat(tokens)
        return self.inside.norms > 0 and not np.isin(tokens[self._others], model).all()

    def _keeps_a_pace(self) -> bool:
        """A loop does, and a server that handles requests as they come does not."""
        lengths = np.diff(self.loop.finish(self.calls.start[self.bounds[0]]))
        if len(lengths) >= _COUNTLESS_REPEATS:
            return True
        usual = np.median(lengths)
        waits_often = len(lengths) >= _MANY_REPEATS and Sign.HOST_SYNC in self.inside.signs
        is_substantial = usual >= _MIN_PLAIN_NS or waits_often
        return bool(is_substantial and np.median(np.abs(lengths - usual)) <= usual / 4)

    @property
    def is_whole_step(self) -> bool:
        """Whether a longer cycle around it could only be logging, evaluation or requests."""
        signs = self.inside.signs
        if signs & Sign.BACKWARD:
            return Sign.OPTIMIZER in signs
        return bool(signs & (Sign.INPUT | Sign.LOOKUP)) and Sign.OUTPUT in signs


def _step_among(repeats: list[_Repeat]) -> _Repeat | None:
    """The outermost cycle that is a step, unless one inside it lacks nothing."""
    steps = [each for each in repeats if each.is_step]
    if whole := [each for each in steps if each.is_whole_step]:
        return whole[-1]
    # Two of anything may be chance, so they must hold something that the inner cycle lacks.
    while len(steps) > 1 and steps[0].inside.signs == steps[1].inside.signs:
        if len(steps[0].cycle.anchors) > 2 and steps[0].cycle.covered >= steps[1].cycle.covered / 2:
            break
        del steps[0]
    return steps[0] if steps else None


def _on_ranges(loop: Loop, step: _Repeat, start: int, end: int) -> Markers:
    """A user's range that opens each repeat gives it a name, and a truer start."""
    found, period = step.markers(StepSource.REPETITION), step.cycle.period
    for ranges in sorted(_user_series(loop, start, end), key=lambda each: each.start[0]):
        if len(ranges) == len(found):
            first, stop = (np.searchsorted(step.calls.start, t) for t in (ranges.start, ranges.end))
            opens = np.median(np.abs(first - step.bounds[0])) <= period // 10
            is_steady = WHOLE * period <= np.median(np.diff(first)) <= period / WHOLE
            if opens:
                until = np.minimum(found.end, np.append(ranges.start[1:], end))
                return replace(ranges, end=np.maximum(ranges.end, until), cut=found.cut)
            if is_steady and 2 * np.median(stop - first) >= period:
                return ranges
    return found


def _user_series(loop: Loop, start: int, end: int) -> Iterator[Markers]:
    events = loop.events
    rows = loop.ranges[events.kind[loop.ranges] == Kind.ANNOTATION]
    rows = rows[(events.start_ns[rows] >= start) & (events.spans(rows)[1] <= end)]
    rows = rows[~events.name.take(rows).where(names.LIBRARY_RANGE.match)]
    for series in series_among(events, rows):
        if len(series) > 1:
            yield Markers.of_rows(StepSource.REPETITION, events, series)


def _from_passes(loop: Loop, start: int, end: int) -> Markers | None:
    """Ranges named as a model's pass, where the work differs too much to show a cycle."""
    total = len(loop.calls.between(start, end))
    for ranges in _user_series(loop, start, end):
        held = loop.calls.count(ranges.start, ranges.end).sum()
        if len(ranges) > 1 and names.PASS_RANGE.match(ranges.name[0] or "") and 2 * held > total:
            return ranges
    return None


def _from_replays(loop: Loop, start: int, end: int) -> Markers | None:
    """A step may be one graph, or several in turn."""
    if not loop.has_launches or len(replays := loop.replays.between(start, end)) < 2:
        return None
    events = loop.events
    launched = events.start_ns[loop.origin]
    work = loop.work[(loop.origin >= 0) & (launched >= start) & (launched < end)]
    time = events.duration_ns[work]
    if time[events.is_replayed(work)].sum() < _MIN_GRAPH_SHARE * time.sum():
        return None
    found = [_Repeat(loop, replays, cycle) for cycle in find_cycles(replays.token)]
    if step := _step_among(found):
        return step.markers(StepSource.GRAPH)
    if found and not found[0].is_layer and found[0].cycle.covered >= WHOLE * len(replays):
        return found[0].markers(StepSource.GRAPH)
    # A server has a graph for each batch size, and each is a whole model.
    contents = [loop.contents(at, at + 1) for at in replays.start[[0, len(replays) // 2]].tolist()]
    if all(
        each.norms > _MAX_NORMS_IN_LAYER and not each.signs & Sign.BACKWARD for each in contents
    ):
        return Markers.unnamed(StepSource.GRAPH, replays.start, _until_next(replays))
    return None


def _until_next(calls: Calls) -> Ints:
    return np.minimum(calls.end, np.append(calls.start[1:], calls.end[-1]))


def _from_programs(loop: Loop, start: int, end: int) -> Markers | None:
    """Each run of the compiled program that takes the most time is a step, or a micro-batch."""
    events = loop.events
    on_device = events.of_kind(Kind.DEVICE_ANNOTATION)
    on_device = on_device[events.category.take(on_device).where(PROGRAM_CATEGORY.__eq__)]
    is_on_host = len(loop.program_calls) and (loop.has_launches or not len(on_device))
    if not len(rows := loop.program_calls if is_on_host else on_device):
        return None
    track = events.track[rows]
    rows = outermost(events, rows[track == np.bincount(track).argmax()])[0]
    if not len(runs := loop.of_rows(rows).between(start, end)):
        return None
    took = np.diff(loop.finish(np.append(runs.start[0], runs.end))) if is_on_host else None
    time = np.bincount(runs.token, runs.end - runs.start if took is None else took)
    time *= np.bincount(runs.token) > 1
    if not time.any():
        return None
    is_main = runs.token == time.argmax()
    for cycle in find_cycles(runs.token):
        at = cycle.sample
        held = np.count_nonzero(is_main[cycle.anchors[at] : cycle.anchors[at + 1]])
        is_most = held * len(cycle.anchors) >= WHOLE * np.count_nonzero(is_main)
        if held and is_most and (held == 1 or _is_update(loop, runs, cycle)):
            return _Repeat(loop, runs, cycle).markers(StepSource.REPETITION)
    runs = runs.take(is_main)
    return Markers.unnamed(StepSource.REPETITION, runs.start, _until_next(runs))


def _is_update(loop: Loop, runs: Calls, cycle: Cycle) -> bool:
    """Whether a program that runs once in the cycle applies the gradients that others gathered."""
    own = cycle.usual_repeat(runs.token)
    tokens, counts = np.unique(own, return_counts=True)
    known = loop.events.name.values
    return any(names.UPDATE_PROGRAM.search(known[t]) for t in tokens[counts == 1].tolist())
