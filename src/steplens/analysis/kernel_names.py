"""What a kernel's name says about it. Traces record neither of these things."""

import re

_FAMILIES = {
    "optimizer": r"(?<!h)adam(?!ax_)|fusedsgd|sgd_?functor|lamb(stage|_)",
    "attention": r"flash_(fwd|bwd|attn)|flash::|fmha|attention|attn|sdpa|^rpa[a-z]?-|splash_m[hq]a",
    "layout": r"nchwtonhwc|nhwctonchw|transpose|(?<!no)permute|direct_copy|catarray",
    "convolution": r"conv(?!ert)|fprop|[dw]grad|winograd|[s\d]cudnn|^igemm_|miopensp3|im2col",
    "matmul": r"(?<!fb)gemm|gemv|matmul|nvjet|^cijk_|^bmm_|^triton_b?mm|splitkreduce",
    "normalization": r"(layer|batch|rms|group|instance)_?norm|bn_(fw|bw)|rowwisemoments",
    "softmax": r"softmax",
    "embedding": r"embedding(?<!rotary_embedding)",
    "reduction": r"reduce_kernel|^triton_(red|per)_|devicereduce|devicescan",
    "elementwise": r"elementwise|^triton_poi_|multi_tensor_apply|act_and_mul|subtensorop",
}
MATRIX_FAMILIES = ("matmul", "convolution", "attention")
_FAMILY_PATTERNS = {name: re.compile(pattern) for name, pattern in _FAMILIES.items()}
# Inductor names a fused kernel after all the ops near it, so only its prefix counts.
_INDUCTOR = re.compile(r"triton_(poi|red|per)_")
# A TPU's compiler calls every matrix product a convolution, and few are.
_XLA_PRODUCT = re.compile(r"convolution\w*_fusion(\.\d+)?$|(t?gmm|ragged[-_]dot)(?![a-z])")

_WITHOUT_TENSOR_CORES = re.compile(r"simt|ffma|(?<![a-z])[sc]gemm|gemv|^cijk_(?!.*_mi\d)")
_AMD_MATRIX_CORES = re.compile(r"mfma|xdl|_mi\d+x\d+|_wt\d+x\d+x\d+")
_WITH_TENSOR_CORES = re.compile(
    r"tensorop|[hiwg]mma|xmma_(gemm|fprop|dgrad|wgrad)|[hsdi](884|1688|16816|8816|16832)"
    rf"|tensor\d+x\d+|nvjet|flash_(fwd|bwd)_|flash::|fmha|sdpa|{_AMD_MATRIX_CORES.pattern}"
)
# AMD's Tensile names the types after the layouts: S is fp32, and MX rounds it as TF32 does.
_AMD_FP32 = re.compile(r"Cijk_A[a-z]+_B[a-z]+_S_?B_|^igemm_\w+_fp32_")
_FP32 = re.compile(rf"(?<![a-z])sgemm|_scudnn_|f32f32|{_AMD_FP32.pattern}")
_TF32 = re.compile(r"[tx]f32|Cijk_A[a-z]+_B[a-z]+_S_MX_")
_NEVER_ON_TENSOR_CORES = ("collective", "optimizer", "layout", "normalization", "softmax",
                          "embedding", "reduction", "elementwise", "copy", "memset")  # fmt: skip


def family(name: str) -> str:
    """What sort of compute kernel it is."""
    name = name.lower()
    if name.startswith("triton_tem_"):
        sorts = (
            sort for sort in ("attention", "convolution") if _FAMILY_PATTERNS[sort].search(name)
        )
        return next(sorts, "matmul")
    if _XLA_PRODUCT.match(name):
        return "matmul"
    name = prefix[0] if (prefix := _INDUCTOR.match(name)) else name
    return next((found for found, sign in _FAMILY_PATTERNS.items() if sign.search(name)), "other")


def uses_tensor_cores(name: str, kind: str) -> bool | None:
    """Tensor or matrix cores. None if the name does not say."""
    if kind in _NEVER_ON_TENSOR_CORES or _WITHOUT_TENSOR_CORES.search(name.lower()):
        return False
    if _WITH_TENSOR_CORES.search(name.lower()):
        return True
    return False if "_scudnn_" in name else None


def rounds_to_tf32(name: str) -> bool:
    """For a kernel with fp32 inputs. NVIDIA's tensor cores always do; AMD's only if it says so."""
    if _TF32.search(name):
        return True
    return bool(uses_tensor_cores(name, "matmul")) and not _AMD_MATRIX_CORES.search(name.lower())


def takes_fp32(name: str) -> bool:
    """Whether a matmul's or convolution's name says that its inputs are fp32."""
    return bool(_FP32.search(name))


def stays_in_fp32(name: str) -> bool:
    """For a kernel with fp32 inputs. AMD's matrix cores can, at a fraction of their rate."""
    return uses_tensor_cores(name, "matmul") is False or bool(_AMD_FP32.search(name))
