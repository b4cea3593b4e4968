"""Which framework and device a trace comes from, even if it does not show the device's work."""

import re
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from steplens.core.patterns import lazy_regex
from steplens.core.versions import StrEnum

# The prefixes that Kineto and its vendors' forks give to categories such as `cuda_runtime`.
CATEGORY_PREFIXES = "cuda|hip|gpu|xpu|mtia|privateuse1|mlu|musa|maca|npu|hpu|gcu|supa"

# Autograd runs the backward pass of CPU tensors on the caller's thread, and has one of its own
# for each device.
AUTOGRAD_THREAD = lazy_regex(r"pt_autograd_\d")
# On a CPU, these ops call `resolve_conj` on their arguments. On a GPU they do not.
DENSE_MATMULS = ("aten::mm", "aten::addmm")
CPU_MATMUL_CALL = "aten::resolve_conj"
# Only on Apple's GPU is this one kernel. Elsewhere it calls a matrix product.
LINEAR_OP = "aten::linear"
MATRIX_PRODUCT = lazy_regex(r"mm|matmul|linear")
# A trace that still has this op has not lost its shortest ones to a filter.
SHORTEST_OP = "aten::as_strided"
# A CPU's own libraries, and a compiler, whose tensors have no data.
CPU_OR_COMPILER_OP = lazy_regex(
    r"(mkl(dnn)?|onednn|torch_ipex|zentorch|quantized|prims)::|aten::mkldnn_|aten::\w+_for_cpu"
    r"|cpp_fused|PythonDispatchMode|PythonSubclass|.*\(dynamo_timed\)$"
)


class Accelerator(NamedTuple):
    """The signs of one kind of device. Patterns match from the start of a name; None never does."""

    label: str
    """PyTorch's device type, which stands in for the device's number."""
    name: str | None
    ops: str | None = None
    """Host spans that occur only when tensors are on such a device."""
    categories: str | None = None
    tracks: str | None = None
    """Processes and threads on which the vendor's profiler or runtime writes."""
    backends: tuple[str, ...] = ()
    """The `torch.distributed` backends that accept only this device's tensors."""


GPU = Accelerator(
    "gpu",
    None,
    ops=r"nccl:\w|aten::_?(cudnn|miopen)_(conv|batch_norm|rnn|attention|ctc)"
    r"|(Cudnn|Miopen)\w+Backward|aten::_(flash|efficient)_attention_(forward|backward)"
    r"|aten::_scaled_dot_product_(efficient|cudnn)_attention|aten::_thnn_fused_"
    r"|aten::record_stream$|CUDAGraphNode\.|GpuExecutable::",
    backends=("nccl",),
)
APPLE_GPU = Accelerator("mps", "Apple GPU", ops=r"aten::(_?mps_|\w+_mps(_backward)?$)")
# The first with any sign decides, so the general ones come last.
ACCELERATORS = (
    Accelerator(
        "npu",
        "Ascend NPU",
        ops=r"aclnn[A-Z]|npu::|AscendCL@",
        categories=r"npu_",
        tracks=r"Ascend Hardware|CANN$",
        backends=("hccl",),
    ),
    Accelerator(
        "hpu",
        "Gaudi HPU",
        ops=r"hpu::|synLaunch",
        categories=r"hpu_",
        tracks=r"(?i:.*\b(gaudi\d?|hpu|synapse)\b)",
    ),
    Accelerator("mtia", "MTIA", ops=r"mtia::", categories=r"mtia_", tracks=r"MTIA \d"),
    Accelerator(
        "mlu", "Cambricon MLU", ops=r"cnnl[A-Z]|cncl:", categories=r"mlu_", backends=("cncl",)
    ),
    Accelerator("musa", "MUSA GPU", ops=r"mccl:", categories=r"musa_", backends=("mccl",)),
    Accelerator("xpu", "Intel XPU", ops=r"xccl:", categories=r"xpu_", backends=("xccl",)),
    APPLE_GPU,
    Accelerator("tpu", "TPU", ops=r"tpu::|Tpu(Execute|LoadedExecutable)", tracks=r"pjrt-tpu"),
    GPU,
)
# The signs of an accelerator that is not in the table.
UNKNOWN_ACCELERATOR = Accelerator(
    "accelerator",
    None,
    ops=r"aten::(_copy_from|\w+_overrideable)",
    categories=r"privateuse1_|glow_|(maca|gcu|supa)_|(?i:\w*kernel)",
    tracks=r"(?i:stream[ #]*\d)|[A-BD-Z]PU[ :]?\d*$",
)


class Framework(StrEnum):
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
    HUAWEI = "huawei"
    UNKNOWN = "unknown"


class Engine(StrEnum):
    """A server or a trainer that has settings of its own."""

    VLLM = "vllm"
    SGLANG = "sglang"
    TENSORRT_LLM = "tensorrt_llm"
    MEGATRON = "megatron"
    TORCHTITAN = "torchtitan"
    DEEPSPEED = "deepspeed"


# Texts in the names of an engine's ranges, ops and frames. A newline stands for a name's start.
# Kernels are no sign, since the engines borrow each other's. The first with any sign decides:
# SGLang may call vLLM's ops, and DeepSpeed may run Megatron's layers.
_SERVER_SIGNS = {
    Engine.SGLANG: (
        *("\nstep[DECODE", "\nstep[EXTEND", "\nstep[MIXED", "\nscheduler.run_batch"),
        *("sglang/srt/", "\nsglang::", "\nsgl_kernel::"),
    ),
    Engine.TENSORRT_LLM: ("\n[Executor] ", "TrtGptModel", "tensorrt_llm/_torch/", "\ntrtllm::"),
    Engine.VLLM: (
        *(")_generation_", "\nexecute_new_", "\nexecute_model: ", "\ngpu_model_runner: "),
        *("vllm/v1/", "vllm/worker/", "vllm/model_executor/", "\n_C_cache_ops::"),
        *("\nvllm::unified_", "\n$tpu_runner.py:", "\n$tpu_jax_runner.py:"),
    ),
}
_TRAINER_SIGNS = {
    Engine.DEEPSPEED: ("deepspeed/runtime/", "DeepSpeedEngine.", "#DeepSpeedCPUAdam."),
    # Its layers also run under other trainers, which do not take its flags.
    Engine.MEGATRON: ("megatron/training/", "megatron/training.py", "\nmegatron.core.pipeline_"),
    Engine.TORCHTITAN: ("torchtitan/", "\ntorchtitan::"),
}
SERVING_ENGINES = tuple(_SERVER_SIGNS)


# Searched for in the start of event names, where the format serves several frameworks.
_FRAMEWORK_NAMES = {
    Framework.JAX: lazy_regex(r"^PjitFunction\(|^p?jit[_(]|^jax\b"),
    Framework.PYTORCH: lazy_regex(r"^aten::|\bat::native::|^_ZN2at6native"),
    Framework.TENSORFLOW: lazy_regex(r"tensorflow::|^(EagerExecute|ExecutorState::|SessionRun)"),
    Framework.PADDLE: lazy_regex(r"\b(phi|paddle)::"),
}
_MAX_PREFIX = 80
_MAX_NAMES = 20_000
_MAX_PATH_CHARS = 200

_DEVICE_NAMES = {
    Vendor.GOOGLE: lazy_regex(r"\bTPU"),
    Vendor.AMD: lazy_regex(r"\b(AMD|Instinct|Radeon|MI\d{2,3}|gfx\d)"),
    Vendor.INTEL: lazy_regex(r"\b(Intel|Gaudi)"),
    Vendor.HUAWEI: lazy_regex(r"\bAscend"),
    Vendor.NVIDIA: lazy_regex(r"\b(NVIDIA|Tesla|GeForce|Quadro|RTX|G?[ABHLV]\d{2,3})", re.I),
}
_CALL_NAMES = {
    Vendor.AMD: lazy_regex(r"hip[A-Z]"),
    Vendor.INTEL: lazy_regex(r"(ur|ze)[A-Z]"),
    Vendor.HUAWEI: lazy_regex(r"acl(nn|rt)[A-Z]|AscendCL@"),
    Vendor.NVIDIA: lazy_regex(r"cu(da)?[A-Z]"),
}
_OTHER_THAN_GPU = lazy_regex(r"\b([THN]PU|MLU|MTIA)")


def framework_of(format_: str, names: Sequence[str]) -> Framework:
    """The framework: by the trace's format if that settles it, or else by its distinct names."""
    if format_ in ("pytorch", "ascend", "memory-snapshot", "flight-recorder"):
        return Framework.PYTORCH
    if format_.startswith("paddle"):
        return Framework.PADDLE
    heads = [name[:_MAX_PREFIX] for name in names[:_MAX_NAMES]]
    matches = (each for each, regex in _FRAMEWORK_NAMES.items() if any(map(regex.search, heads)))
    return next(matches, Framework.UNKNOWN)


def engine_of(names: Sequence[str], is_training: bool) -> Engine | None:
    """The engine that a trace's distinct names show. A loop with both counts as its trainer."""
    text = "\n" + "\n".join([name[:_MAX_PATH_CHARS] for name in names[:_MAX_NAMES]])
    signs = _TRAINER_SIGNS if is_training else _SERVER_SIGNS | _TRAINER_SIGNS
    return next((each for each in signs if any(sign in text for sign in signs[each])), None)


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


def is_rocm_format(format_: str) -> bool:
    """Whether one of AMD's own profilers writes this format."""
    return format_.startswith(("rocprof", "rpd"))


def way_to_mark_steps(framework: Framework, format_: str) -> str:
    """How a job of this framework marks its steps for this profiler, as a note's last clause."""
    if format_ == "nsight":
        return "put an NVTX range named step around each iteration"
    if is_rocm_format(format_):
        return "put a ROCTx range named step around each iteration, as torch.cuda.nvtx.range does"
    return {
        Framework.PYTORCH: "call prof.step() each iteration, with a schedule",
        Framework.JAX: "put jax.profiler.StepTraceAnnotation around each iteration",
        Framework.TENSORFLOW: "put tf.profiler.experimental.Trace, with a step_num, around "
        "each iteration",
        Framework.PADDLE: "call the profiler's step() each iteration",
    }.get(framework, "put a range named step around each iteration")
