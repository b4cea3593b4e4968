"""What kind of work each op of PyTorch and each primitive of JAX is, and which formula counts it.

These have no column in a capture's tables, since they also serve ops that no trace recorded.
"""

# PyTorch's ops by kind, without `aten::` and without a trailing `_`.
_TORCH_NAMES = {
    "matmul": """mm bmm addmm _addmm_activation baddbmm _scaled_mm _scaled_mm_v2 _int_mm _grouped_mm
        _scaled_grouped_mm mv addmv dot""",
    "convolution": "convolution convolution_backward",
    "recurrent": "mkldnn_rnn_layer mkldnn_rnn_layer_backward",
    "normalization": """native_layer_norm native_layer_norm_backward native_batch_norm
        native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit_no_training
        native_group_norm native_group_norm_backward _fused_rms_norm _fused_rms_norm_backward""",
    "softmax": """_softmax _safe_softmax _log_softmax _softmax_backward_data
        _log_softmax_backward_data""",
    "lookup": """embedding embedding_dense_backward _embedding_bag _embedding_bag_forward_only
        _embedding_bag_backward _embedding_bag_dense_backward index index_select gather index_put
        _index_put_impl index_add index_copy scatter scatter_add scatter_reduce""",
    "reduction": """sum mean amax amin max min argmax argmin var std var_mean norm all any cumsum
        linalg_vector_norm logsumexp nll_loss_forward mse_loss binary_cross_entropy_with_logits
        max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d""",
    "elementwise": """_to_copy copy clone cat stack fill zero zeros ones full zeros_like ones_like
        full_like new_zeros new_ones new_full arange scalar_tensor rand randn randint rand_like
        randn_like normal uniform bernoulli native_dropout native_dropout_backward tril triu
        constant_pad_nd repeat roll flip slice_backward select_backward nll_loss_backward
        mse_loss_backward max_pool2d_with_indices_backward avg_pool2d_backward
        _adaptive_avg_pool2d_backward upsample_nearest2d upsample_nearest2d_backward _chunk_cat
        split_with_sizes_copy masked_fill glu glu_backward hardtanh hardtanh_backward hardswish
        hardswish_backward leaky_relu leaky_relu_backward""",
    "view": """empty empty_like empty_strided new_empty new_empty_strided _unsafe_view detach set
        lift_fresh unsafe_split unsafe_split_with_sizes resize record_stream view t transpose
        permute expand as_strided select slice narrow split split_with_sizes chunk unbind squeeze
        unsqueeze alias view_as expand_as result_type""",
}
_TORCH_KINDS = {name: kind for kind, names in _TORCH_NAMES.items() for name in names.split()}
_TORCH_KINDS |= dict.fromkeys(("all_gather_copy_in", "chunk_cat"), "elementwise")

_XLA_NAMES = {
    "matmul": "dot_general",
    "convolution": "conv_general_dilated",
    "reduction": """reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin
        cumsum cummax cumprod reduce_window_max reduce_window_sum select_and_scatter_add reduce
        reduce_window""",
    "lookup": "gather scatter scatter-add dynamic_slice dynamic_update_slice slice",
    "elementwise": """abs add add_any and atan2 bitcast_convert_type broadcast_in_dim ceil clamp
        concatenate convert_element_type copy cos div eq erf erfc erf_inv exp exp2 expm1 floor ge gt
        integer_pow iota is_finite le log log1p logistic lt max min mul ne neg not or pad pow rem
        rev round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
        split sqrt square stack sub tan tanh unstack xor axis_index random_bits random_split
        random_fold_in random_seed""",
    "view": """reshape transpose squeeze expand_dims stop_gradient name pvary pbroadcast
        sharding_constraint optimization_barrier random_wrap random_unwrap device_put""",
}
_XLA_KINDS = {name: kind for kind, names in _XLA_NAMES.items() for name in names.split()}
XLA_COLLECTIVES = dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), "all_reduce")
XLA_COLLECTIVES |= {name: name for name in ("all_gather", "reduce_scatter", "all_to_all")}
XLA_COLLECTIVES |= {"all_gather_invariant": "all_gather", "ppermute": "send_recv"}

# The ops that `costs.formulas` counts. Each matmul has the position of its left operand.
MATMULS = dict.fromkeys(("aten::mm", "aten::bmm", "aten::_int_mm"), 0)
MATMULS |= dict.fromkeys(("aten::_scaled_mm", "aten::_scaled_mm_v2"), 0)
MATMULS |= dict.fromkeys(("aten::addmm", "aten::baddbmm", "aten::_addmm_activation"), 1)
# Each grouped matmul has the position of its groups' offsets.
GROUPED_MATMULS = {"aten::_grouped_mm": 2, "aten::_scaled_grouped_mm": 4}
CONVOLUTION = "aten::convolution"
# Each fused attention has the position of `is_causal`, in its forward and in its backward op.
_ATTENTIONS = {
    "flash_attention": (4, 11),
    "flash_attention_for_cpu": (4, 7),
    "efficient_attention": (6, 11),
    "cudnn_attention": (6, 14),
}
ATTENTIONS = {
    f"aten::_scaled_dot_product_{name}{suffix}": (positions[is_backward], is_backward)
    for name, positions in _ATTENTIONS.items()
    for is_backward, suffix in ((False, ""), (True, "_backward"))
}
_ELEMENTWISE = """abs add addcdiv addcmul clamp clamp_min cos div exp gelu gelu_backward lerp log
    masked_fill mul neg pow reciprocal relu rsqrt sigmoid sigmoid_backward silu silu_backward sin
    sqrt sub tanh tanh_backward threshold_backward where"""
# Each elementwise op says whether it works in place.
ELEMENTWISE = {f"aten::{op}{end}": bool(end) for op in _ELEMENTWISE.split() for end in ("", "_")}
_NORMS = """native_layer_norm native_group_norm _fused_rms_norm native_batch_norm cudnn_batch_norm
    miopen_batch_norm"""
# Each of these has its kind, and the positions of the inputs that it passes over.
FIXED_PASSES: dict[str, tuple[str, tuple[int, ...]]] = {
    **dict.fromkeys(("aten::fill_", "aten::zero_"), ("elementwise", (0,))),
    **{f"aten::{name}": ("normalization", (0, 0)) for name in _NORMS.split()},
    **{f"aten::{name}_backward": ("normalization", (0, 1, 1)) for name in _NORMS.split()},
    **dict.fromkeys(("aten::_softmax", "aten::_log_softmax"), ("softmax", (0, 0))),
    **{f"aten::_{log}softmax_backward_data": ("softmax", (0, 1, 1)) for log in ("", "log_")},
}
# The ops of a family share a formula and the start of their names.
_FAMILY_PREFIXES = {
    "foreach": ("aten::_foreach_",),
    "fused": ("aten::_fused_adam", "aten::_fused_sgd", "aten::_fused_adagrad"),
    "inductor": ("triton_poi_", "triton_red_", "triton_per_"),
}


def base_op_name(name: str) -> str:
    return name.rpartition("::")[2].rstrip("_")


def torch_op_kind(name: str) -> str | None:
    """Return an op's kind, or None if its name does not tell."""
    base = base_op_name(name)
    if base.startswith("_scaled_dot_product"):
        return "attention"
    if base.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        return "optimizer"
    return _TORCH_KINDS.get(base)


def xla_op_kind(name: str) -> str | None:
    return "attention" if name.startswith("dot_product_attention") else _XLA_KINDS.get(name)


def known_op_names() -> set[str]:
    torch_ops = (f"aten::{name}" for names in _TORCH_NAMES.values() for name in names.split())
    return {*torch_ops, *_XLA_KINDS, *XLA_COLLECTIVES}


def op_family(name: str) -> str:
    """Return `foreach`, `fused` or `inductor`, or an empty string for any other op."""
    return next((key for key, starts in _FAMILY_PREFIXES.items() if name.startswith(starts)), "")


def foreach_access(name: str) -> tuple[bool, bool]:
    """Return whether a `foreach` op reads its first list of tensors, and whether it writes one."""
    return not name.endswith(("_zero_", "_copy_")), not name.endswith(("_norm", "_max"))


def inductor_kind(name: str) -> str | None:
    """Return the kind of an Inductor kernel, or None for a lookup, which reads only some rows."""
    if "embedding" in name or "index" in name:
        return None
    return "elementwise" if name.startswith("triton_poi_") else "reduction"


def states_tf32(kernel_name: str) -> bool:
    return "tf32" in kernel_name


def is_autograd_wrapper(name: str) -> bool:
    """Whether this is one of autograd's spans around the ops of a backward pass."""
    return name.startswith(("autograd::", "torch::autograd::")) or "Backward" in name
