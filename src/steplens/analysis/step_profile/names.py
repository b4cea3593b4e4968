"""Names without what changes from run to run."""

import json
import re
import zlib
from typing import Any

from steplens.analysis.short_names import short_kernel

_NODE = re.compile(r"^autograd::engine::evaluate_function: ")
_LOADER = re.compile(r"(?<=^enumerate\(DataLoader\))#.*")
_SERIAL = re.compile(
    r"(?<=^Torch-Compiled Region): .*|(?<=^## Call CompiledFxGraph) .*|(?<=Backward)\d+$"
    r"|(?<![ #])[ #]++\d+$|\.\d+(?=$|\.clone)|\.clone|\.kd$|, (seq|op_id) = \d+"
)
_GENERATED = re.compile(r"^triton_|^(cpp|graph_\d+_cpp)_fused|fusion|^wrapped_")
_GENERATED_SERIAL = re.compile(r"(?<!_)(?:_++\d[\da-z]*+)++_*$|^graph_\d+_")
_SCOPED = re.compile(r"(\S+)/(?:[^\s/:]+:)?([^\s/:]+):?")
_LONGEST, _MAIN_INPUTS = 200, 2


def is_generated(name: str) -> bool:
    """Written by a compiler, which numbers its kernels as it goes."""
    return bool(_GENERATED.search(name))


def stable_name(name: str) -> str:
    # Only its start is kept, and looking for a serial takes the square of its length.
    name = name[: 10 * _LONGEST]
    name = _SERIAL.sub("", _LOADER.sub("", _NODE.sub("", name))) or name or "(unnamed)"
    return (_GENERATED_SERIAL.sub("", name) if is_generated(name) else name)[:_LONGEST]


def stable_kernel(name: str) -> str:
    return stable_name(short_kernel(name))


def module_type(name: str) -> str:
    return re.sub(r"_\d+$", "", name.split(": ", 1)[-1])


def split_scope(name: str | None) -> tuple[str | None, str | None]:
    """JAX and TensorFlow name an op by a path, whose start stands for a module."""
    if not name or not (match := _SCOPED.fullmatch(name)):
        return None, name
    scope = (module_type(each) for each in match[1].split("/") if each != "jit(main)")
    return "/".join(scope) or None, match[2]


def signature(shapes: str | None, dtypes: str | None, scalars: str | None) -> str | None:
    """The tensors that an op is given, and lists such as a window's size. Not plain numbers."""
    if shapes is None:
        return None
    sizes, types, values = map(_as_list, (shapes, dtypes, scalars))
    words = []
    for at, size in enumerate(sizes):
        dtype, value = (str(each[at]) if at < len(each) else "" for each in (types, values))
        if size:
            words.append(f"{dtype.removeprefix('c10::')}{json.dumps(size, separators=(',', ':'))}")
        elif value.startswith("[") and value != "[]":
            words.append(f"({value.strip('[]').replace(' ', '')})")
    return " ".join(words)[:_LONGEST] or None


def digests(op: str | None, inputs: str) -> tuple[str, str]:
    """Of the first tensors' sizes, which every version records, and of their types and the lists.

    Later tensors come and go with the way in which an op is called, as `out=` does.
    """
    tensors = [word for word in inputs.split() if word[0] != "("][:_MAIN_INPUTS]
    lists = [word for word in inputs.split() if word[0] == "("]
    forms = ([word.partition("[")[2] for word in tensors], tensors + lists)
    plain, whole = (f"{zlib.crc32(ascii([op, *form]).encode()):08x}" for form in forms)
    return plain, whole


def _as_list(text: str | None) -> list[Any]:
    try:
        found = json.loads(text or "[]")
    except ValueError:
        return []
    return found if isinstance(found, list) else []
