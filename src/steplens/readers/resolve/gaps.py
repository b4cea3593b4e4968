"""Notes on what a capture does not show, and which figures that takes away."""

from steplens.core.arrays import Ints
from steplens.core.notes import Notes
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT, MONITOR_LOG, Tables
from steplens.store.schema import HOST, Kind

# Every command prints these, the ones that they name too.
_WHAT_IT_SERVES = {
    MEMORY_SNAPSHOT: "a memory snapshot has no timeline of work; it serves memory and diagnose",
    FLIGHT_RECORD: "a flight record has no timeline of work; it serves diagnose, ranks and comm",
    MONITOR_LOG: "a monitor's log has no ops or kernels; it serves steps and watch",
}
_WHY_UNMEASURED = ("unread_accelerator", "device_not_recorded")


def note_gaps(tables: Tables, lost_launches: Ints, format_: str | None, notes: Notes) -> None:
    if format_ in _WHAT_IT_SERVES:
        notes.inform("no_timeline", _WHAT_IT_SERVES[format_])
        return
    events = tables.events
    if _communicates_unseen(tables):
        notes.warn(
            "host_only_communication",
            "communication seen on host only: the trace has no collective on the device, so any "
            "wait for one does not count as communication",
        )
    if not tables.devices.measured.any():
        if not any(note.kind in _WHY_UNMEASURED for note in notes.templates()):
            _note_unmeasured(tables, len(events.of_kind(Kind.LAUNCH)), notes)
        return
    notes.warn(
        "lost_kernels",
        "{n} {launch has|launches have} no kernel: the profiler lost that work, so some of the "
        "idle time is not real",
        len(lost_launches),
    )
    if not len(events.of_kind(Kind.LOADER)):
        notes.inform(
            "no_loader",
            "{n} {capture has|captures have} no data loader span, so input wait is unknown there",
        )
    if not len(tables.phases):
        notes.inform(
            "no_phases",
            "no op in {n} {capture|captures} names a phase, so phases are unknown there",
        )


def _note_unmeasured(tables: Tables, launches: int, notes: Notes) -> None:
    if launches:
        notes.warn(
            "no_device_work",
            "{n} {launch|launches}, no GPU work captured, so device figures are unknown; record "
            "with ProfilerActivity.CUDA and no other CUPTI tool or counter mode",
            launches,
        )
    elif tables.devices.device[0] == HOST:
        notes.warn(
            "generic_trace",
            "no event here is known to be work: it opens as plain tracks for ops, sql and "
            "export, and the step breakdown is unknown",
        )
    else:
        notes.warn(
            "unknown_device_work",
            "this accelerator's events are kept but not known to be work, so device figures "
            "are unknown",
        )


def _communicates_unseen(tables: Tables) -> bool:
    events, on_cpu = tables.events, tables.devices.device[0] == HOST
    if len(events.of_kind(Kind.HOST_COLLECTIVE if on_cpu else Kind.COLLECTIVE)):
        return False
    launched = any(name.startswith(("nccl:", "c10d::")) for name in events.name.values)
    return launched or len(tables.collectives) > 0
