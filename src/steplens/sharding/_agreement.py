"""Makes sure that all ranks mean the same call, before any data moves."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from steplens.sharding import _errors
from steplens.sharding._call import Options, subject
from steplens.sharding._devices import format_devices, named
from steplens.sharding._errors import (
    DisagreementError,
    PeerTimeoutError,
    ShardingError,
    ShardingTypeError,
)

Answers = list[tuple[Any, list[int]]]
"""Each distinct answer, with the ranks that gave it."""

_SHORT_TEXT = 64
_MAX_VERSIONS = 4


@dataclass(frozen=True)
class Party:
    """Some ranks that can talk without touching the links that carry tensors."""

    rank: int
    members: tuple[int, ...]
    poll: Callable[[tuple[int, ...], str], Answers]
    """Exchanges one line of text among the members."""

    def gather(self, value: Any) -> Answers:
        """Long values travel as digests, and in full only if they differ, once each."""
        if len(self.members) == 1:
            return [(value, [self.rank])]
        text = json.dumps(value)
        answers = self.poll(self.members, text if len(text) <= _SHORT_TEXT else f"#{digest(text)}")
        if len(answers) == 1:
            return [(value, answers[0][1])]
        if any(short.startswith("#") for short, _ in answers):
            speaks = any(ranks[0] == self.rank for _, ranks in answers)
            said = {ranks[0]: full for full, ranks in self.poll(self.members, text * speaks)}
            answers = [(said[ranks[0]], ranks) for _, ranks in answers]
        return [(json.loads(full), ranks) for full, ranks in answers]


class Turns:
    """Numbers each party's polls, which is all that pairs one rank's call with another's."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._absences: dict[str, tuple[int, ...]] = {}

    @contextmanager
    def next(self, members: tuple[int, ...]) -> Iterator[tuple[str, int]]:
        """The party's name and its turn.

        A rank that was absent may be late or may have skipped the call. In the second case every
        later call would mix the tensors of two steps, so none is made.
        """
        party = digest(format_devices(members))
        if absentees := self._absences.get(party):
            raise PeerTimeoutError(
                f"{named('rank', absentees)} missed an earlier call, so the ranks may be out of "
                "step; restart with shutdown_system and initialize_system",
                absentees,
            )
        self._counts[party] += 1
        try:
            yield party, self._counts[party]
        except PeerTimeoutError as error:
            self._absences[party] = error.ranks
            raise


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def grouped(texts: Iterable[tuple[int, str]]) -> Answers:
    ranks_by_text: dict[str, list[int]] = {}
    for rank, text in sorted(texts):
        ranks_by_text.setdefault(text, []).append(rank)
    return list(ranks_by_text.items())


def absent(ranks: Sequence[int], timeout: float) -> PeerTimeoutError:
    return PeerTimeoutError(
        f"{named('rank', ranks)} did not join the call within {timeout:g} s; check that "
        "every rank involved is alive and makes it",
        tuple(ranks),
    )


def statement(tensors: Mapping[str, Mapping[str, Any]], options: Options) -> dict[str, Any]:
    """All that the plan depends on."""
    topology = options.topology
    settings = {
        "max_temp_bytes": str(options.max_temp_bytes),
        "the topology": f"{topology!r} #{hash(topology) % 10**6}" if topology else "none",
    }
    return {"tensors": tensors, "settings": settings}


def refusal(error: ShardingError | ShardingTypeError) -> dict[str, Any]:
    return {"error": str(error), "kind": type(error).__name__}


def require_no_refusal(answers: Answers) -> None:
    """One rank's bad input is raised on all."""
    for answer, ranks in answers:
        if isinstance(answer, dict) and "error" in answer:
            kind = getattr(_errors, answer["kind"])
            raise kind(f"on {named('rank', ranks)}: " * (len(answers) > 1) + answer["error"])


def require_agreement(answers: Answers) -> None:
    require_no_refusal(answers)
    if len(answers) == 1:
        return
    claims = [(_claims(answer), ranks) for answer, ranks in answers]
    for topic in dict.fromkeys(topic for own, _ in claims for topic in own):
        versions = grouped((r, own.get(topic, "absent")) for own, ranks in claims for r in ranks)
        if len(versions) > 1:
            told = [f"{text} on {named('rank', ranks)}" for text, ranks in versions]
            more = " and others" * (len(told) > _MAX_VERSIONS)
            raise DisagreementError(
                f"ranks disagree about {topic}: {'; '.join(told[:_MAX_VERSIONS])}{more}. "
                "Make the same call on every rank"
            )


def _claims(answer: Any) -> dict[str, str]:
    if not isinstance(answer, dict) or "tensors" not in answer:
        return {"the operation": "another"}
    claims = {"the operation": answer.get("operation", "relayout"), **answer.get("settings", {})}
    for name, facts in answer["tensors"].items():
        claims |= {f"the {fact} of {subject(name)}": str(value) for fact, value in facts.items()}
    return claims
