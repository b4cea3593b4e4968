"""Element types. Their names are NumPy's and ml_dtypes', which PyTorch and JAX share."""

import re
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steplens.checkpoint._errors import CheckpointError
from steplens.core.dtypes import DTYPES, canonical_dtype

Array = NDArray[Any]

SAFETENSORS_NAMES = {name: row.safetensors for name, row in DTYPES.items() if row.safetensors}
TORCH_STORAGES = {name: row.torch_storage for name, row in DTYPES.items() if row.torch_storage}
TORCH_DTYPES = {name for name, row in DTYPES.items() if row.only_in != "jax"}
# NumPy has nothing like these types, so their arrays hold the bits as unsigned integers.
_OPAQUE = {name for name, row in DTYPES.items() if row.only_in == "torch"}
ORBAX_DTYPES = set(DTYPES) - _OPAQUE - {"uint2", "uint4", "float8_e4m3"}
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy or ml_dtypes type of this name, or an unsigned integer if neither has one."""
    if name in _OPAQUE or is_numpy_dtype(name) or name not in DTYPES:
        return carrier_dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def parse_type_code(code: str) -> np.dtype[Any]:
    """The type of a code such as `<f4`. NumPy alone would also evaluate Python literals in it."""
    if not re.fullmatch(r"[<>|=]?[biufc][0-9]{1,2}", code):
        raise ValueError(f"unknown dtype {code[:40]!r}")
    return np.dtype(code)


def is_numpy_dtype(name: str) -> bool:
    # NumPy 1 has the type, but not `np.bool`.
    return name == "bool" or hasattr(np, name)


@cache
def carrier_dtype(name: str) -> np.dtype[Any]:
    """A NumPy type of the same size, enough to move bytes. Importing ml_dtypes takes a second."""
    if name not in DTYPES:
        raise ValueError(f"unknown dtype {name!r}")
    return np.dtype(name if is_numpy_dtype(name) else f"u{DTYPES[name].itemsize}")


@cache
def itemsize_of(name: str) -> int:
    return carrier_dtype(name).itemsize


def dtype_name(dtype: Any) -> str:
    """Our name for a dtype, given as text or as NumPy's, PyTorch's, JAX's or TensorFlow's own."""
    named = np.dtype(dtype) if isinstance(dtype, type) else dtype
    name = canonical_dtype(str(getattr(named, "name", named)))
    if name not in DTYPES and name != "string":
        raise CheckpointError(f"{name!r} is no dtype; use one such as float32, bfloat16 or int64")
    return name


def is_floating(name: str) -> bool:
    return "float" in name and name not in _OPAQUE


def is_inexact(name: str) -> bool:
    return is_floating(name) or name in ("complex64", "complex128")


def as_bytes(array: Array) -> Array:
    """A contiguous array viewed as bytes. ml_dtypes' arrays export no buffer of their own."""
    return array.reshape(-1).view(np.uint8)


def as_bits(array: Array) -> Array:
    """The array viewed as a type that NumPy copies fast and compares bit for bit."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else "V16")


def all_finite(array: Array, dtype: str) -> bool:
    if infinity := _INFINITY_BITS.get(dtype):
        # Many times faster than isfinite, which widens each element.
        return bool((as_bits(array) & 0x7FFF).max(initial=0) < infinity)
    with np.errstate(invalid="ignore"):
        return bool(np.isfinite(array.view(numpy_dtype(dtype))).all())


def overflowed(before: Array, after: Array, dtype: str) -> bool:
    """Whether the cast to `dtype` turned a finite value into NaN or Inf."""
    if all_finite(after, dtype):
        return False
    with np.errstate(invalid="ignore"):
        return bool((np.isfinite(before) > np.isfinite(after)).any())
