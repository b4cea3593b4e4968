"""Builds the native loops. They are optional: without a compiler their Python twins take over."""

from pathlib import Path

from setuptools import Extension, setup


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(path.as_posix() for path in Path(folder).glob("*.c")),
        depends=sorted(path.as_posix() for path in Path(folder).glob("*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[
        extension("steplens.core._native", "src/steplens/core/native"),
        extension("steplens.metrics._native", "src/steplens/metrics"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
