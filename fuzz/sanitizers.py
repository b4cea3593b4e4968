"""The readers' C code, built with ASan, UBSan and libFuzzer's coverage, in place of the usual."""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import atheris

import steplens.core

_MODULE = "steplens.core._native"
_LIBRARY = "_native.so"


def build(folder: Path) -> dict[str, str]:
    """Compiles the library into `folder`, and returns the environment that loading it needs."""
    sources = Path(steplens.core.__file__).with_name("native").glob("*.c")
    checks = ["-fsanitize=address,undefined,fuzzer-no-link", "-fno-sanitize-recover=all"]
    flags = ["-O1", "-g", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["clang", *checks, *flags, *sources, "-o", folder / _LIBRARY], check=True)
    return {
        # It holds UBSan's runtime too.
        "LD_PRELOAD": str(Path(atheris.path(), "asan_with_fuzzer.so")),
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=32",
        # Python's own allocator would hide the end of a small buffer from ASan.
        "PYTHONMALLOC": "malloc",
    }


def use(folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(_MODULE, folder / _LIBRARY)
    sys.modules[_MODULE] = steplens.core._native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_MODULE])
