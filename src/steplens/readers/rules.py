"""A user's rules for reading traces: which kernels communicate, and which range marks a step."""

import os
import re
import warnings
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.records import dataclass
from steplens.core.settings import read_toml
from steplens.core.versions import Self

if TYPE_CHECKING:
    from steplens.taxonomy.communication import Communication

_MAX_NAMES_KEPT = 4096


class _RuleEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pattern: str
    kind: Literal["collective", "compute"] = "collective"
    operation: str | None = None


class _RuleFile(msgspec.Struct, forbid_unknown_fields=True):
    kernel: list[_RuleEntry] = []
    version: Literal[1] = 1


@dataclass(frozen=True)
class KernelRule:
    pattern: str
    regex: re.Pattern[str] | None
    """None if the pattern is not a valid regular expression, as a kernel's name often is not."""
    is_collective: bool
    operation: str | None

    def matches(self, name: str) -> bool:
        """Tries the pattern as text too, so that a pasted name matches despite its brackets."""
        return self.pattern.lower() in name.lower() or bool(self.regex and self.regex.search(name))

    @property
    def remark(self) -> str:
        """What to append to a message that says that the rule matches nothing."""
        return "" if self.regex else " as text, and is a bad regular expression"


class TraceRules:
    """The user's kernel rules and step marker. `fingerprint` identifies them in the cache."""

    def __init__(
        self, source: Path | None, step_marker: str | None = None, is_shared: bool = False
    ) -> None:
        self.source = source
        self.is_shared = is_shared
        """Whether the file is meant for all runs, so a rule need not match in this one."""
        self.step_marker_text = step_marker
        self.step_marker = None if step_marker is None else _compile_step_marker(step_marker)
        self.kernel = _read_kernel_rules(source) if source else []
        self.fingerprint = repr([(r.pattern, r.is_collective, r.operation) for r in self.kernel])
        self.fingerprint += repr(step_marker)
        # Names are long, and every rank has the same ones.
        self.collective = lru_cache(_MAX_NAMES_KEPT)(self._collective)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "collective"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, collective=lru_cache(_MAX_NAMES_KEPT)(self._collective))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | None = None, step_marker: str | None = None
    ) -> Self:
        """The rules in `path`, or else in `$STEPLENS_RULES`, followed by the built-in ones."""
        chosen = path or os.environ.get("STEPLENS_RULES")
        return cls(Path(chosen).expanduser() if chosen else None, step_marker, is_shared=not path)

    def _collective(self, kernel_name: str) -> "Communication | None":
        """What this kernel does between devices, or None if it computes."""
        from steplens.taxonomy.communication import Communication, kernel_communication

        rule = next((rule for rule in self.kernel if rule.matches(kernel_name)), None)
        if rule is None:
            return kernel_communication(kernel_name)
        return Communication(rule.operation) if rule.is_collective else None


def _read_kernel_rules(path: Path) -> list[KernelRule]:
    advice = "write each rule as [[kernel]] with pattern, kind and operation"
    rules = []
    for rule in read_toml(path, _RuleFile, advice).kernel:
        regex = _compile_regex(rule.pattern)
        if not rule.pattern.strip():
            raise SteplensError(f"{path}: a pattern must be text, and not empty; {advice}")
        if not (regex or re.search(r"\w", rule.pattern)):
            raise SteplensError(f"{path}: {rule.pattern!r:.60} is a bad regular expression; fix it")
        is_collective = rule.kind == "collective"
        if rule.operation is not None and not is_collective:
            raise SteplensError(
                f"{path}: {rule.pattern!r} is of kind compute, and has an operation; remove one"
            )
        operation = None if rule.operation is None else _parse_operation(rule.operation, path)
        rules.append(KernelRule(rule.pattern, regex, is_collective, operation))
    return rules


def _parse_operation(text: str, path: Path) -> str:
    """Normalizes spellings such as `AllReduce` and `all-reduce` to `all_reduce`."""
    from steplens.taxonomy.communication import OPERATIONS

    letters = re.sub(r"[\s_-]", "", text.lower())
    for operation in OPERATIONS:
        if operation.replace("_", "") == letters:
            return operation
    choices = ", ".join(sorted(OPERATIONS))
    raise SteplensError(f"{path}: `operation` is {text!r}; leave it out, or use one of {choices}")


def _compile_regex(pattern: str) -> re.Pattern[str] | None:
    try:
        # Python warns of brackets in brackets, which the names of templates have.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError):
        return None


def _compile_step_marker(text: str) -> re.Pattern[str]:
    """Accepts the text literally too, so that a pasted name matches despite its brackets."""
    if not (isinstance(text, str) and text):
        raise SteplensError("the step marker is empty; give a part of the name of a step's range")
    try:
        pattern = re.compile(text)
        return pattern if pattern.fullmatch(text) else re.compile(f"{text}|{re.escape(text)}")
    except (re.error, OverflowError, RecursionError):
        return re.compile(re.escape(text))
