"""A run, reduced to some steps or a stretch of time."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steplens.analysis.selection import in_steps
from steplens.core.arrays import NONE, Flags, follow, renumbering
from steplens.core.errors import SteplensError
from steplens.core.intervals import Intervals
from steplens.core.notes import Note
from steplens.core.numbers import NumberSet
from steplens.core.units import format_time
from steplens.store.capture import CUT_NOTE, Tables
from steplens.store.columns import TEXT, Table
from steplens.store.dataset import Dataset, Part, Stored
from steplens.store.schema import Steps


def cut(dataset: Dataset, time: tuple[int, int] | None = None) -> Dataset:
    """Keeps the dataset's chosen steps, and `time`. Spans that cross an edge stay whole."""
    if dataset.steps is None and time is None:
        return dataset
    chosen = [f"steps {dataset.steps}"] if dataset.steps else []
    chosen += [f"{format_time(time[0])} to {format_time(time[1])}"] if time else []
    note = Note(CUT_NOTE, f"this is a cut of a longer trace: {', '.join(chosen)}", level="info")

    cuts = [partial(_cut_tables, part, dataset.steps, time) for part in dataset.parts]
    sizes = dataset.map(partial(_events_left, dataset.steps, time))
    infos = (
        replace(part.info, entries=size, notes=(*part.info.notes, note))
        for part, size in zip(dataset.parts, sizes, strict=True)
    )
    parts = tuple(
        replace(part, stored=Stored(info, load), offset_ns=0)
        for part, info, load in zip(dataset.parts, infos, cuts, strict=True)
        if info.entries
    )
    if not parts:
        raise SteplensError(
            f"{dataset.path} has no event in {', '.join(chosen)}; times count from the run's "
            "start, and `steps --json` gives each step's start_ns"
        )
    return replace(dataset, parts=parts, steps=None)


def _events_left(chosen: NumberSet | None, time: tuple[int, int] | None, part: Part) -> int:
    return len(_cut_tables(part, chosen, time).events)


def _cut_tables(part: Part, chosen: NumberSet | None, time: tuple[int, int] | None) -> Tables:
    tables = part.load()
    if chosen is not None:
        steps = tables.steps.take(np.flatnonzero(in_steps(tables.steps.step, chosen)))
        on_host = Intervals.covering(steps.host_start_ns, steps.host_end_ns)
        on_device = Intervals.covering(steps.start_ns, steps.end_ns)
        tables = _keep(tables, steps, on_host, on_device, in_steps(tables.events.step, chosen))
    if time is not None:
        window = Intervals.between(*time)
        nothing = np.zeros(len(tables.events), bool)
        tables = _keep(tables, _clipped(tables.steps, *time), window, window, nothing)
    return tables


def _clipped(steps: Steps, start: int, end: int) -> Steps:
    steps = steps.take(np.flatnonzero((steps.start_ns < end) & (steps.end_ns > start)))
    return replace(
        steps,
        start_ns=np.maximum(steps.start_ns, start),
        end_ns=np.minimum(steps.end_ns, end),
        complete=steps.complete & (steps.host_start_ns >= start) & (steps.end_ns <= end),
    )


def _keep(
    tables: Tables, steps: Steps, on_host: Intervals, on_device: Intervals, also: Flags
) -> Tables:
    events = tables.events
    start, end = events.start_ns, events.start_ns + events.duration_ns
    is_on_device = (tables.tracks.device.codes >= 0).take(events.track)
    kept = also | np.where(is_on_device, on_device.touches(start, end), on_host.touches(start, end))
    return with_events(tables, kept, steps, on_host | on_device)


def with_events(tables: Tables, kept: Flags, steps: Steps, during: Intervals) -> Tables:
    """Only these events and steps, and the phases and counters of that time."""
    events = tables.events
    step = np.where(np.isin(events.step, steps.step), events.step, NONE)
    rows = np.flatnonzero(kept)
    args = np.unique(events.args[rows])
    new = {
        "events": renumbering(rows, len(events)),
        "args": renumbering(args[args >= 0], len(tables.args)),
    }

    def narrowed(table: Table, wanted: Flags) -> Any:
        table = table.take(np.flatnonzero(wanted))
        columns = table.columns()
        for name, type_ in table.types().items():
            if type_.refers_to in new:
                columns[name] = follow(new[type_.refers_to], columns[name])
            elif type_ is TEXT:
                columns[name] = columns[name].compacted()
        return type(table)(**columns)

    phases, samples, waits = tables.phases, tables.counters.time_ns, tables.waits
    return replace(
        tables,
        events=narrowed(replace(events, step=step), kept),
        args=narrowed(tables.args, new["args"] >= 0),
        arg_values=narrowed(tables.arg_values, kept[tables.arg_values.event]),
        collectives=narrowed(tables.collectives, kept[tables.collectives.event]),
        waits=narrowed(waits, kept[waits.event] & kept[waits.waiter] & kept[waits.awaited]),
        allocator_states=narrowed(tables.allocator_states, kept[tables.allocator_states.event]),
        allocations=narrowed(tables.allocations, kept[tables.allocations.event]),
        links=narrowed(tables.links, kept[tables.links.source] & kept[tables.links.target]),
        steps=steps,
        phases=narrowed(phases, during.touches(phases.start_ns, phases.end_ns)),
        counters=narrowed(tables.counters, during.touches(samples, samples)),
    )
