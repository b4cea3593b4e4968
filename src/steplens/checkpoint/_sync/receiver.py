"""`WeightReceiver`: the side of the job that serves or samples."""

import secrets
import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from steplens.checkpoint._checkpoint import Checkpoint
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._leaves import Leaf
from steplens.checkpoint._load import load, source_for_state
from steplens.checkpoint._model import StoredEntry, dotted_name
from steplens.checkpoint._save import run_on_all_ranks
from steplens.checkpoint._state import current_group, flatten_state, leaf_of, require_state
from steplens.checkpoint._sync import wire
from steplens.checkpoint._sync.address import Address, AddressOrFile, parse_place, read_address
from steplens.checkpoint._sync.fetching import HeldOffer, LostSenderError, fetched_directly
from steplens.checkpoint._sync.sender import DEFAULT_TIMEOUT_S
from steplens.checkpoint.tensor_map import MapOrPath, as_map
from steplens.core.errors import os_reason

_RETRY_S = 0.05
_VERB = "receive"


@dataclass(frozen=True)
class WeightUpdate:
    """What `WeightReceiver.receive` has done."""

    version: int
    bytes: int
    """Of weights, that this rank has taken, in the attempt that succeeded."""
    state: Any = field(repr=False)
    """The state that was filled. It is the one that was passed, unless that cannot be changed."""


class _Outcome(NamedTuple):
    """How one rank's step of an attempt went."""

    token: str | None
    problem: str | None
    """Why it must be tried again."""
    is_late: bool


class WeightReceiver:
    """Takes the weights that another job's `WeightSender` offers, into any layout.

    Every rank of the job, or of the PyTorch process `group`, makes one and calls `receive`.
    `address` is the sender's URL or file, which need not exist yet. `tensor_map` turns the
    sender's tensors into this job's. With a `name`, a sender that waits for several receivers
    counts this one once, however often it is restarted.
    """

    def __init__(
        self,
        address: AddressOrFile,
        tensor_map: MapOrPath | None = None,
        *,
        name: str | None = None,
        group: Any = None,
    ) -> None:
        self._place = parse_place(address)
        self._map = None if tensor_map is None else as_map(tensor_map)
        self._name = secrets.token_hex(16) if name is None else str(name)
        self._group = group
        self._token: str | None = None
        self.version: int | None = None
        """That of the weights that the state has. None before the first, or if they are mixed."""

    def available(self) -> int | None:
        """The version that `receive` would take now, or None. Any rank may call it alone."""
        with suppress(LostSenderError):
            return self._latest(self._token, is_waiting=False)[1].version
        return None

    def receive(
        self,
        state: Any,
        version: int | None = None,
        *,
        strict: bool = True,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> WeightUpdate:
        """Waits for weights that it has not had yet, or for `version`, and fills the state.

        The state is as for `load`. All ranks get the same version, each only its own part. If
        the sender is lost, it starts again until `timeout` seconds have passed.
        """
        leaves: dict[str, Leaf] = {}
        named: dict[str, Any] = {}
        job = current_group(self._group, leaves.values())
        deadline = time.monotonic() + timeout
        is_mixed = False

        def describe() -> None:
            require_state(state)
            # Once and on all ranks, since a module's `state_dict` may be a collective.
            named.update((dotted_name(path), value) for path, value in flatten_state(state))
            leaves.update((name, leaf) for name in named if (leaf := leaf_of(named[name])))

        def agree(step: Any) -> str | None:
            """Runs a step on all ranks. Returns why they must all try again, if they must."""

            def attempt() -> _Outcome:
                token = problem = None
                try:
                    token = step()
                except LostSenderError as error:
                    problem = str(error)
                return _Outcome(token, problem, time.monotonic() > deadline)

            outcomes = run_on_all_ranks(job, attempt, _VERB)
            problem = next(filter(None, (outcome.problem for outcome in outcomes)), None)
            if len({outcome.token for outcome in outcomes}) > 1:
                problem = problem or "its ranks found different versions"
            if problem and any(outcome.is_late for outcome in outcomes):
                mixed = ", and the state now has parts of two versions" if is_mixed else ""
                raise CheckpointError(
                    f"got no weights from {self._place} in {timeout:g} s, as {problem}{mixed}; see "
                    "that the sender runs, and has this address"
                )
            return problem

        run_on_all_ranks(job, describe, _VERB)
        while True:
            with ExitStack() as connections:
                transfer = _Transfer(self, state, leaves, connections)
                if not agree(lambda: transfer.prepare(version, named)):  # noqa: B023 (called at once)
                    is_mixed = True
                    self._token = self.version = None
                    if not agree(lambda: transfer.run(strict)):  # noqa: B023
                        return self._finish(transfer, is_first=job.rank == 0)
            time.sleep(_RETRY_S)

    def _finish(self, transfer: "_Transfer", is_first: bool) -> WeightUpdate:
        held = transfer.held
        if is_first:
            # The weights are whole, whatever has become of the sender since.
            with suppress(LostSenderError):
                held.ask_first(wire.Received(held.offer.token, self._name))
        self._token = held.offer.token
        self.version = held.offer.version
        return WeightUpdate(self.version, held.bytes, transfer.state)

    def _latest(self, other_than: str | None, is_waiting: bool) -> tuple[Address, wire.Offer]:
        place = self._place
        address = place if isinstance(place, Address) else read_address(place)
        if address is None:
            raise LostSenderError("that file is not there")
        try:
            with closing(wire.Connection.to(address)) as first:
                answer = first.ask(wire.Latest(other_than, is_waiting))
        except (OSError, UnicodeError) as error:
            cause = os_reason(error) if isinstance(error, OSError) else "it is no host's name"
            raise LostSenderError(f"{address} does not answer ({cause})") from None
        except wire.StrangerError as error:
            # A file may be left from a sender that was killed, and whose port another now has.
            if address is place:
                raise
            raise LostSenderError(str(error).partition(";")[0]) from None
        if not isinstance(answer, wire.Offer):
            raise LostSenderError("it has published nothing new")
        return address, answer

    def __repr__(self) -> str:
        return f"<WeightReceiver from {self._place}, version {self.version}>"


class _Transfer:
    """One attempt of one rank."""

    def __init__(
        self, receiver: WeightReceiver, state: Any, leaves: dict[str, Leaf], stack: ExitStack
    ) -> None:
        self._receiver = receiver
        self._leaves = leaves
        self._stack = stack
        self.state = state

    def prepare(self, version: int | None, named: dict[str, Any]) -> str:
        """Has every sender hold the newest offer, and plans the map. Returns the offer's token."""
        receiver = self._receiver
        address, offer = receiver._latest(receiver._token if version is None else None, True)
        if version is not None and offer.version > version:
            raise CheckpointError(
                f"{receiver._place} has gone on to version {offer.version}, and {version} is no "
                "more; have the sender wait, or take the newest"
            )
        if version is not None and offer.version < version:
            raise LostSenderError(f"it is still at version {offer.version}")
        self.held = HeldOffer(address, offer)
        self.held.connect(self._stack)
        source = source_for_state(self.held.source(), receiver._map, named)
        entries = {e.name: fetched_directly(e) for e in self._once(source.catalog.entries)}
        self._source = replace(source, catalog=replace(source.catalog, entries=entries))
        return offer.token

    def _once(self, entries: dict[str, StoredEntry]) -> Iterator[StoredEntry]:
        """The entries, but for those that are tied here to an earlier one."""
        filled: set[Hashable] = set()
        for name, entry in entries.items():
            key = self._leaves[name].memory_key() if name in self._leaves else None
            if key is None or key not in filled:
                yield entry
            filled.add(key)

    def run(self, strict: bool) -> str:
        group = self._receiver._group
        self.state = load(Checkpoint(self._source), self.state, strict=strict, group=group)
        return self.held.offer.token
