"""Builds the native scanner. It is optional: without a compiler the Python one takes over."""

from setuptools import Extension, setup

NATIVE = "src/steplens/readers/native"

setup(
    ext_modules=[
        Extension(
            "steplens.readers._native",
            sources=[f"{NATIVE}/{name}.c" for name in ("module", "scan", "intern", "nest")],
            depends=[f"{NATIVE}/{name}.h" for name in ("buffer", "scan", "intern", "nest")],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
