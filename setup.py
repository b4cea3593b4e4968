"""Builds the native loops. They are optional: without a compiler their Python twins take over."""

import sys
from pathlib import Path

from setuptools import Extension, setup

# The loops use the buffer protocol, which joined the stable ABI in 3.11.
IS_STABLE_ABI = sys.version_info >= (3, 11)


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(path.as_posix() for path in Path(folder).glob("*.c")),
        depends=sorted(path.as_posix() for path in Path(folder).glob("*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_STABLE_ABI else [],
        py_limited_api=IS_STABLE_ABI,
        optional=True,
    )


setup(
    ext_modules=[
        extension("steplens.core._native", "src/steplens/core/native"),
        extension("steplens.metrics._native", "src/steplens/metrics"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE_ABI else {},
)
