"""Which framework and which vendor's device a trace comes from, so that advice can fit them."""

import re
from collections.abc import Sequence
from enum import Enum


class Framework(Enum):
    PYTORCH = "pytorch"
    JAX = "jax"
    TENSORFLOW = "tensorflow"
    PADDLE = "paddle"
    UNKNOWN = "unknown"


class Vendor(Enum):
    NVIDIA = "nvidia"
    AMD = "amd"
    GOOGLE = "google"
    INTEL = "intel"
    UNKNOWN = "unknown"


# Searched for in the start of event names, where the format serves several frameworks.
_FRAMEWORK_NAMES = {
    Framework.JAX: re.compile(r"^PjitFunction\(|^p?jit[_(]|^jax\b"),
    Framework.PYTORCH: re.compile(r"^aten::|\bat::native::|^_ZN2at6native"),
    Framework.TENSORFLOW: re.compile(r"tensorflow::|^(EagerExecute|ExecutorState::|SessionRun)"),
    Framework.PADDLE: re.compile(r"\b(phi|paddle)::"),
}
_MAX_PREFIX = 80
_MAX_NAMES = 20_000

_DEVICE_NAMES = {
    Vendor.GOOGLE: re.compile(r"\bTPU"),
    Vendor.AMD: re.compile(r"\b(AMD|Instinct|Radeon|MI\d{2,3}|gfx\d)"),
    Vendor.INTEL: re.compile(r"\b(Intel|Gaudi)"),
    Vendor.NVIDIA: re.compile(r"\b(NVIDIA|Tesla|GeForce|Quadro|RTX|G?[ABHLV]\d{2,3})", re.I),
}
_CALL_NAMES = {
    Vendor.AMD: re.compile(r"hip[A-Z]"),
    Vendor.INTEL: re.compile(r"(ur|ze)[A-Z]"),
    Vendor.NVIDIA: re.compile(r"cu(da)?[A-Z]"),
}
_OTHER_THAN_GPU = re.compile(r"\b([THN]PU|MLU|MTIA)")


def framework_of(format_: str, names: Sequence[str]) -> Framework:
    """The framework: by the trace's format if that settles it, or else by its distinct names."""
    if format_ in ("pytorch", "memory-snapshot", "flight-recorder"):
        return Framework.PYTORCH
    if format_.startswith("paddle"):
        return Framework.PADDLE
    heads = [name[:_MAX_PREFIX] for name in names[:_MAX_NAMES]]
    matches = (each for each, regex in _FRAMEWORK_NAMES.items() if any(map(regex.search, heads)))
    return next(matches, Framework.UNKNOWN)


def vendor_of(device_name: str | None, names: Sequence[str] = ()) -> Vendor:
    """The vendor: by the device's product name, or else by the runtime calls among `names`."""
    for vendor, pattern in _DEVICE_NAMES.items():
        if pattern.search(device_name or ""):
            return vendor
    matches = (each for each, pattern in _CALL_NAMES.items() if any(map(pattern.match, names)))
    return next(matches, Vendor.UNKNOWN)


def device_noun(device_name: str | None) -> str:
    """What to call an accelerator with this product name, such as `GPU` or `TPU`."""
    match = _OTHER_THAN_GPU.search(device_name or "")
    return match[1] if match else "GPU"


def way_to_mark_steps(framework: Framework, format_: str) -> str:
    """How a job of this framework marks its steps for this profiler, as a note's last clause."""
    if format_ == "nsight":
        return "put an NVTX range named step around each iteration"
    return {
        Framework.PYTORCH: "call prof.step() each iteration, with a schedule",
        Framework.JAX: "put jax.profiler.StepTraceAnnotation around each iteration",
        Framework.TENSORFLOW: "put tf.profiler.experimental.Trace, with a step_num, around "
        "each iteration",
        Framework.PADDLE: "call the profiler's step() each iteration",
    }.get(framework, "put a range named step around each iteration")
