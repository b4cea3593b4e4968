"""Element types, from a name or from any framework's own."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from steplens.core.dtypes import element_bytes
from steplens.sharding._errors import ShardingError, ShardingTypeError

SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
SHORT_NAMES |= {"fp8": "float8_e4m3fn", "half": "float16", "double": "float64"}
SHORT_NAMES |= {"f16": "float16", "f32": "float32", "f64": "float64"}
_EXACT = re.compile(
    r"(^|[./])step$|_scale_inv$|(^|[._/])(weight|input|activation|[kv])_scale\w*$|absmax\d*$"
)


def full_name(text: str) -> str:
    """`bfloat16` for `BF16` or `torch.bfloat16`."""
    name = re.sub(r"^(torch|np|numpy|jnp)\.", "", text.strip().lower())
    return SHORT_NAMES.get(name, name)


def read_dtype(dtype: Any) -> tuple[str, int]:
    """The type's name, and the bytes of one element."""
    if isinstance(dtype, str):
        dtype = full_name(dtype)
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
