from typing import Any

from numpy.typing import NDArray

def scan(
    data: memoryview, keys: tuple[bytes, ...], max_depth: int, /
) -> tuple[int, list[bytes], list[list[bytes]]]: ...
def nest(
    track: NDArray[Any], start: NDArray[Any], end: NDArray[Any], slack: int, parent: NDArray[Any], /
) -> None: ...
def xline(
    data: bytes | bytearray | memoryview, lifted: NDArray[Any], /
) -> tuple[list[bytes], list[bytes], bytes, bool]: ...
def opcodes(data: bytes, table: bytes, heaviest: int, /) -> int: ...
