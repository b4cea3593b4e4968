"""Element types. Their names are NumPy's and ml_dtypes', which PyTorch and JAX share."""

import re
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steplens.checkpoint._errors import CheckpointError
from steplens.sharding._dtypes import full_name

Array = NDArray[Any]

SAFETENSORS_NAMES = {
    "bool": "BOOL",
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"F{n}" for n in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}
# The others are saved with an untyped storage and their own name.
TORCH_STORAGES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
# NumPy has nothing like these, so their arrays hold the bits.
_BITS = {"float4_e2m1fn_x2": "uint8", "complex32": "uint32", "bits8": "uint8", "bits16": "uint16"}
_BITS |= dict.fromkeys(("bits1x8", "bits2x4", "bits4x2"), "uint8")
_JAX_ONLY = {"int2", "int4", "uint2", "uint4", "float4_e2m1fn"}
_JAX_ONLY |= {"float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"}
TORCH_DTYPES = {*SAFETENSORS_NAMES, *TORCH_STORAGES, *_BITS}
ORBAX_DTYPES = (TORCH_DTYPES | _JAX_ONLY) - {*_BITS, "uint2", "uint4", "float8_e4m3"}
DTYPES = TORCH_DTYPES | _JAX_ONLY


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _BITS or is_native(name) or name not in DTYPES:
        return carrier(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def coded_dtype(code: str) -> np.dtype[Any]:
    """From a code such as `<f4`. NumPy itself would also parse Python literals in it."""
    if not re.fullmatch(r"[<>|=]?[biufc][0-9]{1,2}", code):
        raise ValueError(f"unknown dtype {code[:40]!r}")
    return np.dtype(code)


def is_native(name: str) -> bool:
    return hasattr(np, name)


@cache
def carrier(name: str) -> np.dtype[Any]:
    """A type of the same size, enough to move the bytes. Importing ml_dtypes takes a second."""
    if name not in DTYPES:
        raise ValueError(f"unknown dtype {name!r}")
    return np.dtype(name if is_native(name) else _BITS.get(name, f"u{1 + (name == 'bfloat16')}"))


def itemsize_of(name: str) -> int:
    return carrier(name).itemsize


def dtype_name(dtype: Any) -> str:
    """Of a name, or of NumPy's, PyTorch's, JAX's or TensorFlow's own dtype."""
    named = np.dtype(dtype) if isinstance(dtype, type) else dtype
    name = full_name(str(getattr(named, "name", named)))
    if name not in DTYPES and name != "string":
        raise CheckpointError(f"{name!r} is no dtype; use one such as float32, bfloat16 or int64")
    return name


def is_floating(name: str) -> bool:
    return "float" in name and name not in _BITS


def is_inexact(name: str) -> bool:
    return is_floating(name) or name in ("complex64", "complex128")


def raw_bytes(array: Array) -> Array:
    """A view of a contiguous array. ml_dtypes' arrays export no buffer of their own."""
    return array.reshape(-1).view(np.uint8)


def bits(array: Array) -> Array:
    """The same elements, in a type that NumPy copies fast and compares exactly."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else "V16")


_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def all_finite(array: Array, dtype: str) -> bool:
    if infinity := _INFINITY_BITS.get(dtype):
        # Many times faster than isfinite, which widens each element.
        return bool((bits(array) & 0x7FFF).max(initial=0) < infinity)
    with np.errstate(invalid="ignore"):
        return bool(np.isfinite(array.view(numpy_dtype(dtype))).all())


def overflowed(before: Array, after: Array, dtype: str) -> bool:
    """Whether the cast to `dtype` turned a finite value into NaN or Inf."""
    with np.errstate(invalid="ignore"):
        return not all_finite(after, dtype) and bool(
            (np.isfinite(before) > np.isfinite(after)).any()
        )
