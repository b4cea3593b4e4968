"""What a user says about names: which kernels communicate, and which range marks a step."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.settings import read_toml
from steplens.taxonomy.communication import Communication, kernel_communication


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pattern: re.Pattern  # type: ignore[type-arg]
    kind: Literal["collective", "compute"] = "collective"
    operation: str | None = None


class _RuleFile(msgspec.Struct, forbid_unknown_fields=True):
    kernel: list[Rule] = []
    version: Literal[1] = 1


class Rules:
    def __init__(self, source: Path | None, step_marker: str | None = None) -> None:
        self.source = source
        self.step_marker_text = step_marker
        self.step_marker = None if step_marker is None else _step_marker(step_marker)
        self._kernel = _read(source) if source else []
        self.fingerprint = repr([(r.pattern.pattern, r.kind, r.operation) for r in self._kernel])
        self.fingerprint += repr(step_marker)
        # Names are long, and every rank has the same ones.
        self.collective = lru_cache(maxsize=4096)(self._collective)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | None = None, step_marker: str | None = None
    ) -> Self:
        """The rules in `path`, or else in `$STEPLENS_RULES`, followed by the built-in ones."""
        path = path or os.environ.get("STEPLENS_RULES")
        return cls(Path(path).expanduser() if path else None, step_marker)

    def _collective(self, kernel_name: str) -> Communication | None:
        """What this kernel does between devices, or None if it computes."""
        rule = next((rule for rule in self._kernel if rule.pattern.search(kernel_name)), None)
        if rule is None:
            return kernel_communication(kernel_name)
        return Communication(rule.operation) if rule.kind == "collective" else None


def _read(path: Path) -> list[Rule]:
    advice = "write each rule as [[kernel]] with pattern, kind and operation"
    return read_toml(path, _RuleFile, advice, _compile).kernel


def _compile(_: type, pattern: object) -> re.Pattern[str]:
    if not (isinstance(pattern, str) and pattern):
        raise TypeError("a pattern must be text, and not empty")
    try:
        return re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"bad regular expression ({error})") from None


def _step_marker(text: str) -> re.Pattern[str]:
    """A name that was pasted whole matches too, whatever brackets it has."""
    if not (isinstance(text, str) and text):
        raise SteplensError("the step marker is empty; give a part of the name of a step's range")
    try:
        pattern = re.compile(text)
        return pattern if pattern.fullmatch(text) else re.compile(f"{text}|{re.escape(text)}")
    except (re.error, OverflowError, RecursionError):
        return re.compile(re.escape(text))
