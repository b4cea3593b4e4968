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


def element_bytes(dtype: str) -> int | None:
    """For `Float`, `c10::BFloat16`, `long int` and the like."""
    name = re.sub(r"c10::|torch\.|[\s<>]", "", dtype.lower())
    return 1 if name.startswith("float8") else _SIZES.get(name)
