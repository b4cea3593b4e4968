"""Element types, from a name or from any framework's own."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from steplens.core.dtypes import canonical_dtype, element_bytes
from steplens.sharding._errors import ShardingError, ShardingTypeError

_EXACT = re.compile(
    r"(^|[./])step$|_scale_inv$|(^|[._/])(weight|input|activation|[kv])_scale\w*$|absmax\d*$"
)


def read_dtype(dtype: Any) -> tuple[str, int]:
    """The type's name, and the bytes of one element."""
    if isinstance(dtype, str):
        dtype = canonical_dtype(dtype)
        if size := element_bytes(dtype):
            return dtype, size
    elif str(dtype).startswith("torch."):
        return str(dtype).removeprefix("torch."), dtype.itemsize
    with suppress(TypeError, ValueError, SyntaxError):
        found = np.dtype(dtype)
        if dtype is not None and found.itemsize and not found.hasobject:
            return found.name, found.itemsize
    raise ShardingTypeError(f"{dtype!r} is no element type; use one such as float32 or bfloat16")


def float_name(dtype: Any) -> str:
    name = read_dtype(dtype)[0]
    if "float" not in name and name not in ("half", "double"):
        raise ShardingError(f"dtype={dtype!r} is no float type; cast to others yourself")
    if read_dtype(dtype)[1] == 1:
        raise ShardingError(f"dtype={dtype!r} needs a scale; quantize the tensors yourself")
    return name


def keeps_dtype(name: str, itemsize: int) -> bool:
    """Whether a cast of all floats spares this one: a step count, an 8-bit weight or its scale."""
    return itemsize == 1 or bool(_EXACT.search(name))
