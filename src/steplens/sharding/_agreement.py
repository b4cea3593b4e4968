"""Makes sure that all ranks mean the same call, before any data moves."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from steplens.sharding import _errors
from steplens.sharding._arguments import RelayoutOptions, describe_tensor
from steplens.sharding._errors import DisagreementError, PeerTimeoutError
from steplens.sharding._mesh import format_devices, name_ids

Answers = list[tuple[Any, list[int]]]
"""Each distinct answer, with the ranks that gave it."""

_MAX_INLINE_CHARS = 64
_MAX_VERSIONS_SHOWN = 4


@dataclass(frozen=True)
class StoreGroup:
    """Ranks that exchange messages through the job's key-value store, not the tensors' links."""

    rank: int
    members: tuple[int, ...]
    poll: Callable[[tuple[int, ...], str], Answers]
    """Exchanges one line of text among the members."""

    def gather(self, value: Any) -> Answers:
        """Each distinct JSON value with its ranks. Long ones travel in full only if they differ."""
        if len(self.members) == 1:
            return [(value, [self.rank])]
        text = json.dumps(value)
        is_short = len(text) <= _MAX_INLINE_CHARS
        answers = self.poll(self.members, text if is_short else f"#{_digest(text)}")
        if len(answers) == 1:
            return [(value, answers[0][1])]
        if any(short.startswith("#") for short, _ in answers):
            is_first = any(ranks[0] == self.rank for _, ranks in answers)
            in_full = self.poll(self.members, text if is_first else "")
            full_texts = {ranks[0]: full for full, ranks in in_full}
            answers = [(full_texts[ranks[0]], ranks) for _, ranks in answers]
        return [(json.loads(full), ranks) for full, ranks in answers]

    def agree(self, description: dict[str, Any]) -> Answers:
        """Gathers each member's description of a call, and raises unless they agree."""
        answers = self.gather(description)
        require_agreement(answers)
        return answers

    def alone(self) -> "StoreGroup":
        return replace(self, members=(self.rank,))


class PollCounter:
    """Numbers each group's polls. That number alone pairs one rank's call with another's."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._absences: dict[str, tuple[int, ...]] = {}

    @contextmanager
    def next(self, members: tuple[int, ...]) -> Iterator[tuple[str, int]]:
        """Yields the group's key in the store, and the number of this poll.

        A rank that was absent may be late or may have skipped the call. In the second case every
        later call would mix the tensors of two steps, so none is made.
        """
        key = _digest(format_devices(members))
        if absentees := self._absences.get(key):
            raise PeerTimeoutError(
                f"{name_ids('rank', absentees)} missed an earlier call, so the ranks may be "
                "out of step; restart with shutdown_system and initialize_system",
                absentees,
            )
        self._counts[key] += 1
        try:
            yield key, self._counts[key]
        except PeerTimeoutError as error:
            self._absences[key] = error.ranks
            raise


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def group_ranks(texts: Iterable[tuple[int, str]]) -> Answers:
    """Groups pairs of a rank and its text by text."""
    ranks_by_text: dict[str, list[int]] = {}
    for rank, text in sorted(texts):
        ranks_by_text.setdefault(text, []).append(rank)
    return list(ranks_by_text.items())


def absent_error(ranks: Sequence[int], timeout: float) -> PeerTimeoutError:
    return PeerTimeoutError(
        f"{name_ids('rank', ranks)} did not join the call within {timeout:g} s; check that "
        "every rank involved is alive and makes it",
        tuple(ranks),
    )


def describe_call(tensors: Mapping[str, Any], options: RelayoutOptions) -> dict[str, Any]:
    """Everything that the plan depends on, as a rank sends it to the others to compare."""
    topology = options.topology
    settings = {
        "max_temp_bytes": str(options.max_temp_bytes),
        "the topology": f"{topology!r} #{hash(topology) % 10**6}" if topology else "none",
    }
    return {"tensors": tensors, "settings": settings}


def describe_error(error: Exception) -> dict[str, Any]:
    """What a rank with bad input sends in place of a description of its call."""
    return {"error": str(error), "kind": type(error).__name__}


def raise_peer_error(answers: Answers) -> None:
    """Raises one rank's input error on every rank."""
    for answer, ranks in answers:
        if isinstance(answer, dict) and "error" in answer:
            kind = getattr(_errors, answer["kind"])
            where = f"on {name_ids('rank', ranks)}: " if len(answers) > 1 else ""
            raise kind(where + answer["error"])


def require_agreement(answers: Answers) -> None:
    """Raises a `DisagreementError` about the first thing that the ranks describe differently."""
    raise_peer_error(answers)
    if len(answers) == 1:
        return
    views = [(_flatten_description(answer), ranks) for answer, ranks in answers]
    for topic in dict.fromkeys(topic for view, _ in views for topic in view):
        versions = group_ranks(
            (r, view.get(topic, "absent")) for view, ranks in views for r in ranks
        )
        if len(versions) > 1:
            texts = [f"{text} on {name_ids('rank', ranks)}" for text, ranks in versions]
            more = " and others" if len(texts) > _MAX_VERSIONS_SHOWN else ""
            raise DisagreementError(
                f"ranks disagree about {topic}: {'; '.join(texts[:_MAX_VERSIONS_SHOWN])}{more}. "
                "Make the same call on every rank"
            )


def _flatten_description(answer: Any) -> dict[str, str]:
    """Flattens a description of a call into a text for each topic that a message can name."""
    if not isinstance(answer, dict) or "tensors" not in answer:
        return {"the operation": "another"}
    claims = {"the operation": answer.get("operation", "relayout"), **answer.get("settings", {})}
    for name, facts in answer["tensors"].items():
        tensor = describe_tensor(name)
        claims |= {f"the {key} of {tensor}": str(value) for key, value in facts.items()}
    return claims
