"""Builds the native scanner. It is optional: without a compiler the Python one takes over."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("src/steplens/readers/native")

setup(
    ext_modules=[
        Extension(
            "steplens.readers._native",
            sources=sorted(path.as_posix() for path in NATIVE.glob("*.c")),
            depends=sorted(path.as_posix() for path in NATIVE.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
