"""Call stacks as text."""

import numpy as np

from steplens.core.arrays import NONE, Ints, follow, renumbering
from steplens.core.trees import path_ids
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import DEVICE_WORK, FRAMES, among


def paths(names: Text, parent: Ints, wanted: Ints, separator: str) -> Text:
    """For each wanted node of a forest, the names from its root down to it."""
    ids, examples = path_ids(parent, names.codes)
    above, labels = follow(ids, parent[examples]).tolist(), names.take(examples).tolist()
    used, codes = np.unique(follow(ids, wanted), return_inverse=True)

    def spelled(path: int) -> str | None:
        parts = []
        while path != NONE:
            parts.append(labels[path] or "")
            path = above[path]
        return separator.join(reversed(parts)) if parts else None

    return Text.of(map(spelled, used.tolist())).take(codes)


def stacks_of(tables: Tables, rows: Ints) -> Text:
    """Outermost frame first, split by `;`: from Python frames, or else from a recorded text."""
    events = tables.events
    if not len(frames := events.of_kind(*FRAMES)):
        return tables.args.stack.take(events.args[rows])
    position = renumbering(frames, len(events))
    parent, wanted = follow(position, events.parent[frames]), follow(position, events.frame[rows])
    return paths(events.name.take(frames), parent, wanted, ";")


def stack_of(tables: Tables, row: int) -> str | None:
    """That of one event. Work has the stack of its launch, and a call that of its op."""
    events = tables.events
    if among(events.kind[[row]], *DEVICE_WORK)[0]:
        row = int(events.origin_of(np.array([row]))[0])
    while row != NONE:
        frame = row if among(events.kind[[row]], *FRAMES)[0] else int(events.frame[row])
        frames = []
        while frame != NONE:
            frames.append(events.name[frame] or "")
            frame = int(events.parent[frame])
        if stack := ";".join(reversed(frames)) or tables.args.stack.take(events.args[[row]])[0]:
            return stack
        row = int(events.parent[row])
    return None
