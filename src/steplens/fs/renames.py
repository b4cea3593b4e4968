"""The renames that `os` lacks. Each returns False where the system or file system has none."""

import errno
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

_IS_MACOS = sys.platform == "darwin"
_AT_FDCWD = -2 if _IS_MACOS else -100
_NO_REPLACE = 4 if _IS_MACOS else 1
_EXCHANGE = 2
# A container's system call filter answers with EPERM.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two existing paths in one step."""
    return _rename(first, second, _EXCHANGE)


def rename_new(source: Path, target: Path) -> bool:
    """Renames a file, and raises `FileExistsError` rather than replace `target`."""
    if _rename(source, target, _NO_REPLACE):
        return True
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return False
        raise
    source.unlink()
    return True


def _rename(source: Path, target: Path, flags: int) -> bool:
    function = _system_call()
    if function is None:
        return False
    if function(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), flags) == 0:
        return True
    import ctypes

    number = ctypes.get_errno()
    if number in _UNSUPPORTED:
        return False
    raise OSError(number, os.strerror(number), str(target))


@cache
def _system_call() -> Any:
    try:
        import ctypes

        library = ctypes.CDLL(None, use_errno=True)
        return library.renameatx_np if _IS_MACOS else library.renameat2
    except (ImportError, OSError, AttributeError, TypeError):
        return None
