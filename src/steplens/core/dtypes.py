"""Element types, under the names that profilers give them."""

import re

_NAMES_BY_SIZE = {
    1: "bool byte char signedchar unsignedchar int8 uint8 qint8 quint8",
    2: "half bfloat16 float16 short shortint shortunsignedint int16 uint16",
    4: "float float32 int unsignedint int32 uint32 complexhalf",
    8: "double float64 long longint longlong longunsignedint int64 uint64 complexfloat",
    16: "complexdouble",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_PRECISIONS = {"double": "fp64", "float": "fp32", "half": "fp16", "bfloat16": "bf16"}
_PRECISIONS |= {"float64": "fp64", "float32": "fp32", "float16": "fp16", "signedchar": "int8"}


def _plain(dtype: str) -> str:
    return re.sub(r"c10::|torch\.|[\s<>]", "", dtype.lower())


def element_bytes(dtype: str) -> int | None:
    """For `Float`, `c10::BFloat16`, `long int` and the like."""
    return 1 if _plain(dtype).startswith("float8") else _SIZES.get(_plain(dtype))


def precision_of(dtype: str) -> str:
    """The name that hardware sheets use, such as `bf16`."""
    name = _plain(dtype)
    return "fp8" if name.startswith("float8") else _PRECISIONS.get(name, name)
