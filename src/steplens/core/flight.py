"""What a flight recorder dump says beyond its calls. Its reader stores this in event arguments."""

import msgspec

# Arguments of the event that spans the whole dump.
GROUP_STATUS = "group status"
IS_PARTIAL = "is partial"
# An argument of a send or a receive.
P2P_NUMBER = "p2p number"


class GroupStatus(msgspec.Struct, frozen=True):
    """A rank's counters for one process group, from `pg_status`."""

    id: int
    """The rank's own number for the group. Other ranks may have another."""
    name: str | None
    """None if the dump has no call of the group."""
    enqueued: int
    completed: int
