"""What a sender and a receiver say to each other, and how each proves that it has the secret.

A connection opens with a challenge each way, answered by an HMAC, so the secret never travels.
Then the receiver asks, and the sender answers. Messages are JSON after their length. The answer to
a `Read` is raw elements and their CRC-32.
"""

import hmac
import secrets
import socket
import struct
import time
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import Array, as_bytes
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._sync.address import Address

_GREETING = b"steplens weights 1\n"
_NONCE_BYTES = 32
_HANDSHAKE_S = 10.0
_NUMBER = struct.Struct("<I")
_MAX_MESSAGE_BYTES = 1 << 28
MAX_READ_BYTES = 8 << 20
_MAX_AXES = 32
MAX_WAIT_S = 0.5
"""The longest that a sender holds back an answer, to give it as soon as it is known."""
STALL_S = 120.0
"""A peer that is silent for this long in the middle of a transfer is taken to be gone."""

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Counts = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=_MAX_AXES)]


class StrangerError(CheckpointError):
    """What answers at an address is no sender with this secret."""


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Shard(msgspec.Struct, array_like=True):
    sender: _Count
    start: _Counts
    stop: _Counts


class OfferedTensor(msgspec.Struct, array_like=True):
    path: tuple[str | int, ...]
    shape: _Counts
    dtype: str
    shards: list[Shard]


class Offer(_Message):
    """One version of the weights: what there is, and which rank has each part."""

    token: str
    """Tells it from any other, even one of the same version from a sender that was restarted."""
    version: int
    senders: list[tuple[str, int]]
    tensors: list[OfferedTensor]
    values: list[tuple[tuple[str | int, ...], Any]]


class Latest(_Message):
    """Asks rank 0 for its `Offer`, unless that has this token. The answer is else `Nothing`."""

    other_than: str | None
    is_waiting: bool


class Hold(_Message):
    """Asks a rank to keep its part of an offer while the connection lasts."""

    token: str


class Selection(msgspec.Struct, array_like=True):
    """Elements of one shard, as a link's view of its source."""

    tensor: _Count
    shard: _Count
    extent: _Counts
    start: _Counts
    axes: _Counts
    steps: _Counts


class Read(_Message):
    selections: list[Selection]


class Received(_Message):
    """Tells rank 0 that all ranks of a receiver have an offer's weights."""

    token: str
    receiver: str


class Done(_Message):
    pass


class Nothing(_Message):
    pass


Request = Latest | Hold | Read | Received
Answer = Offer | Done | Nothing


def decode(data: bytes, kinds: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kinds)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise ConnectionError("a message was garbled") from None


class Connection:
    """One end. All that goes wrong with the peer is an `OSError`."""

    def __init__(self, link: socket.socket) -> None:
        self.socket = link
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def to(cls, address: Address) -> "Connection":
        connection = cls(socket.create_connection((address.host, address.port), _HANDSHAKE_S))
        try:
            connection._prove(address)
        except BaseException:
            connection.close()
            raise
        connection.socket.settimeout(STALL_S)
        return connection

    def _prove(self, address: Address) -> None:
        deadline = time.monotonic() + _HANDSHAKE_S
        if self._take(len(_GREETING), deadline) != _GREETING:
            raise StrangerError(
                f"what listens at {address} is no sender of this version; use another port, or "
                "the same steplens in both jobs"
            )
        theirs = self._take(_NONCE_BYTES, deadline)
        ours = secrets.token_bytes(_NONCE_BYTES)
        self.socket.sendall(ours + _proof(address.secret, b"receiver", theirs, ours))
        expected = _proof(address.secret, b"sender", theirs, ours)
        if not hmac.compare_digest(self._take(len(expected), deadline), expected):
            raise StrangerError(
                f"the sender at {address} has another secret; give both jobs the same address"
            )

    def admits(self, secret: str) -> bool:
        """The sender's side of the handshake. A stranger gets only zeros for its proof."""
        deadline = time.monotonic() + _HANDSHAKE_S
        ours = secrets.token_bytes(_NONCE_BYTES)
        self.socket.settimeout(_HANDSHAKE_S)
        self.socket.sendall(_GREETING + ours)
        theirs = self._take(_NONCE_BYTES, deadline)
        expected = _proof(secret, b"receiver", ours, theirs)
        is_known = hmac.compare_digest(self._take(len(expected), deadline), expected)
        proof = _proof(secret, b"sender", ours, theirs)
        self.socket.sendall(proof if is_known else bytes(len(proof)))
        return is_known

    def send(self, message: Request | Answer) -> None:
        data = msgspec.json.encode(message)
        self.socket.sendall(_NUMBER.pack(len(data)) + data)

    def receive(self, kinds: Any) -> Any:
        (length,) = _NUMBER.unpack(self._take(_NUMBER.size))
        if length > _MAX_MESSAGE_BYTES:
            raise ConnectionError(f"a message claims {length:,} bytes")
        return decode(self._take(length), kinds)

    def ask(self, request: Request) -> Answer:
        self.send(request)
        answer: Answer = self.receive(Answer)
        return answer

    def send_arrays(self, arrays: Sequence[Array]) -> None:
        value = 0
        for data in map(as_bytes, arrays):
            value = crc("crc32", data, value)
            self.socket.sendall(data.data)
        self.socket.sendall(_NUMBER.pack(value))

    def receive_arrays(self, arrays: Sequence[Array]) -> None:
        """Fills contiguous arrays."""
        value = 0
        for data in map(as_bytes, arrays):
            self._fill(data.data)
            value = crc("crc32", data, value)
        if _NUMBER.unpack(self._take(_NUMBER.size)) != (value,):
            raise ConnectionError("the weights were damaged on their way")

    def _take(self, size: int, deadline: float | None = None) -> bytes:
        data = bytearray(size)
        self._fill(memoryview(data), deadline)
        return bytes(data)

    def _fill(self, view: memoryview, deadline: float | None = None) -> None:
        while view:
            if deadline is not None:
                self.socket.settimeout(max(deadline - time.monotonic(), 1e-3))
            if not (count := self.socket.recv_into(view)):
                raise ConnectionError("the other job closed the connection")
            view = view[count:]

    def close(self) -> None:
        self.socket.close()


def _proof(secret: str, role: bytes, *nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + b"".join(nonces), "sha256")
