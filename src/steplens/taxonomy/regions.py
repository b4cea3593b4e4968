"""Which spans are the user's own regions, and the name that the calls of one region share."""

import re

from steplens.core.patterns import lazy_regex

# An XPlane does not tell a `TraceAnnotation` from the runtime's own spans, which have C++ names.
RUNTIME_SPAN = lazy_regex(
    r"::|^(PjitFunction|TFE_|Eager[A-Z]|ParseArguments$|(Batched)?DevicePut|Wait for \w+ holds$)"
)
JIT_CALL = lazy_regex(r"^PjitFunction\(")

_MAX_NAME_CHARS = 2000
# A number that is joined to any other word is part of a name, as in `fc1`, `conv2d` or `fp32`.
_COUNTED = (
    "step|iter|iteration|batch|microbatch|mb|ubatch|layers?|blocks?|epoch|chunk|stage|rank|expert"
    "|bucket|req|request|forward|backward|fwd|bwd"
)
_SERIALS = (
    # `bs=64`
    r"[ ,]*(?<!\w)[a-z_]+ ?= ?-?\d[\d.]*(?![\w.])",
    # `layer 3`, `layers.3.mlp`, `ProfilerStep#3` and `generation_32(32)`
    r"(?<![ _.#:/-])[ _.#:/-]*(?<![^\W_])(?<![a-z]\d\.)\d+(?![^\W_])",
    # vLLM's sums of query and key lengths
    r"\((?:(?:s[qk])+\d+)+\)",
    # `layer3` and `Forward_mb3`
    rf"(?<![a-z])(?P<word>{_COUNTED})\d+(?![^\W_])",
)
# PyTorch's pipeline schedules name an action by its stage, its type and its microbatch.
_PIPELINE_ACTION = r"^PP:\d+([A-Z_]+?)\d*$"
_EMPTIED_BRACKETS = r" ?[(\[][ ,]*[)\]]"
_COMPILED_GRAPH = r"(?<=^## Call CompiledFxGraph) .*"


def region_name(name: str) -> str:
    """An annotation's name without serial numbers and counts: `Forward 3` becomes `Forward`."""
    text = re.sub(_PIPELINE_ACTION, r"PP:\1", re.sub(_COMPILED_GRAPH, "", name[:_MAX_NAME_CHARS]))
    text, found = re.subn("|".join(_SERIALS), r"\g<word>", text, flags=re.IGNORECASE)
    return (re.sub(_EMPTIED_BRACKETS, "", text).strip(" _.:/-") if found else text) or name
