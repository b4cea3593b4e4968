"""Short names for kernels, which stay distinct within a list."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from steplens.taxonomy.signatures import is_identifier, parse_signature

# A generated name that is longer than this loses the parts that say least.
_MAX_PLAIN_CHARS = 36
_MAX_TUNED_CHARS = 2000
# Only their namespace says what these do.
_NAMELESS = r"kernel|run(_global)?"
# These only launch their functor.
_LAUNCHER = r"Kernel\d?|device_kernel|kentry\w*"
# All of CUTLASS 3's products have one name, so it gains the type of their first operand.
_CUTLASS_TYPE = r"(float_e\dm\d|bfloat16|half|tfloat32)_t"
# What is kept of a name that a library generates from its tuning parameters.
_TUNED_NAMES = (
    # Tensile: layouts, types and macro tile.
    r"(Cijk_A[a-z]+_B[a-z]+_[A-Z\d]+)\w*?(_MT\d+x\d+x\d+)",
    # cuBLAS's nvjet: types, tile and transposes.
    r"(nvjet_\w*?\d+x\d+)\w*(_[NT]{3})$",
    # cuBLAS, cuDNN, CUTLASS, MIOpen and TensorRT-LLM: all up to the first tile, and transposes.
    r"(?=.{53})(\w{12,}?\d+(?:x\d+)+)(?:\w*(_[nt]{2})(?=_|$))?",
    # The CuTe DSL: all before the types of the arguments.
    r"kernel_cutlass_(?:kernel_)?(\w+?)_(?:object_at|tensorptr)",
)
# Inductor lists these among a kernel's ops, although they do no work.
_VIEW_OPS = (
    r"_(_unsafe_view|view|t|transpose|permute|expand|(un)?squeeze|slice|select|split)"
    r"(?=_)(?!_backward)"
)


def short_kernel_name(name: str) -> str:
    """What a kernel does, without its namespace, template arguments and tuning parameters.

    Several kernels may share this name. To list them together, use `short_kernel_names`.
    """
    signature = parse_signature(name)
    function = signature.function
    if re.fullmatch(_NAMELESS, function) and signature.namespace:
        return f"{_unqualified(signature.namespace)}::{function}"
    if functors := signature.functors():
        functor = _without_tuning(_unqualified(functors[0]))
        if functor.startswith("GemmUniversal"):
            types = (each for each in _arguments(name) if re.fullmatch(_CUTLASS_TYPE, each))
            functor += f"<{operand}>" if (operand := next(types, None)) else ""
        return functor if re.fullmatch(_LAUNCHER, function) else f"{function}<{functor}>"
    return _without_tuning(function) or name


def short_kernel_names(names: Iterable[str]) -> dict[str, str]:
    """A short name for each of these kernels, and no two alike.

    Kernels that would share a name each gain what sets them apart, as in `gemm<half, 128>`.
    """
    return distinct_names({name: short_kernel_name(name) for name in set(names)})


def distinct_names(stems: Mapping[str, str]) -> dict[str, str]:
    """`short_kernel_names`, for a caller that has the `short_kernel_name` of each."""
    stems = dict(sorted(stems.items()))
    marks: dict[str, list[str]] = defaultdict(list)
    prefixes: dict[str, str] = defaultdict(str)
    suffixes: dict[str, list[str]] = defaultdict(list)

    def spell() -> dict[str, str]:
        changed = {*prefixes, *suffixes, *marks}
        return stems | {n: _spell(prefixes[n], stems[n], suffixes[n], marks[n]) for n in changed}

    if not (groups := _alike(stems)):
        return stems
    for group in groups:
        namespaces = {name: _namespace(name) for name in group}
        if len(set(namespaces.values())) > 1:
            prefixes |= {name: _unqualified(path) for name, path in namespaces.items()}
    # Types say more than numbers, so they are tried first.
    stages: list[tuple[Callable[[str], list[str]], dict[str, list[str]]]]
    stages = [(_name_parts, suffixes), (_argument_names, marks), (_arguments, marks)]
    for tokenize, kept in stages:
        for group in _alike(spell()):
            for name, tokens in _differences({name: tokenize(name) for name in group}).items():
                kept[name] += tokens
    return _numbered(spell())


def _namespace(name: str) -> str:
    """The namespace of the function, or of the functor if the short name is only that."""
    signature = parse_signature(name)
    if re.fullmatch(_LAUNCHER, signature.function) and (functors := signature.functors()):
        return functors[0].rpartition("::")[0]
    return signature.namespace


def _unqualified(path: str) -> str:
    return path.rpartition("::")[2]


def _without_tuning(function: str) -> str:
    if not _MAX_PLAIN_CHARS < len(function) < _MAX_TUNED_CHARS:
        return function
    if function.startswith("triton_"):
        return re.sub(_VIEW_OPS, "", function)
    found = filter(None, (re.match(pattern, function) for pattern in _TUNED_NAMES))
    return next(("".join(match.groups("")) for match in found), function)


def _name_parts(name: str) -> list[str]:
    """The parts of a generated name that its short form may have left out."""
    signature = parse_signature(name)
    return _unqualified(next(iter(signature.functors()), signature.function)).split("_")


def _arguments(name: str) -> list[str]:
    return [_unqualified(token) for token in parse_signature(name).tokens()]


def _argument_names(name: str) -> list[str]:
    return list(filter(is_identifier, _arguments(name)))


def _alike(short: Mapping[str, str]) -> list[list[str]]:
    """The groups of names that have one short name."""
    groups = defaultdict(list)
    for name, text in short.items():
        groups[text].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _differences(tokens: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """For each name, its token at each place where it parts from those that were alike so far."""
    kept: dict[str, list[str]] = {name: [] for name in tokens}
    pending = [(list(tokens), 0)]
    while pending:
        group, place = pending.pop()
        branches = defaultdict(list)
        for name in group:
            branches[tokens[name][place] if place < len(tokens[name]) else None].append(name)
        for token, names in branches.items():
            if token is None:
                continue
            if token and len(branches) > 1:
                for name in names:
                    kept[name].append(token)
            if len(names) > 1:
                pending.append((names, place + 1))
    return kept


def _spell(namespace: str, stem: str, suffixes: list[str], arguments: list[str]) -> str:
    function, _, functor = stem.removesuffix(">").partition("<")
    if not (namespace or suffixes or arguments):
        return stem
    function = "_".join([f"{namespace}::{function}" if namespace else function, *suffixes])
    inside = ", ".join(filter(None, [functor, *arguments]))
    return f"{function}<{inside}>" if inside else function


def _numbered(short: dict[str, str]) -> dict[str, str]:
    """Numbers the names that differ only in their punctuation, such as a pointer's star."""
    taken = set(short.values())
    for group in _alike(short):
        number = 1
        for name in group[1:]:
            while (text := f"{short[name]} #{number + 1}") in taken:
                number += 1
            taken.add(text)
            short[name] = text
    return short
