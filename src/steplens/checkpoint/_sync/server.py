"""The threads with which one rank of a sender answers receivers, while the trainer goes on."""

import math
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from threading import BoundedSemaphore, Condition, Thread
from weakref import WeakValueDictionary

import numpy as np

from steplens.checkpoint._dtypes import Array, as_bits
from steplens.checkpoint._pieces import Box
from steplens.checkpoint._sync import wire
from steplens.checkpoint._sync.wire import Connection, Done, Nothing, Offer
from steplens.checkpoint.mapping.links import View

# Those that have yet to prove the secret. More wait in the listening socket's queue.
_MAX_STRANGERS = 64
_BACKLOG = 1024
# A receiver's rank may wait this long for the other ranks' transfers.
_IDLE_S = 1800.0


@dataclass(eq=False)
class Snapshot:
    """This rank's copy of its shards of one version."""

    token: str
    shards: dict[tuple[int, int], tuple[Box, Array]]
    """By the positions of the tensor and of the shard in the offer."""
    receivers: set[str] = field(default_factory=set)


class ShardServer:
    """Serves the current snapshot, and an earlier one for as long as a connection holds it."""

    def __init__(self, host: str, port: int, secret: str) -> None:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        self._listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        self.host, self.port = self._listener.getsockname()[:2]
        self.bytes_sent = 0
        self._secret = secret
        self._changed = Condition()
        self._current: Snapshot | None = None
        self._offer: Offer | None = None
        self._held: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()
        self._connections: set[Connection] = set()
        self._strangers = BoundedSemaphore(_MAX_STRANGERS)
        self._is_closed = False
        self._thread = Thread(target=self._accept, name="steplens-weights", daemon=True)
        self._thread.start()

    def serve(self, snapshot: Snapshot | None, offer: Offer | None = None) -> None:
        """Makes a snapshot the current one. With its offer, receivers are told of it."""
        with self._changed:
            self._current = snapshot
            self._offer = offer
            if snapshot:
                self._held[snapshot.token] = snapshot
            self._changed.notify_all()

    def count_receivers(self, wanted: int) -> int:
        """How many receivers have the current snapshot. It waits a moment for so many."""
        with self._changed:
            receivers = self._current.receivers if self._current else set()
            self._changed.wait_for(lambda: len(receivers) >= wanted, wire.MAX_WAIT_S)
            return len(receivers)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self.serve(None)
            sockets = [connection.socket for connection in self._connections]
        # Closing alone does not wake a thread that waits on a socket.
        for each in (self._listener, *sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._strangers.acquire() and not self._is_closed:
            try:
                connection = Connection(self._listener.accept()[0])
                Thread(target=self._run, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):
                self._strangers.release()
                # It may have run out of files or threads, for now.
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, wire.MAX_WAIT_S)

    def _run(self, connection: Connection) -> None:
        with closing(connection), suppress(OSError):
            try:
                is_known = connection.admits(self._secret)
            finally:
                self._strangers.release()
            with self._changed:
                if self._is_closed or not is_known:
                    return
                self._connections.add(connection)
            try:
                connection.socket.settimeout(_IDLE_S)
                self._answer_all(connection)
            finally:
                with self._changed:
                    self._connections.discard(connection)

    def _answer_all(self, connection: Connection) -> None:
        held = None
        while True:
            request = connection.receive(wire.Request)
            if isinstance(request, wire.Hold):
                with self._changed:
                    held = self._held.get(request.token)
                connection.send(Done() if held else Nothing())
            elif isinstance(request, wire.Read):
                self._send_elements(connection, held, request)
            else:
                connection.send(self._answer(request))

    def _answer(self, request: wire.Latest | wire.Received) -> wire.Answer:
        with self._changed:
            if isinstance(request, wire.Latest):

                def newer() -> Offer | None:
                    offer = self._offer
                    return offer if offer and offer.token != request.other_than else None

                patience = wire.MAX_WAIT_S if request.is_waiting else 0
                return self._changed.wait_for(newer, patience) or Nothing()
            if snapshot := self._held.get(request.token):
                snapshot.receivers.add(request.receiver)
                self._changed.notify_all()
            return Done()

    def _send_elements(
        self, connection: Connection, held: Snapshot | None, read: wire.Read
    ) -> None:
        views = list(selected(held, read))
        nbytes = sum(view.nbytes for view in views)
        if nbytes > wire.MAX_READ_BYTES:
            raise ConnectionError("a read is too large")
        with self._changed:
            self.bytes_sent += nbytes
        connection.send_arrays([np.ascontiguousarray(view) for view in views])


def selected(held: Snapshot | None, read: wire.Read) -> Iterator[Array]:
    """Views of what is asked for. They are made from raw strides, so every bound is checked."""
    for each in read.selections:
        if not held or (each.tensor, each.shard) not in held.shards:
            raise ConnectionError("a read names no shard that is held")
        box, array = held.shards[each.tensor, each.shard]
        view = View("", each.start, each.axes, each.steps)
        is_sound = (
            len(each.extent) == len(each.axes) == len(each.steps)
            and len(each.start) == array.ndim > max(each.axes, default=-1)
            and 0 < math.prod(each.extent) <= array.size
            and max(each.steps, default=0) < 1 << 46
        )
        if not (is_sound and box.contains(view.hull(each.extent))):
            raise ConnectionError("a read reaches outside its shard")
        yield view.select(each.extent, as_bits(array), box)
