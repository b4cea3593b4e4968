"""Phases in a compiled program, where the host's order says nothing but the ops' names do."""

import numpy as np

from steplens.core.intervals import Intervals
from steplens.readers.resolve.phases import phases_table
from steplens.store.schema import DEVICE_WORK, Args, Events, Kind, Phase, Phases
from steplens.taxonomy.phases import BACKWARD_SCOPE, FORWARD_SCOPE, OPTIMIZER_SCOPE

_SIGNS = {
    Phase.OPTIMIZER: OPTIMIZER_SCOPE,
    Phase.BACKWARD: BACKWARD_SCOPE,
    Phase.FORWARD: FORWARD_SCOPE,
}


def phases_by_name(events: Events, args: Args) -> Phases:
    """Fills in `phase`. With no backward op to be seen, no phase can be told."""
    work, ops = events.of_kind(*DEVICE_WORK), events.of_kind(Kind.OP, Kind.HOST_COLLECTIVE)
    rows = np.append(work, ops)
    names = (args.op.take(events.args[work]), events.name.take(ops))
    phase = np.concatenate([each.map(_phase_of, np.uint8, Phase.OTHER) for each in names])
    if not (phase == Phase.BACKWARD).any():
        return Phases.of()
    if not (phase == Phase.FORWARD).any():
        # TensorFlow does not mark its forward ops.
        phase[phase == Phase.OTHER] = Phase.FORWARD
    loaders = events.of_kind(Kind.LOADER)
    events.phase[rows], events.phase[loaders] = phase, Phase.INPUT
    rows = np.append(rows, loaders)
    times: dict[Phase, Intervals] = {
        each: Intervals.covering(*events.spans(rows[events.phase[rows] == each]))
        for each in Phase
        if each != Phase.OTHER
    }
    return phases_table(times)


def _phase_of(name: str) -> Phase:
    return next((phase for phase, sign in _SIGNS.items() if sign.search(name)), Phase.OTHER)
