"""Follows each step from the host onto the devices, which run behind it."""

import numpy as np

from steplens.core import limits
from steplens.core.arrays import NONE, Flags, Ints, take_or
from steplens.core.errors import LimitError
from steplens.core.intervals import window_index, window_values
from steplens.readers.steps.loop import LoopActivity, skip_unrecorded_work
from steplens.readers.steps.tiling import HostSteps
from steplens.store.columns import Text
from steplens.store.nesting import track_slices
from steplens.store.schema import (
    EVAL,
    KERNELS,
    PAUSE,
    TRAIN,
    Devices,
    Kind,
    Phase,
    Steps,
    StepSource,
)
from steplens.taxonomy.steps import is_backward

# A step is incomplete when more than one in this many of its launches has no device work.
_LAUNCHES_PER_LOST = 100
_KINDS = (TRAIN, EVAL, PAUSE)


def require_few_devices(count: int) -> None:
    if count > limits.MAX_DEVICES:
        raise LimitError(f"it has more than {limits.MAX_DEVICES:,} devices in one process")


def steps_table(
    loop: LoopActivity, devices: Devices, host: HostSteps, complete: Flags, is_recorded: bool
) -> Steps:
    """Builds the steps table, and fills in every event's `step`. Phases must be known.

    `is_recorded` says that `host` is from an earlier table, so has the windows of a CPU's queue.
    """
    events = loop.events
    count = len(host)
    if count * len(devices) > len(events) + limits.MAX_EMPTY_STEP_ROWS:
        raise LimitError(
            f"it has {count:,} steps on {len(devices):,} devices, but only {len(events):,} events"
        )
    for track in track_slices(events):
        events.step[track] = window_values(
            events.start_ns[track], host.start, host.end, host.number, NONE
        )
    work_device = loop.tracks.device.take(events.track.take(loop.work))
    on_host = host.start, host.end
    if len(queued := loop.cpu_queue.ops):
        # The host is the device here, so a step's host part lasts until its work is done.
        if not is_recorded:
            on_host = _device_windows(loop, np.ones(len(queued), bool), host)
        windows = [on_host] * len(devices)
    else:
        windows = [
            _device_windows(loop, work_device.is_in(device or ""), host)
            for device in devices.device.tolist()
        ]
    step = np.tile(np.arange(count), len(devices))
    return Steps(
        step=host.number[step],
        device=devices.device.take(np.repeat(np.arange(len(devices)), count)),
        name=host.name.take(step),
        source=host.source[step],
        kind=_step_kinds(loop, host, complete).take(step),
        host_start_ns=on_host[0][step],
        host_end_ns=on_host[1][step],
        host_ns=host.marker_ns[step],
        start_ns=np.concatenate([start for start, _ in windows]),
        end_ns=np.concatenate([end for _, end in windows]),
        complete=complete[step],
    )


def _device_windows(loop: LoopActivity, on_device: Flags, host: HostSteps) -> tuple[Ints, Ints]:
    """When each step starts and ends on one device."""
    events = loop.events
    work, origin, is_older = loop.queued
    work = work[on_device]
    origin = origin[on_device]
    is_older = is_older[on_device]
    work_start, work_end = events.spans(work)
    launched = events.start_ns[origin]
    step = window_index(host.start, host.end, launched)
    step[origin < 0] = NONE
    end = host.end.copy()
    np.maximum.at(end, step[step >= 0], work_end[step >= 0])
    first = int(host.start[0])
    is_earlier = is_older | ((origin >= 0) & (launched < first))
    if is_earlier.any():
        # Earlier work that outlasts the first step's own runs beside it, and held nothing up.
        first_step_end = work_end[step == 0].max(initial=0) if (step == 0).any() else end[0]
        first = int(work_end[is_earlier & (work_end <= first_step_end)].max(initial=first))
    if (step == 0).any():
        launches = events.launch[work] if len(loop.work) else origin
        first = skip_unrecorded_work(events, work[origin >= 0], launches[origin >= 0], first)
    end = np.maximum.accumulate(np.maximum(end, first))
    start = np.maximum(host.start, np.append(first, end[:-1]))
    is_unlinked = (origin < 0) & ~is_older
    step[is_unlinked] = window_index(start, end, work_start[is_unlinked])
    events.step[work] = take_or(host.number, step)
    return start, end


def _step_kinds(loop: LoopActivity, host: HostSteps, complete: Flags) -> Text:
    """A step with a backward pass is `train`. Beside those, one with only other work is `eval`."""
    events = loop.events

    def contains(rows: Ints) -> Flags:
        numbers = events.step.take(rows)
        numbers = numbers[np.append(True, numbers[1:] != numbers[:-1])[: len(numbers)]]
        return np.isin(host.number, numbers[numbers != NONE])

    is_pause = host.number == NONE
    trains = contains(np.flatnonzero(events.phase == Phase.BACKWARD))
    trains |= (host.source == StepSource.OPTIMIZER) & ~is_pause
    may_train = (host.source != StepSource.SERVING) & ~is_pause
    if (may_train & ~trains).any():
        # Where no op shows the backward pass, as in the replay of a graph, its kernels do.
        kernels = events.of_kind(*KERNELS)
        kernels = kernels[~events.has_parent_of(kernels, Kind.OP) | events.is_replayed(kernels)]
        trains |= contains(events.with_name(kernels, is_backward))
    trains &= may_train
    code = np.where(is_pause, _KINDS.index(PAUSE), NONE)
    if trains.any():
        code[may_train] = _KINDS.index(TRAIN)
        if (doubtful := may_train & ~trains & complete).any():
            doubtful &= contains(events.of_kind(Kind.OP, Kind.KERNEL))
            code[doubtful & ~_precedes_backward(loop, host, trains)] = _KINDS.index(EVAL)
    return Text(code.astype(np.int32), _KINDS).compacted()


def _precedes_backward(loop: LoopActivity, host: HostSteps, trains: Flags) -> Flags:
    """Marks steps whose backward pass opens the next step, as Lightning's markers have it."""
    events = loop.events
    backward = np.sort(events.start_ns[events.phase == Phase.BACKWARD])
    first = take_or(backward, np.searchsorted(backward, host.start).clip(max=len(backward) - 1), 0)
    before = loop.calls.count(host.start, first)
    opens = trains & (len(backward) > 0) & (20 * before < loop.calls.count(host.start, host.end))
    return np.append(opens[1:], False)


def has_lost_work(loop: LoopActivity, host: HostSteps, lost_launches: Ints) -> Flags:
    """Marks the steps with so many launches that lack device work that their figures are wrong."""
    events = loop.events
    if not len(lost_launches):
        return np.zeros(len(host), bool)

    def per_step(launches: Ints) -> Ints:
        step = window_index(host.start, host.end, events.start_ns[launches])
        return np.bincount(step[step >= 0], minlength=len(host))

    return per_step(lost_launches) * _LAUNCHES_PER_LOST > per_step(events.of_kind(Kind.LAUNCH))


def trusted_until(loop: LoopActivity) -> int:
    """The time up to which a truncated file can be trusted.

    Profilers write host threads one after another, then device work in order of time. So only a
    file that reaches the device work has whole steps: those launched before its last launch.
    """
    launches = loop.events.launch[loop.work]
    return int(loop.events.start_ns[launches[launches >= 0]].max(initial=-1))
