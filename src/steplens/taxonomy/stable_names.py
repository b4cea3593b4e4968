"""Names without the parts that change from run to run, and names that mean the same work.

Baselines store these names as text, so they cannot be columns, and a change here changes how an
old baseline pairs with a new run.
"""

import re

from steplens.core.patterns import lazy_regex

MAX_NAME_CHARS = 200

FUSED_ATTENTION = lazy_regex(r"scaled_dot_product|flash_?attn|FlashAttention", re.I)
SOFTMAX = lazy_regex(r"^aten::_(safe_)?softmax")
BATCHED_MATMUL = lazy_regex(r"^aten::(bmm|baddbmm)$")
GRAPH_LAUNCH = lazy_regex(r"GraphLaunch")

_NODE_PREFIX = lazy_regex(r"^autograd::engine::evaluate_function: ")
_LOADER_SUFFIX = lazy_regex(r"(?<=^enumerate\(DataLoader\))#.*")
_SERIAL = lazy_regex(
    r"(?<=^Torch-Compiled Region): .*|(?<=^## Call CompiledFxGraph) .*|(?<=Backward)\d+$"
    r"|(?<![ #])[ #]+\d+$|\.\d+(?=$|\.clone)|\.clone|\.kd$|, (seq|op_id) = \d+"
)
_GENERATED = lazy_regex(r"^triton_|^(cpp|graph_\d+_cpp)_fused|fusion|^wrapped_")
_GENERATED_SERIAL = lazy_regex(r"(?<!_)(?:_+\d[\da-z]*)+_*$|^graph_\d+_")
_SCOPED = lazy_regex(r"(\S+)/(?:[^\s/:]+:)?([^\s/:]+):?")
_VENDOR = lazy_regex(r"^(cuda|hip)(?=[A-Z])|(?<=::)_?(cudnn|miopen|mkldnn)_|^_?(Cudnn|Miopen)")

_RETURN_TYPE = r"^(void|std::enable_if<.*?>::type) "
_ANONYMOUS_NAMESPACE = r"(\(anonymous namespace\)|<unnamed>)::"
# A generic kernel says nothing until one knows the functor that it was instantiated with.
_GENERIC_KERNEL = (
    r"elementwise\w*kernel|^reduce_kernel|multi_tensor_apply|^(device_kernel|Kernel\d?|kentry)$"
)
_FUNCTOR = r"Functor|_kernel|^launch_|[a-z]Ops$|^cutlass_\w*\d|Impl$|Fwd|Bwd|Gemm|Fmha"
_FUNCTOR_WRAPPER = r"gpu_\w*kernel|[AB]?(Un|Bin)aryFunctor|func_wrapper|TensorIterator|Opaque"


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
    return stable_name(_stored_kernel_name(name))


def _stored_kernel_name(name: str) -> str:
    """A kernel's function and functor, as baselines spell them.

    `kernel_names` is free to find better names to show. This spelling must stay as it is.
    """
    if name.startswith(("Memcpy", "Memset")):
        return name
    name = re.sub(_ANONYMOUS_NAMESPACE, "", name)
    signature = re.sub(_RETURN_TYPE, "", name)
    is_mangled = signature.startswith("_Z")
    if not (is_mangled or "<" in signature or "(" in signature):
        return name
    words = _mangled_identifiers(signature) if is_mangled else _identifiers(signature)
    if not words or signature == words[0]:
        return name
    function, *arguments = words
    if re.search(_GENERIC_KERNEL, function):
        for word in arguments:
            if re.search(_FUNCTOR, word) and not re.match(_FUNCTOR_WRAPPER, word):
                return f"{function}<{word}>"
    return function


def _identifiers(name: str) -> list[str]:
    """Identifiers without their namespaces, unless all that would be left is `kernel`."""
    paths = (word.split("::") for word in re.findall(r"[A-Za-z_][\w:]*", name))
    return ["::".join(path[-2 if path[-1] == "kernel" else -1 :]) for path in paths]


def _mangled_identifiers(name: str) -> list[str]:
    """The function's name, then all later identifiers, from Itanium's length-prefixed form."""
    length_prefix = re.compile(r"[1-9][0-9]{0,2}(?=[A-Za-z_])")
    words = []
    namespaces = 0
    position = end_of_path = len("_ZN" if name.startswith("_ZN") else "_Z")
    while length := length_prefix.search(name, position):
        position = length.end() + int(length[0])
        words.append(name[length.end() : position])
        if length.start() == end_of_path:
            end_of_path = position
            namespaces = len(words) - 1
    return words[namespaces:]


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
