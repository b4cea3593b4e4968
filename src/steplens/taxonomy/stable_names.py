"""Names without the parts that change from run to run, and names that mean the same work.

Baselines store these names as text, so they cannot be columns, and a change here changes how an
old baseline pairs with a new run.
"""

import re

from steplens.taxonomy.kernels import short_kernel_name

MAX_NAME_CHARS = 200

FUSED_ATTENTION = re.compile(r"scaled_dot_product|flash_?attn|FlashAttention", re.I)
SOFTMAX = re.compile(r"^aten::_(safe_)?softmax")
BATCHED_MATMUL = re.compile(r"^aten::(bmm|baddbmm)$")
GRAPH_LAUNCH = re.compile(r"GraphLaunch")

_NODE_PREFIX = re.compile(r"^autograd::engine::evaluate_function: ")
_LOADER_SUFFIX = re.compile(r"(?<=^enumerate\(DataLoader\))#.*")
_SERIAL = re.compile(
    r"(?<=^Torch-Compiled Region): .*|(?<=^## Call CompiledFxGraph) .*|(?<=Backward)\d+$"
    r"|(?<![ #])[ #]++\d+$|\.\d+(?=$|\.clone)|\.clone|\.kd$|, (seq|op_id) = \d+"
)
_GENERATED = re.compile(r"^triton_|^(cpp|graph_\d+_cpp)_fused|fusion|^wrapped_")
_GENERATED_SERIAL = re.compile(r"(?<!_)(?:_++\d[\da-z]*+)++_*$|^graph_\d+_")
_SCOPED = re.compile(r"(\S+)/(?:[^\s/:]+:)?([^\s/:]+):?")
_VENDOR = re.compile(r"^(cuda|hip)(?=[A-Z])|(?<=::)_?(cudnn|miopen|mkldnn)_|^_?(Cudnn|Miopen)")


def is_generated(name: str) -> bool:
    """Whether a compiler wrote this kernel. Compilers number their kernels as they go."""
    return bool(_GENERATED.search(name))


def stable_name(name: str) -> str:
    """A name without serial numbers: `MulBackward0` becomes `MulBackward`."""
    # Only its start is kept, and looking for a serial takes the square of its length.
    name = name[: 10 * MAX_NAME_CHARS]
    stripped = _SERIAL.sub("", _LOADER_SUFFIX.sub("", _NODE_PREFIX.sub("", name)))
    name = stripped or name or "(unnamed)"
    return (_GENERATED_SERIAL.sub("", name) if is_generated(name) else name)[:MAX_NAME_CHARS]


def stable_kernel(name: str) -> str:
    return stable_name(short_kernel_name(name))


def without_vendor(name: str) -> str:
    """The name that CUDA's and ROCm's versions of a call or an op share."""
    return _VENDOR.sub("", name)


def module_type(name: str) -> str:
    """The class of a module: `nn.Module: Linear_3` becomes `Linear`."""
    return re.sub(r"_\d+$", "", name.split(": ", 1)[-1])


def split_scope(name: str | None) -> tuple[str | None, str | None]:
    """The module and the op in a name. JAX and TensorFlow name an op by a path of scopes."""
    if not name or not (match := _SCOPED.fullmatch(name)):
        return None, name
    scope = (module_type(each) for each in match[1].split("/") if each != "jit(main)")
    return "/".join(scope) or None, match[2]
