"""What a process group's description and a collective's operation say about them."""

import re

# No rank leaves one of these before all ranks have entered it.
SYNCHRONIZING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
POINT_TO_POINT = ("send", "recv", "send_recv")
GLOO_PREFIX = "gloo:"

# The words with which DeviceMesh and Megatron describe their groups. The first that fits decides.
_ROLE_WORDS = {
    "dp": "dp|fsdp|hsdp|ddp|data|replicate|shard|batch",
    "pp": "pp|pipe|pipeline",
    "tp": "tp|tensor",
    "ep": "ep|expert",
    "cp": "cp|context",
}


def role_in_description(description: str) -> str | None:
    """The parallelism that a description names: `mesh_dp_shard` gives `dp`."""
    for role, words in _ROLE_WORDS.items():
        if re.search(rf"(^|_)({words})(_|$)", description.lower()):
            return role
    return None
