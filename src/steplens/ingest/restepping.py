"""Finds the steps of a saved run again: for a marker of the user's, or since 0.1.0 saved it."""

import re
from dataclasses import replace
from functools import partial

from steplens.core.notes import Note, Notes
from steplens.readers.chrome.launches import lost_launches
from steplens.readers.steps.loop import Loop
from steplens.readers.steps.resolve import STEP_NOTES, StepInputs, resolve_steps
from steplens.store.capture import CUT_NOTE, CaptureInfo, Tables
from steplens.store.dataset import Dataset, Part, Stored


def with_steps_found_again(dataset: Dataset, step_marker: re.Pattern[str] | None) -> Dataset:
    """The stored files stay as they are."""
    stale = [part for part in dataset.parts if step_marker or _has_old_steps(part.info)]
    if not stale:
        return dataset
    notes = replace(dataset, parts=tuple(stale)).map(partial(_notes, step_marker))
    found = {
        id(part): replace(
            part,
            stored=Stored(
                replace(part.info, notes=own, has_old_steps=False),
                partial(_tables, step_marker, part.stored),
            ),
        )
        for part, own in zip(stale, notes, strict=True)
    }
    return replace(dataset, parts=tuple(found.get(id(part), part) for part in dataset.parts))


def _has_old_steps(info: CaptureInfo) -> bool:
    """Those of a cut or a prediction stay: the events around them are not there."""
    is_cut = any(note.kind == CUT_NOTE for note in info.notes)
    return info.has_old_steps and not (is_cut or info.is_modelled)


def _notes(step_marker: re.Pattern[str] | None, part: Part) -> tuple[Note, ...]:
    notes = Notes(note for note in part.info.notes if note.kind not in STEP_NOTES)
    _resolved(step_marker, part.stored, notes)
    return notes.templates()


def _tables(step_marker: re.Pattern[str] | None, stored: Stored) -> Tables:
    return _resolved(step_marker, stored, Notes())


def _resolved(step_marker: re.Pattern[str] | None, stored: Stored, notes: Notes) -> Tables:
    tables = stored.load()
    events = replace(tables.events, step=tables.events.step.copy(), phase=tables.events.phase * 0)
    is_truncated = any(note.kind == "truncated" for note in stored.info.notes)
    inputs = StepInputs(stored.info.format, lost_launches(events), is_truncated, step_marker)
    loop = Loop(events, tables.tracks, tables.arg_values, tables.args)
    steps, phases = resolve_steps(loop, tables.devices, tables.args, inputs, notes)
    return replace(tables, events=events, steps=steps, phases=phases)
