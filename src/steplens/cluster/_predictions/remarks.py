"""What a prediction says about its own limits."""

from steplens.analysis.replay.scene import Scene
from steplens.cluster._predictions.rescaling import Move
from steplens.core.notes import Notes
from steplens.core.units import format_bytes, format_share
from steplens.devices.catalogue import usable_bytes
from steplens.store.schema import FRAMES, HOST


def remark_on_method(move: Move, share: float | None, communicates: bool) -> None:
    notes = move.notes
    notes.inform(
        "estimate", "the new times are estimates, from a replay; the host's time is kept as it was"
    )
    if share is not None and share < 1:
        notes.inform(
            "partly_modelled",
            f"{format_share(1 - share)} of device time lacks a formula, sizes or a rate: its "
            "kernels are scaled by their kind and bounded, its collectives sized from their "
            "time and taken to span the job, and its copies to and from the host carried over",
        )
    if (resizing := move.resizing).changes_count:
        sizes = f"{resizing.devices:,} to {resizing.new_devices:,} devices"
        notes.inform("resized", f"going from {sizes} changes only data-parallel collectives")
    if communicates:
        notes.inform(
            "links_assumed",
            "a trace does not describe its links; unless --source does, they are the usual ones",
        )


def remark_on_host(notes: Notes, scenes: list[Scene], speedup: float) -> None:
    has_stacks = any(len(t.events.of_kind(*FRAMES)) for scene in scenes for t in scene.timelines)
    notes.warn(
        "host_bound",
        "the host sets the pace, and the range covers neither another host nor the profiler's "
        f"overhead{', which stacks make large' if has_stacks else ''}; the device's own work runs "
        f"{speedup:.2f}× as fast",
    )


def remark_on_memory(move: Move, scenes: list[Scene]) -> None:
    notes, captures = move.notes, [t.excerpt.whole for scene in scenes for t in scene.timelines]
    before, after = move.source.device.memory_gib, move.target.device.memory_gib
    if not (before and after) or before == after:
        return
    levels = (
        t.allocations.allocated_bytes[~t.allocations.device.where(HOST.__eq__)] for t in captures
    )
    peak, room = (
        max(int(each.max(initial=0)) for each in levels),
        usable_bytes(move.target.device) or 0,
    )
    has = f"{move.target.device.name} has {after:g} GiB against {before:g}"
    if peak > room:
        over = f"{format_bytes(peak)}, is {format_bytes(peak - room)} too much"
        notes.warn("does_not_fit", f"{has}, and this step's peak, {over}; use a smaller batch")
    elif after > before:
        notes.inform("more_memory", f"{has}; a larger batch is another case, for steplens plan")
    elif not peak:
        notes.warn("may_not_fit", f"{has}; record with --memory to learn whether this step fits")
