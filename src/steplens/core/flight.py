"""What a flight record says beyond its calls. Its reader stores this as arguments of events."""

import msgspec

# On the event that spans the whole dump.
GROUP_STATUS = "group status"
IS_PARTIAL = "is partial"
# On a send or a receive.
P2P_NUMBER = "p2p number"


class GroupStatus(msgspec.Struct, frozen=True):
    """A rank's counters for one process group, from `pg_status`."""

    id: int
    """The rank's own number for the group. Other ranks may have another."""
    name: str | None
    """None if the dump has no call of the group."""
    enqueued: int
    completed: int
