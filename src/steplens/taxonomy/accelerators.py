"""Signs that a job ran on an accelerator, for traces that do not show that device's work."""

import re
from typing import NamedTuple

# The prefixes that Kineto and its vendors' forks give to categories such as `cuda_runtime`.
CATEGORY_PREFIXES = "cuda|hip|gpu|xpu|mtia|privateuse1|mlu|musa|maca|npu|hpu|gcu|supa"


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
    Accelerator("mps", "Apple GPU", ops=r"aten::(_?mps_|\w+_mps(_backward)?$)"),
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

# Autograd runs the backward pass of CPU tensors on the caller's thread, and has one of its own
# for each device.
AUTOGRAD_THREAD = re.compile(r"pt_autograd_\d")
# On a CPU, these ops call `resolve_conj` on their arguments. On a GPU they do not.
DENSE_MATMULS = ("aten::mm", "aten::addmm")
CPU_MATMUL_CALL = "aten::resolve_conj"
