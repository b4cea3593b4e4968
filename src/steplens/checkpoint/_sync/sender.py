"""`WeightSender`: the trainer's side."""

import ipaddress
import secrets
import socket
import time
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from steplens.checkpoint._dtypes import (
    Array,
    dtype_name,
    is_floating,
    itemsize_of,
    numpy_dtype,
    overflowed,
)
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._extras import encode_value
from steplens.checkpoint._leaves import Leaf
from steplens.checkpoint._model import KeyPath, dotted_name
from steplens.checkpoint._pieces import Box
from steplens.checkpoint._save import describe_state, plan_outputs, run_on_all_ranks
from steplens.checkpoint._state import current_group, flatten_state, is_array, require_state
from steplens.checkpoint._sync import wire
from steplens.checkpoint._sync.address import (
    LOOPBACK,
    Address,
    AddressOrFile,
    parse_place,
    read_address,
    write_address,
)
from steplens.checkpoint._sync.server import ShardServer, Snapshot
from steplens.checkpoint._writers.base import OutputTensor
from steplens.core.errors import os_reason
from steplens.core.units import plural
from steplens.core.versions import Self

DEFAULT_TIMEOUT_S = 600.0
_VERB = "publish"


class WeightSender:
    """Offers a job's weights to other jobs, each of which takes them with a `WeightReceiver`.

    Every rank of the job, or of the PyTorch process `group`, makes one and calls `publish`.
    `address` is `tcp://SECRET@HOST:PORT`, where HOST is rank 0's machine. Or it is the path of a
    file, to which rank 0 writes such an address with a new secret, a free port and `host`. That
    is by default the loopback address, which only jobs on the same machine can reach.
    """

    def __init__(self, address: AddressOrFile, *, host: str | None = None, group: Any = None):
        self._leaves: dict[KeyPath, Leaf] = {}
        self._job = current_group(group, self._leaves.values())
        self._server: ShardServer | None = None
        self._file: Path | None = None
        self._is_offering = False
        self.version = 0
        """That of the last `publish`."""
        try:
            self._address = self._on_all_ranks(lambda: self._open_first(address, host))[0]
            places = self._on_all_ranks(self._open_others)
            if len({machine for machine, _ in places}) > 1 and _is_loopback(places[0][1][0]):
                raise CheckpointError(
                    f"the ranks are on several machines, which cannot reach {self._address}; pass "
                    "rank 0's name as host=, or in the address"
                )
            self._senders = [place for _, place in places]
            self._on_all_ranks(lambda: self._write_file(parse_place(address)))
        except BaseException:
            self.close()
            raise

    def _on_all_ranks(self, step: Any) -> list[Any]:
        return run_on_all_ranks(self._job, step, _VERB)

    def _open_first(self, given: AddressOrFile, host: str | None) -> Address | None:
        place = parse_place(given)
        if isinstance(place, Address) and host is not None:
            raise CheckpointError("the address names its host; leave host= out, or pass a file")
        if self._job.rank != 0:
            return None
        address = place if isinstance(place, Address) else Address.new(host or LOOPBACK)
        server = self._listen(address)
        if ipaddress.ip_address(server.host.partition("%")[0]).is_unspecified:
            raise CheckpointError(f"no job can connect to {address.host}; name rank 0's machine")
        return replace(address, port=server.port)

    def _open_others(self) -> tuple[str, tuple[str, int]]:
        """Listens on the interface that leads to rank 0. Gives this machine's name, and where."""
        first = self._address
        if self._server:
            return socket.gethostname(), (self._server.host, first.port)
        try:
            family, *_, target = socket.getaddrinfo(first.host, first.port, 0, socket.SOCK_DGRAM)[0]
            # This only looks up the route, and sends nothing.
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                host = probe.getsockname()[0]
        except OSError as error:
            raise CheckpointError(
                f"there is no route to {first}: {os_reason(error)}; name rank 0's machine"
            ) from None
        server = self._listen(replace(first, host=host, port=0))
        return socket.gethostname(), (server.host, server.port)

    def _listen(self, address: Address) -> ShardServer:
        try:
            self._server = ShardServer(address.host, address.port, address.secret)
        except (OSError, UnicodeError) as error:
            cause = os_reason(error) if isinstance(error, OSError) else "it is no host's name"
            raise CheckpointError(
                f"cannot listen at {address}: {cause}; name rank 0's machine, and a free port"
            ) from None
        return self._server

    def _write_file(self, place: Address | Path) -> None:
        if self._job.rank == 0 and isinstance(place, Path):
            write_address(place, self._address)
            self._file = place.absolute()

    @property
    def address(self) -> str:
        """The address for receivers. It holds the secret, so keep it out of logs."""
        return str(self._address.url)

    @property
    def bytes_sent(self) -> int:
        """The bytes of weights that this rank has sent so far."""
        return self._open_server().bytes_sent

    def publish(self, state: Any, version: int | None = None, *, dtype: Any = None) -> int:
        """Offers a copy of the state in place of the last, and returns its version.

        It waits for no receiver, and the state may change as soon as it returns. `version` is by
        default one more than the last. With `dtype`, floating-point matrices travel as that.
        """
        server = self._open_server()
        chosen = self.version + 1 if version is None else version
        values: list[tuple[KeyPath, Any]] = []

        def describe() -> tuple[Any, ...]:
            if type(chosen) is not int or not 0 <= chosen < 1 << 62:
                raise CheckpointError(f"{chosen!r:.40} is no version; pass a count, as of steps")
            wire_dtype = None if dtype is None else dtype_name(dtype)
            if wire_dtype and (not is_floating(wire_dtype) or itemsize_of(wire_dtype) < 2):
                raise CheckpointError(f"weights cannot travel as {wire_dtype}; pass bfloat16")
            described = describe_state(
                _arrays_of(state, values), self._leaves, self._job.size > 1, _VERB
            )
            return (chosen, wire_dtype), secrets.token_hex(16), described

        try:
            calls, (token, *_), states = zip(*self._on_all_ranks(describe), strict=True)
            if len(set(calls)) > 1:
                raise CheckpointError("the ranks publish different versions or dtypes; pass one")
            outputs, origins, _ = plan_outputs(states)
            for output, origin in zip(outputs, origins, strict=True):
                if output.path != origin:
                    raise CheckpointError(
                        f"{dotted_name(origin)!r} differs between the ranks, and is no DTensor "
                        "that tells how; wrap it with DTensor.from_local, or leave it out"
                    )
            tensors = [_offered(output, calls[0][1]) for output in outputs]
            # The last copy goes first, so that host memory holds only one.
            server.serve(None)
            self._is_offering = False
            snapshot = Snapshot(token, {})
            self._on_all_ranks(lambda: self._copy(snapshot, tensors, origins))
        finally:
            self._leaves.clear()
        if self._job.rank == 0:
            offer = wire.Offer(token, chosen, self._senders, tensors, values)
            server.serve(snapshot, offer)
        self._is_offering = True
        self.version = chosen
        return chosen

    def _copy(
        self, snapshot: Snapshot, tensors: Sequence[wire.OfferedTensor], origins: Sequence[KeyPath]
    ) -> None:
        """Copies the shards that this rank is to send. Tied weights share their copy."""
        copies: dict[Hashable, Array] = {}
        for index, (tensor, origin) in enumerate(zip(tensors, origins, strict=True)):
            for position, shard in enumerate(tensor.shards):
                if shard.sender == self._job.rank:
                    leaf = self._leaves[origin]
                    box = Box(shard.start, shard.stop)
                    key = (leaf.memory_key() or origin, box, tensor.dtype)
                    if key not in copies:
                        copies[key] = _host_copy(leaf, leaf.boxes.index(box), tensor)
                    snapshot.shards[index, position] = (box, copies[key])
        self._open_server().serve(snapshot)

    def wait(self, receivers: int = 1, timeout: float = DEFAULT_TIMEOUT_S) -> None:
        """Waits until so many receiving jobs have all of the last version. Every rank calls it."""
        server = self._open_server()
        if not self._is_offering:
            raise CheckpointError("no weights are on offer; call publish first")
        deadline = time.monotonic() + timeout
        while True:
            # Each exchange is short, so that the process group's own timeout plays no part.
            count = server.count_receivers(receivers) if self._job.rank == 0 else 0
            count, is_late = self._job.gather((count, time.monotonic() > deadline))[0]
            if count >= receivers:
                return
            if is_late:
                raise CheckpointError(
                    f"{count} of {plural(receivers, 'receiver')} took version {self.version} from "
                    f"{self._address} in {timeout:g} s; see that they run, and have this address"
                )

    def close(self) -> None:
        """Stops serving, frees the copy, and removes the address's file."""
        server = self._server
        self._server = None
        if server:
            server.close()
            # A sender that was started since may have put its own address there.
            with suppress(CheckpointError, OSError):
                if self._file and (found := read_address(self._file)) and found == self._address:
                    self._file.unlink()

    def _open_server(self) -> ShardServer:
        if self._server is None:
            raise CheckpointError("this sender is closed; make a new one")
        return self._server

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<WeightSender at {self._address}, version {self.version}>"


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host.partition("%")[0]).is_loopback


def _offered(output: OutputTensor, wire_dtype: str | None) -> wire.OfferedTensor:
    """A tensor as it is offered. Vectors, scales and 8-bit floats keep their dtype."""
    is_wide = is_floating(output.dtype) and itemsize_of(output.dtype) > 1
    is_scale = "scale" in str(output.path[-1]).rpartition(".")[2]
    is_cast = is_wide and len(output.shape) > 1 and not is_scale
    dtype = wire_dtype if wire_dtype and is_cast else output.dtype
    shards = [wire.Shard(rank, *box) for box, rank in output.owners.items()]
    return wire.OfferedTensor(output.path, output.shape, dtype, shards)


def _host_copy(leaf: Leaf, position: int, tensor: wire.OfferedTensor) -> Array:
    data = leaf.data(position)
    if tensor.dtype == leaf.dtype:
        return np.array(data, order="C")
    with np.errstate(all="ignore"):
        wide = data if data.itemsize > 2 else data.astype(np.float32)
        copy = wide.astype(numpy_dtype(tensor.dtype), order="C")
    if overflowed(wide, copy, tensor.dtype):
        raise CheckpointError(
            f"{dotted_name(tensor.path)!r} has values that {tensor.dtype} cannot hold; pass a "
            "wider dtype"
        )
    return copy


def _arrays_of(state: Any, values: list[tuple[KeyPath, Any]]) -> dict[str, Any]:
    """The state's arrays by name. Its values that JSON can hold are added to `values`.

    It is one pass, since a module's `state_dict` may be a collective.
    """
    require_state(state)
    arrays: dict[str, Any] = {}
    for path, value in flatten_state(state):
        if not is_array(value):
            with suppress(UnreadableError):
                values.append((path, encode_value(value)))
        elif arrays.setdefault(dotted_name(path), value) is not value:
            raise CheckpointError(f"two entries of the state are called {dotted_name(path)!r}")
    return arrays
