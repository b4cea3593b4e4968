"""Which entries are an optimizer's state for a weight, and how that follows the weight."""

import re
from typing import NamedTuple

from steplens.checkpoint._pieces import Shape
from steplens.checkpoint.mapping.links import Link

PARAMETER_LIST = re.compile(r"(^|\.)param_groups\.\d+\.params$")
MASTER_WEIGHTS = "param"
_SLOTS = "exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer|param|fp32_param"
_FORMS = (
    # Megatron, optax, and PyTorch's `get_state_dict`.
    re.compile(rf"(?P<before>(?:.+\.)?optimizer\.state\.(?P<slot>{_SLOTS})\.)(?P<weight>.+)"),
    re.compile(r"(?P<before>(?:.+\.)?opt_state\.(?:\w+\.)*?(?P<slot>mu|nu)\.)(?P<weight>.+)"),
    re.compile(r"(?P<before>(?:.+?\.)??state\.)(?P<weight>.+\D.*)(?P<after>\.(?P<slot>\w+))"),
    re.compile(
        r"(?P<before>(?:.+?\.)??param_groups\.)(?!\d+\.)(?P<weight>.+)(?P<after>\.(?P<slot>\w+))"
    ),
)
_USUAL_NAMES = {"mu": "exp_avg", "nu": "exp_avg_sq", "fp32_param": MASTER_WEIGHTS}
# If a weight is multiplied by s, its gradient is divided by s.
_POWERS = {MASTER_WEIGHTS: 1, "exp_avg_sq": -2, "max_exp_avg_sq": -2}


class Slot(NamedTuple):
    """One kind of state, such as the first moment, and what its names have around a weight's."""

    kind: str
    before: str
    after: str

    @property
    def is_well_known(self) -> bool:
        return self.kind in (*_SLOTS.split("|"), "step")

    def name_for(self, weight: str) -> str:
        return f"{self.before}{weight}{self.after}"

    def follow(self, link: Link) -> Link:
        """A weight's link, with what its scale and shift mean for this state."""
        if self.kind == MASTER_WEIGHTS or not link.changes_values:
            return link
        return link._replace(scale=link.scale ** _POWERS.get(self.kind, -1), shift=0.0)


def slot_of(name: str) -> tuple[Slot, str] | None:
    """For a name such as `optimizer.state.fc.weight.exp_avg`, its slot and `fc.weight`."""
    for form in _FORMS:
        if found := form.fullmatch(name):
            kind = _USUAL_NAMES.get(found["slot"], found["slot"])
            slot = Slot(kind, found["before"], found.groupdict().get("after", ""))
            # A trainer may keep all it has under `state`, the model included.
            if slot.is_well_known or re.search("opt|param_groups", slot.before):
                return slot, found["weight"]
    return None


def is_elementwise(shape: Shape | None) -> bool:
    """Whether state has a value for each element of its weight, unlike a step count."""
    return bool(shape) and shape != (1,)
