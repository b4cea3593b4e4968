"""Call stacks, as PyTorch dumps them: a list of frames, the innermost first, C++ among Python."""

import re
from typing import Any, NamedTuple

from steplens.store.schema import Phase

_OP = re.compile(r"at::_ops::(\w+?)(_[A-Z]\w*|_(int|dim|names|dtype|memory_format|self)\w*)?::")
_NODE = re.compile(r"torch::autograd::generated::(\w+)::apply")
_BACKWARD = re.compile(r"autograd::Engine::|autograd/graph\.py|\): _?(engine_run_)?backward$", re.M)
_OPTIMIZER = re.compile(r"[/\\]optim[/\\]")
_INPUT = re.compile(r"[/\\]utils[/\\]data[/\\]")
_FORWARD = re.compile(r"\): (_call_impl|forward)$", re.M)
_MAX_FRAMES = 200


class Stack(NamedTuple):
    text: str
    """The Python frames, split by `;`, or with none of those the others."""
    op: str | None
    phase: Phase


class Stacks:
    """Numbers the distinct stacks. A dump shares its frames, which makes that quick."""

    def __init__(self) -> None:
        self.found: list[Stack] = []
        self._by_identity: dict[tuple[int, ...], int] = {}
        self._by_value: dict[Stack, int] = {}

    def number(self, frames: Any) -> int:
        frames = frames[:_MAX_FRAMES] if isinstance(frames, list | tuple) else ()
        key = tuple(map(id, frames))
        if (number := self._by_identity.get(key)) is None:
            stack = _stack([_frame(frame) for frame in frames if isinstance(frame, dict)])
            number = self._by_identity[key] = self._by_value.setdefault(stack, len(self.found))
            self.found += [stack] * (number == len(self.found))
        return number


def _frame(frame: dict[Any, Any]) -> tuple[str, bool]:
    file, line, name = (
        str(value)[:500]
        if isinstance(value := frame.get(key), str | int) and _is_short(value)
        else "?"
        for key in ("filename", "line", "name")
    )
    text = f"{file}({line}): {name}".replace(";", ",").encode(errors="replace").decode()
    return text, file.endswith(".py") or file.startswith("<")


def _is_short(value: str | int) -> bool:
    return isinstance(value, str) or abs(value) < 2**63


def _stack(frames: list[tuple[str, bool]]) -> Stack:
    every = "\n".join(text for text, _ in frames)
    nodes = _NODE.findall(every)
    ops = nodes or [f"aten::{match[0]}" for match in _OP.findall(every)]
    phases = {Phase.BACKWARD: _BACKWARD, Phase.INPUT: _INPUT, Phase.FORWARD: _FORWARD}
    # Lightning runs forward and backward inside the optimizer's step.
    phases[Phase.OPTIMIZER] = _OPTIMIZER
    phase = next((phase for phase, sign in phases.items() if sign.search(every)), Phase.OTHER)
    python = [text for text, is_python in frames if is_python]
    op = ops[-1] if ops else None
    return Stack(";".join(python) or op or "", op, phase)
