"""The ops that libraries other than ATen register with PyTorch, and where their operands are.

`_C`, `_moe_C`, `_rocm_C` and `_C_cache_ops` are vLLM's. `sglang_profiler` wraps Python functions
in AMD's builds of SGLang, and records only their tensors. A name without a namespace is an autograd
function. FlashInfer, and most builds of DeepGEMM, register no ops: the op around them has shapes.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steplens.core.patterns import lazy_regex
from steplens.core.versions import Self
from steplens.taxonomy.kernels import GEMM_FAMILIES, kernel_family
from steplens.taxonomy.operators import op_family


def _named(**by_namespace: str) -> list[str]:
    """Full names, from each namespace's names with spaces between them."""
    return [f"{space}::{name}" for space, names in by_namespace.items() for name in names.split()]


def _with_backward(*names: str) -> list[str]:
    """Autograd functions, and their backward passes."""
    return [f"{name}{suffix}" for name in names for suffix in ("", "Backward")]


def without_serial(name: str) -> str:
    """Drop the number that SGLang's profiler gives a function, or Inductor a library's kernel."""
    is_numbered = name.startswith(("sglang_profiler::", "sage_fwd_", "sage_quant_kernel_"))
    return name.rstrip("0123456789").rstrip("_") if is_numbered else name


class GemmOperands(NamedTuple):
    source: int = 0
    weight: int = 1
    weight_bits: int = 0
    """The bits of a value, if several share an element of the weight."""
    precision: str = ""
    """What it multiplies in, if that is not the input's type."""
    is_batched: bool = False


_PLAIN_GEMMS = _named(
    aten="_weight_int8pack_mm",
    vllm="""rocm_unquantized_gemm rocm_unquantized_gemm_impl cuda_skinny_unquantized_gemm
        cuda_flashinfer_bf16_gemm rocm_aiter_w8a8_gemm _rocm_aiter_preshuffled_per_token_w8a8_gemm
        rocm_aiter_hipb_mm_fp8 rocm_aiter_gemm_a8w8_blockscale rocm_aiter_triton_per_token_fp8_gemm
        rocm_aiter_gemm_a8w8_blockscale_bpreshuffle rocm_aiter_triton_per_tensor_fp8_gemm
        rocm_aiter_triton_gemm_a8w8_blockscale rocm_aiter_triton_gemm_a8w8_blockscale_preshuffle
        mm_mxfp8 w8a8_triton_block_scaled_mm_func""",
    sgl_kernel="fp8_scaled_mm int8_scaled_mm fp8_blockwise_scaled_mm",
    sglang="flashinfer_gemm_fp8_nt_groupwise flashinfer_mm_mxfp8 bf16_gemm_dispatch",
    sglang_profiler="""fp8_utils_gemm_a8w8_blockscale gemm_a8w8_blockscale_gemm_a8w8_blockscale
        gemm_kernels_flydsl_hgemm""",
    aiter="""gemm_a16w16 gemm_a16w16_ gemm_a16w16_atomic_ _gemm_a16w16_asm hipb_mm gemm_a8w8
        gemm_a8w8_ck _gemm_a8w8_asm gemm_a8w8_bpreshuffle gemm_a8w8_bpreshuffle_ck
        gemm_a8w8_bpreshuffle_cktile gemm_a8w8_blockscale gemm_a8w8_blockscale_ck
        gemm_a8w8_blockscale_cktile gemm_a8w8_blockscale_bpreshuffle
        gemm_a8w8_blockscale_bpreshuffle_ck gemm_a8w8_blockscale_bpreshuffle_cktile
        _gemm_a8w8_blockscale_bpreshuffle_asm flatmm_a8w8_blockscale_asm
        _flatmm_a8w8_blockscale_asm gfx950_a8w8_blockscale_asm""",
    bitsandbytes="int8_linear_matmul int8_scaled_mm",
    torchao="blockwise_scaled_mm swizzle_mm swizzle_scaled_mm",
    trtllm="cublas_scaled_mm",
)
_INT4_WEIGHT_GEMMS = _named(
    aten="_weight_int4pack_mm _weight_int4pack_mm_for_cpu",
    _C="cutlass_w4a8_mm",
    vllm="flashinfer_mm_bf16_fp4 rocm_aiter_gemm_a8wfp4",
    bitsandbytes="gemv_4bit gemm_4bit",
)
_FP4_GEMMS = _named(
    vllm="flashinfer_mm_fp4 gemm_with_dynamic_quant rocm_aiter_mxfp4_gemm_dynamic_quant",
    sglang="fp4_gemm aiter_gemm_afp4wfp4 aiter_gemm_afp4wfp4_pre_quant aiter_gemm_a4w4",
    aiter="""gemm_a4w4 _gemm_a4w4_asm gemm_a4w4_blockscale gemm_afp4wfp4_ gemm_a16wfp4_
        gemm_a16wfp4_preshuffle_""",
)
GEMMS = {
    **dict.fromkeys(_PLAIN_GEMMS, GemmOperands()),
    **dict.fromkeys(_INT4_WEIGHT_GEMMS, GemmOperands(weight_bits=4)),
    **dict.fromkeys(_FP4_GEMMS, GemmOperands(weight_bits=4, precision="fp4")),
    # These take their output first.
    **dict.fromkeys(
        _named(_C="cutlass_scaled_mm cutlass_scaled_mm_azp dsv3_fused_a_gemm"), GemmOperands(1, 2)
    ),
    "_C::cutlass_scaled_fp4_mm": GemmOperands(1, 2, 4, "fp4"),
    # These take the weight first.
    **dict.fromkeys(_named(_rocm_C="LLMM1 wvSplitK wvSplitKQ wvSplitK_int8"), GemmOperands(1, 0)),
    "_rocm_C::wvSplitK_int4_g": GemmOperands(1, 0, 4),
    # These operands are each followed by their scales.
    **dict.fromkeys(
        _named(
            vllm="fp8_gemm_nt_op rocm_aiter_triton_mxfp8_gemm",
            sglang="gemm_nt_f8f8bf16 deep_gemm_fp8_fp8_bf16_nt",
            deep_gemm="fp8_gemm_nt",
            ao="blockwise_fp8_gemm",
        ),
        GemmOperands(0, 2),
    ),
    **dict.fromkeys(
        _named(vllm="bmm_fp8", aiter="batched_gemm_a8w8 batched_gemm_bf16"),
        GemmOperands(is_batched=True),
    ),
    "aiter::batched_gemm_a16wfp4_": GemmOperands(0, 1, 4, "fp4", is_batched=True),
}
PACKED_GEMMS = _named(
    _C="marlin_gemm gptq_marlin_gemm fp8_marlin_gemm machete_mm awq_gemm gptq_gemm",
    vllm="marlin_gemm",
    sgl_kernel="gptq_marlin_gemm",
    sglang="""unified_apply_gptq_marlin_gemm unified_apply_gptq_marlin_gemm_with_wtype
        apply_fp8_marlin_linear apply_fp4_marlin_linear""",
)
ENGINE_LINEARS = _with_backward("_Linear", "_LayerNormLinear", "_GroupedLinear")


class TransposingGemm(NamedTuple):
    """The positions of a GEMM's operands, and of the flags that say whether each is transposed."""

    left: int
    right: int
    left_flag: int
    right_flag: int
    group_sizes: int | None = None


def _primus(op: TransposingGemm, python: str = "", native: str = "") -> dict[str, TransposingGemm]:
    return dict.fromkeys(_named(primus_turbo=python, primus_turbo_cpp_extension=native), op)


TRANSPOSING_GEMMS = {
    # Its operands are in BLAS's order, the right one first.
    "tex_ts::te_gemm_ts": TransposingGemm(5, 0, 9, 4),
    **_primus(TransposingGemm(0, 2, 1, 3), "gemm_impl gemm_accum_impl"),
    **_primus(
        TransposingGemm(0, 3, 2, 5),
        "gemm_fp8_impl gemm_fp8_accum_impl gemm_fp4_impl gemm_fp4_accum_impl",
    ),
    **_primus(TransposingGemm(0, 1, 3, 4), native="hipblaslt_gemm"),
    **_primus(TransposingGemm(0, 1, 4, 5), native="ck_gemm_fp8"),
    **_primus(
        TransposingGemm(0, 2, 5, 6), native="hipblaslt_gemm_fp8 hipblaslt_gemm_fp4 turbo_gemm_fp8"
    ),
    **_primus(
        TransposingGemm(0, 1, 4, 5, group_sizes=2),
        "grouped_gemm_impl grouped_gemm_variable_k_impl grouped_gemm_variable_k_accum_impl",
        "ck_grouped_gemm ck_grouped_gemm_variable_k hipblaslt_grouped_gemm",
    ),
    **_primus(
        TransposingGemm(0, 1, 6, 7, group_sizes=4),
        """grouped_gemm_fp8_impl grouped_gemm_fp4_impl grouped_gemm_fp8_variable_k_impl
            grouped_gemm_fp8_variable_k_accum_impl""",
        "ck_grouped_gemm_fp8 ck_grouped_gemm_fp8_variable_k hipblaslt_grouped_gemm_fp8",
    ),
}
FUSED_CONVOLUTIONS = _with_backward("ConvBias_", "ConvBiasReLU_")

DELTA_RULE_PRODUCTS = 3
"""A token meets its state to recall the old value, to store the new one, and to be answered."""
# The products of a token with its state.
LINEAR_ATTENTIONS = {
    **dict.fromkeys(
        ("ChunkGatedDeltaRuleFunction", "ChunkDeltaRuleFunction", "ChunkKDAFunction"),
        DELTA_RULE_PRODUCTS,
    ),
    **dict.fromkeys(("ChunkGLAFunction", "ChunkSimpleGLAFunction"), 2),
}
GATED_DELTA_LAYERS = _named(vllm="gdn_attention_core", aiter="linear_attention_with_output_base")
# The position of the chunk's length.
STATE_SPACE_SCANS = {"MambaChunkScanCombinedFn": 5, "MambaSplitConv1dScanCombinedFn": 6}
RECURRENCE_BACKWARDS = [f"{name}Backward" for name in (*LINEAR_ATTENTIONS, *STATE_SPACE_SCANS)]
_RECURRENCES = [*LINEAR_ATTENTIONS, *STATE_SPACE_SCANS, *RECURRENCE_BACKWARDS]

EVOFORMERS = _with_backward("EvoformerAttention", "EvoformerFusedAttention")
SAGE_ATTENTION = "sage_fwd"
# The indices of the keys, and whether the values leave out the keys' rotary part.
SPARSE_ATTENTIONS = {
    **dict.fromkeys(
        _named(
            _flashmla_C="sparse_prefill_fwd",
            sgl_kernel="sparse_prefill_fwd",
            sglang_profiler="tilelang_kernel_tilelang_sparse_fwd",
        ),
        ((2,), True),
    ),
    "aiter::pa_sparse_prefill_opus_fwd": ((2, 5), False),
}
_AUTOGRAD_ATTENTIONS = ["FlashAttnFunc", "FlashAttnVarlenFunc", "FusedAttnFunc"]
AUTOGRAD_BACKWARDS = [f"{name}Backward" for name in _AUTOGRAD_ATTENTIONS]
FLASH_FORWARDS = _AUTOGRAD_ATTENTIONS + _named(
    aten="_flash_attention_forward _efficient_attention_forward",
    flash_attn="_flash_attn_forward _flash_attn_varlen_forward",
    flash_attn_3="fwd _flash_attn_forward",
    _vllm_fa2_C="varlen_fwd",
    _vllm_fa3_C="fwd",
    sgl_kernel="fwd",
    aiter="""mha_fwd fmha_v3_fwd mha_varlen_fwd fmha_v3_varlen_fwd mha_batch_prefill
        _flash_attn_forward wrapper_fmha_v3_fwd""",
)
FLASH_BACKWARDS = _named(
    aten="_flash_attention_backward _efficient_attention_backward",
    flash_attn="_flash_attn_backward _flash_attn_varlen_backward",
    flash_attn_3="bwd _flash_attn_backward",
    aiter="""mha_bwd fmha_v3_bwd mha_varlen_bwd fmha_v3_varlen_bwd _flash_attn_backward
        wrapper_fmha_v3_bwd""",
)
# The causal flag and the window's ends, where they are not side by side.
MASK_POSITIONS = {
    "aten::_flash_attention_forward": (8, 11, 12),
    "aten::_flash_attention_backward": (11, 15, 16),
    "aten::_efficient_attention_forward": (9,),
    "aten::_efficient_attention_backward": (14,),
}
# Its keys are the whole cache, even if a page holds one token and so has no axis.
ALWAYS_PAGED = ("aiter::mha_batch_prefill",)
# The query, the cache of keys, and that cache's axis of heads.
PAGED_DECODES = {
    **dict.fromkeys(_named(_rocm_C="paged_attention", _C="paged_attention_v2"), (4, 5, 1)),
    "_C::paged_attention_v1": (1, 2, 1),
    "aiter::_pa_fwd_asm": (0, 1, 1),
    "sglang_profiler::attention_paged_attention_ragged": (2, 3, -2),
    "aiter::pa_decode_gluon": (1, 2, 1),
}
# The position of the sliding window's length.
PAGED_WINDOWS = {"aiter::pa_decode_gluon": 19}
# The query and the cache.
LATENT_DECODES = {
    "_C::sm100_cutlass_mla_decode": (2, 4),
    **dict.fromkeys(
        _named(
            vllm="rocm_aiter_mla_decode_fwd rocm_aiter_mla_decode_fwd_lse",
            aiter="mla_decode_stage1_asm_fwd",
        ),
        (0, 1),
    ),
}
LATENT_ROTARY_WIDTH = 64
"""The part of a latent vector that carries the position. These kernels are built for this width."""
MAX_DECODE_QUERIES = 8
"""The most tokens that a request decodes in a step, with speculation."""
ATTENTION_LAYERS = _named(
    vllm="unified_attention_with_output", sglang="unified_attention_with_output"
)
LATENT_LAYERS = _named(vllm="unified_mla_attention_with_output")

# The tokens, which the two weights follow, and `top_k` if the op takes no table of routes.
FUSED_EXPERTS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(
        _named(
            vllm="""fused_experts inplace_fused_experts outplace_fused_experts rocm_aiter_fused_moe
                rocm_aiter_asm_moe_tkw1""",
            sglang="inplace_fused_experts outplace_fused_experts",
            aiter="fused_moe_",
        ),
        (0, None),
    ),
    **dict.fromkeys(
        _named(
            aiter="""fmoe fmoe_g1u1 fmoe_g1u1_tkw1 fmoe_g1u1_a16 fmoe_int8_g1u0 fmoe_int8_g1u0_a16
                fmoe_fp8_blockscale_g1u1"""
        ),
        (1, 8),
    ),
}
# The input, the weight and the output, which is the next tensor of three axes if None.
EXPERT_STAGES: dict[str, tuple[int, int, int | None]] = {
    **dict.fromkeys(_named(aiter="ck_moe_stage1 moe_stage1_g1u1"), (0, 1, 6)),
    "aiter::ck_moe_stage2": (0, 2, 6),
    **dict.fromkeys(
        _named(aiter="moe_cktile2stages_gemm1_ck moe_cktile2stages_gemm2_ck"), (0, 1, 2)
    ),
    "_C::cutlass_moe_mm": (1, 2, 0),
    "_moe_C::moe_wna16_gemm": (0, 2, 1),
    "sglang_profiler::fused_moe_triton_kernels_invoke_fused_moe_kernel": (0, 1, None),
}
MARLIN_STAGES = _named(_moe_C="moe_wna16_marlin_gemm", sgl_kernel="moe_wna16_marlin_gemm")
EXPERT_LAYERS = _named(vllm="moe_forward moe_forward_shared")

LAYERS = {
    **dict.fromkeys(ATTENTION_LAYERS + LATENT_LAYERS, "attention"),
    **dict.fromkeys(_AUTOGRAD_ATTENTIONS + AUTOGRAD_BACKWARDS, "attention"),
    **dict.fromkeys(GATED_DELTA_LAYERS + _RECURRENCES, "linear_attention"),
    **dict.fromkeys(EXPERT_LAYERS, "expert_matmul"),
    **{name: "expert_matmul" if "Grouped" in name else "matmul" for name in ENGINE_LINEARS},
}
"""These stand only for the kernels that no op inside them accounts for. Each has its family."""
_USES_BATCH = {
    *ATTENTION_LAYERS,
    *LATENT_LAYERS,
    *FLASH_FORWARDS,
    *PAGED_DECODES,
    *LATENT_DECODES,
    *GATED_DELTA_LAYERS,
}
_AUTOGRAD_FUNCTIONS = {
    *ENGINE_LINEARS,
    *_AUTOGRAD_ATTENTIONS,
    *AUTOGRAD_BACKWARDS,
    *FUSED_CONVOLUTIONS,
    *EVOFORMERS,
    *_RECURRENCES,
}


def uses_batch(name: str) -> bool:
    """Whether the op's work may depend on the step's requests."""
    return without_serial(name) in _USES_BATCH or op_family(name) == "pallas_attention"


def needs_partner(name: str) -> bool:
    """Whether the op is one of a forward and a backward op that only together have all sizes."""
    return name in _AUTOGRAD_FUNCTIONS or op_family(name).startswith("table_")


class StreamingOp(NamedTuple):
    kind: str
    twice: tuple[int, ...] = ()
    """The inputs that it overwrites, or whose like it returns."""
    tables: tuple[int, ...] = ()
    """The inputs of which it reads only a few rows."""
    returned: float = 0
    """The size of another result, as a share of the first input."""


def _streaming(op: StreamingOp, **by_namespace: str) -> dict[str, StreamingOp]:
    return dict.fromkeys(_named(**by_namespace), op)


STREAMING = {
    **_streaming(
        StreamingOp("normalization"),
        _C="""rms_norm rms_norm_static_fp8_quant rms_norm_dynamic_per_token_quant
            rms_norm_per_block_quant""",
        sgl_kernel="rmsnorm gemma_rmsnorm",
        aiter="""rmsnorm add_rmsnorm rmsnorm_quant add_rmsnorm_quant rmsnorm2d_fwd_with_add_ck
            rmsnorm2d_fwd_with_dynamicquant_ck""",
    ),
    **_streaming(
        StreamingOp("normalization", twice=(0,)),
        aiter="rms_norm rmsnorm2d_fwd_ck _groupnorm_run",
        vllm="rocm_aiter_rms_norm",
    ),
    **_streaming(
        StreamingOp("normalization", twice=(0, 1)),
        _C="fused_add_rms_norm",
        sgl_kernel="fused_add_rmsnorm gemma_fused_add_rmsnorm",
        vllm="rocm_aiter_rmsnorm2d_fwd_with_add",
    ),
    **_streaming(
        StreamingOp("normalization", twice=(0,)),
        primus="fused_ln_modulate fused_ln_modulate_backward",
    ),
    **_streaming(
        StreamingOp("normalization", twice=(0, 3)),
        vllm="rocm_aiter_triton_add_rmsnorm_pad",
        aiter="fused_add_rmsnorm_pad_",
    ),
    "vllm::rocm_aiter_rmsnorm_fp8_group_quant": StreamingOp("normalization", returned=0.5),
    "vllm::rocm_aiter_rmsnorm_with_add_fp8_group_quant": StreamingOp(
        "normalization", twice=(1,), returned=0.5
    ),
    **_streaming(
        StreamingOp("convolution"), DaoAILab="_causal_conv1d_fwd_cpp _causal_conv1d_bwd_cpp"
    ),
    **_streaming(
        StreamingOp("elementwise"), aiter="mhc_post mhc_pre_gemm_sqrsum mhc_pre_big_fuse_rmsnorm"
    ),
    "aiter::mixed_sample_outer_exponential": StreamingOp("sampling"),
    # Transformer Engine's loss overwrites the logits with their gradient.
    "CrossEntropyFunction": StreamingOp("loss", twice=(0,)),
    "_C::fused_qk_norm_rope": StreamingOp("normalization", twice=(0,), tables=(8,)),
    "_C::fused_add_rms_norm_static_fp8_quant": StreamingOp("normalization", twice=(2,)),
    **_streaming(
        StreamingOp("activation"),
        _C="""silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul fatrelu_and_mul gelu_new
            swigluoai_and_mul gelu_fast gelu_quick silu_and_mul_quant""",
        sgl_kernel="silu_and_mul gelu_and_mul gelu_tanh_and_mul",
        aiter="silu_and_mul gelu_and_mul gelu_tanh_and_mul",
    ),
    "LigerSiLUMulFunction": StreamingOp("activation", twice=(0,)),
    **_streaming(
        StreamingOp("rotary", twice=(1, 2), tables=(4,)),
        _C="rotary_embedding",
        sgl_kernel="rotary_embedding",
    ),
    "aiter::rope_cached_positions_2c_fwd_impl": StreamingOp("rotary", tables=(4, 5)),
    "FusedRoPEFunc": StreamingOp("rotary", twice=(0,)),
    **_streaming(
        StreamingOp("quantization"),
        _C="""static_scaled_fp8_quant dynamic_scaled_fp8_quant dynamic_per_token_scaled_fp8_quant
            static_scaled_int8_quant dynamic_scaled_int8_quant per_token_group_fp8_quant
            per_token_group_quant_int8 scaled_fp4_quant""",
        sgl_kernel="""sgl_per_token_group_quant_8bit sgl_per_token_group_quant_fp8
            sgl_per_token_group_quant_int8 sgl_per_tensor_quant_fp8 sgl_per_token_quant_fp8""",
        aiter="""dynamic_per_token_scaled_quant dynamic_per_group_scaled_quant
            dynamic_per_tensor_quant static_per_tensor_quant dynamic_per_group_scaled_quant_fp4""",
    ),
    "sage_quant_kernel": StreamingOp("quantization"),
    # Sixteen-bit values become one copy in 8 bits, or two in 4 bits.
    **_streaming(
        StreamingOp("quantization", returned=0.5),
        vllm="triton_per_token_group_quant_fp8",
        primus_turbo_cpp_extension="""quantize_fp8_tensorwise quantize_fp8_rowwise quantize_mxfp8
            quantize_mxfp4_dual""",
    ),
    **_streaming(
        StreamingOp("quantization", returned=0.25),
        primus_turbo_cpp_extension="quantize_mxfp4",
        sglang_profiler="quant_dynamic_mxfp4_quant fused_mxfp4_quant_fused_flatten_mxfp4_quant",
    ),
    # Four-bit values become 16-bit ones, or wider.
    "bitsandbytes::dequantize_4bit": StreamingOp("quantization", returned=4),
    "_C::awq_dequantize": StreamingOp("quantization", returned=4),
    **_streaming(
        StreamingOp("quantization", returned=0.25),
        fbgemm="FloatToFP8RowwiseQuantized FloatToHFP8Quantized",
    ),
    **_streaming(
        StreamingOp("quantization", returned=4),
        fbgemm="FP8RowwiseQuantizedToFloat HFP8QuantizedToFloat",
    ),
    **_streaming(
        StreamingOp("routing"),
        _moe_C="topk_softmax topk_sigmoid grouped_topk moe_sum moe_align_block_size",
        sgl_kernel="topk_softmax moe_sum moe_sum_reduce moe_align_block_size",
        aiter="topk_softmax grouped_topk biased_grouped_topk_hip moe_sum topk_softplus",
    ),
    **_streaming(
        StreamingOp("layout", twice=(0,)),
        fbgemm="""permute_pooled_embs_auto_grad recat_embedding_grad_output_mixed_D_batch
            asynchronous_complete_cumsum""",
    ),
    **_streaming(
        StreamingOp("layout", twice=(1, 2, 3)),
        fbgemm="permute_2D_sparse_data permute_sparse_features",
    ),
    "fbgemm::bounds_check_indices": StreamingOp("embedding"),
}
CACHE_WRITES = _named(
    _C_cache_ops="reshape_and_cache reshape_and_cache_flash concat_and_cache_mla",
    aiter="reshape_and_cache reshape_and_cache_flash concat_and_cache_mla",
    sglang="store_cache",
)


def is_routing_op(name: str) -> bool:
    return name in STREAMING and STREAMING[name].kind == "routing"


def may_map_experts(name: str) -> bool:
    return name == "aten::index" or name.endswith("::moe_align_block_size")


class ContextSums(NamedTuple):
    """Sums over some requests of a step. A request has new tokens, and keys that include them."""

    requests: int
    queries: int
    keys: int
    query_pairs: int
    """The sum of each request's queries squared."""
    pairs: int
    """The sum of each request's queries times its keys."""

    @classmethod
    def even(cls, requests: int, queries: int, keys: int) -> Self:
        """Requests of one length, which have the fewest pairs for their tokens."""
        count = max(requests, 1)
        return cls(requests, queries, keys, queries**2 // count, queries * keys // count)

    def plus(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(self, other, strict=True)))


CONTEXT_SUMS_OPTIONS = "vLLM's detailed_trace_annotation, SGLang's detailed_annotations"
_SUMS = r"(\d{1,9})\(sq(\d{1,12})sk(\d{1,15})sqsq(\d{1,18})sqsk(\d{1,18})\)"
_VLLM_SUMS = lazy_regex(rf"execute_\d+_context_{_SUMS}_generation_{_SUMS}")


def context_sums_in(marker: str) -> tuple[ContextSums, ContextSums] | None:
    """The sums for prompts and for decodes in the detailed annotation of vLLM or SGLang."""
    if "sqsk" not in marker:
        return None
    if match := _VLLM_SUMS.match(marker):
        numbers = list(map(int, match.groups()))
        return ContextSums(*numbers[:5]), ContextSums(*numbers[5:])
    fields = {key: int(n) for key, n in re.findall(r"(\w+)=(\d{1,18})\b", marker)}

    def sums(side: str) -> ContextSums:
        counts = [fields.get(f"{side}_{key}", 0) for key in ("sq", "sk", "sqsq", "sqsk")]
        return ContextSums(fields.get(side, fields["bs"]) if counts[0] else 0, *counts)

    return (sums("c"), sums("g")) if marker.startswith("step[") and "bs" in fields else None


def is_gemm_kernel(name: str) -> bool:
    return kernel_family(name) in GEMM_FAMILIES


def has_sliding_window(kernel: str) -> bool:
    """TensorRT-LLM's attention kernels name their mask, and those for TPUs their window."""
    return "Sliding" in kernel or "-sw_" in kernel


def _found(pattern: str, kernels: Sequence[str]) -> bool:
    return any(re.search(pattern, name, re.IGNORECASE) for name in kernels)


def fast_convolution_share(kernels: Sequence[str], window: list[int]) -> float | None:
    """The share of a convolution's multiplications that these kernels need, unless it is direct.

    With a 3 × 3 window, Winograd's tiles of 2 × 2 outputs take 16 of 36, and those of 4 × 4 take 36
    of 144. What other windows and FFTs save is not known, and counts as nothing.
    """
    if set(window) == {1} or not _found(r"winograd|Sp3AsmConv|fft", kernels):
        return None
    if window != [3, 3] or _found(r"fft", kernels):
        return 1
    return 36 / 144 if _found(r"winograd\w*4x4", kernels) else 16 / 36


def multiplies_fp4(kernels: Sequence[str]) -> bool:
    """Whether the names show fp4 on both sides of a product, and not only in the weights."""
    return _found(r"e2m1_?(mx)?e2m1|a4w4|afp4wfp4|nvfp4|fp4xm?x?fp4", kernels)


def narrow_precision_in(kernels: Sequence[str]) -> str | None:
    """`fp4` or `fp8`, if the names show it. cuBLAS writes the two fp8 types as `q` and `r`."""
    if multiplies_fp4(kernels):
        return "fp4"
    return "fp8" if _found(r"e4m3|e5m2|fp8|_[fb]8|nvjet_(sm\d+_)?[qr]{2}", kernels) else None


def weight_type_in(kernels: Sequence[str]) -> str | None:
    """`fp4` or `int4`, if the names of a layer's matmuls show such weights."""
    if _found(r"e2m1|fp4", kernels):
        return "fp4"
    return "int4" if _found(r"int4|awq|gptq|wna16|marlin", kernels) else None


_OPAQUE_TYPES = {"1": "8-bit", "2": "16-bit", "4": "32-bit", "8": "64-bit"}
_ELEMENT_TYPE = lazy_regex(
    r"OpaqueType<(\d)|c10::(BFloat16|Half)\b|[<, ](float|double|long|int)[,>]"
)


def element_type_in(kernels: Sequence[str]) -> str | None:
    """The first type among the template arguments of one of PyTorch's kernels."""
    if not (match := next(filter(None, map(_ELEMENT_TYPE.search, kernels)), None)):
        return None
    return _OPAQUE_TYPES.get(match[1] or "") or match[2] or match[3]
