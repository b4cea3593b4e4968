"""Matrix work that the hardware could do faster."""

import json
from functools import lru_cache

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis
from steplens.analysis.replay.change import Change
from steplens.core.arrays import Floats, Ints, group_ids, sums
from steplens.core.dtypes import element_bytes, precision_of
from steplens.core.units import US, format_time
from steplens.costs.call import Cost
from steplens.costs.ops import cost_at
from steplens.devices.catalogue import recognise
from steplens.store.schema import Kind
from steplens.taxonomy.tags import Tag

# Tensor cores have 8 to 16 times the peak, of which real kernels reach far less.
_MAX_SPEEDUP = 4
_LARGE_FLOPS = 10**9
_LARGE_DURATION = 50 * US
_UNALIGNED = "Matmul widths are not aligned for {}"
_PAD = "Pad the vocabulary and the layers' widths to a multiple of 64."
_SHORTEST_SEQUENCE = 128


@diagnosis
def fp32_matmuls(subject: RuleContext) -> Candidate | None:
    events = subject.events
    kernels = subject.kernels[subject.families.where(("matmul", "convolution").__contains__)]
    names, dtypes = events.names_of(kernels), subject.argument("dtypes", events.parent[kernels])
    is_float = dtypes.where(lambda text: precision_of(_first(text)) == "fp32")
    is_float |= (dtypes.codes < 0) & names.takes_fp32
    is_vector = events.has_tag(kernels, Tag.MATRIX_VECTOR)
    kernels = kernels[is_float & names.stays_in_fp32 & ~is_vector]
    if not len(kernels):
        return None
    device, speedup = recognise(subject.excerpt.tables.devices.name[0]), 2.0
    if device and (slow := device.matrix_tflops("fp32")):
        fast = device.matrix_tflops("bf16") or device.matrix_tflops("fp16") or slow
        speedup = min(fast / slow, _MAX_SPEEDUP)
    has_tf32 = not device or device.tf32_tflops
    on_cores = events.names_of(kernels).tensor_cores > 0
    platform = subject.platform
    without = "" if on_cores.any() else f", without {platform.matrix_units}"
    tf32 = " or torch.set_float32_matmul_precision('high')" if has_tf32 else ""
    return Candidate(
        title=f"Matmuls and convolutions run in fp32{without}",
        detail=f"{subject.told(kernels, 'kernel')}, led by {subject.main_name(kernels)}. The "
        f"estimate takes them to be {speedup:g}× as fast in 16 bits.",
        fix=platform.advice(
            "If the precision allows, compute in 16 bits.",
            pytorch=f"If the precision allows, use torch.autocast{tf32}.",
            jax="If the precision allows, cast to bfloat16 or lower jax.default_matmul_precision.",
            tensorflow="If the precision allows, set a Keras mixed precision policy.",
            paddle="If the precision allows, use paddle.amp.auto_cast.",
        ),
        evidence=subject.longest(kernels),
        size_ns=subject.time_ns(kernels),
        change=subject.faster(kernels, 1 / speedup),
    )


def _first(text: str) -> str:
    return str(next(iter(json.loads(text)), ""))


@diagnosis
def unaligned_gemm(subject: RuleContext) -> Candidate | None:
    excerpt, events = subject.excerpt, subject.events
    kernels = subject.kernels[subject.families.where("matmul".__eq__)]
    op = excerpt.holder(kernels, subject.find(Tag.MATMUL, Kind.OP))
    kernels, op = kernels[op >= 0], op[op >= 0]
    case, firsts = group_ids(events.name.codes[op], events.args[op])
    costs = [cost_at(excerpt.tables, row) for row in op[firsts]]
    flops = np.array([(cost and cost.flops) or 0 for cost in costs], float)
    is_narrow = np.array([bool(cost and _multiple(cost)) for cost in costs], bool)
    odd = [_odd_width(subject, row, cost) for row, cost in zip(op[firsts], costs, strict=True)]
    is_odd = np.array(odd, bool) | (
        is_narrow & np.isin(np.arange(len(firsts)), case[events.has_tag(kernels, Tag.NARROW_LOADS)])
    )
    is_large = is_narrow & (flops >= _LARGE_FLOPS)
    if not (is_odd & is_large).any():
        return _on_narrow_loads(subject)
    calls = np.bincount(case[group_ids(op)[1]], minlength=len(firsts))
    time = sums(case, events.duration_ns[kernels], len(firsts))
    rate, aligned = flops * calls / np.maximum(time, 1), is_large & ~is_odd
    usual = (flops * calls)[aligned].sum() / time[aligned].sum() if time[aligned].any() else None
    factor: Floats = (
        np.clip(rate / usual, 1 / _MAX_SPEEDUP, 1) if usual else np.full(len(rate), 0.5)
    )
    chosen = (is_odd & is_large & (factor < 1))[case]
    if not chosen.any():
        return None
    worst = np.where(is_odd & is_large, time * (1 - factor), -1).argmax()
    width = f"A width of {odd[worst]:,}" if odd[worst] else "A matmul on narrow loads"
    against = f", against {usual / 1e3:,.0f} for aligned ones" if usual else ""
    return Candidate(
        title=_UNALIGNED.format(subject.platform.matrix_units),
        detail=f"{width} reaches {rate[worst] / 1e3:,.0f} TFLOP/s{against}; "
        f"{subject.told(kernels[chosen], 'kernel')}.",
        fix=_PAD,
        evidence=subject.longest(kernels[chosen]),
        size_ns=subject.time_ns(kernels[chosen]),
        change=subject.faster(kernels[chosen], factor[case[chosen]]),
    )


def _on_narrow_loads(subject: RuleContext) -> Candidate | None:
    """With no shapes, only the kernels' names tell."""
    events = subject.events
    kernels = subject.events.with_tag(subject.kernels, Tag.NARROW_LOADS)
    kernels = kernels[events.names_of(kernels).tensor_cores > 0]
    kernels = kernels[subject.argument("shapes", events.parent[kernels]).codes < 0]
    if not len(kernels := kernels[events.duration_ns[kernels] >= _LARGE_DURATION]):
        return None
    return Candidate(
        title=_UNALIGNED.format(subject.platform.matrix_units),
        detail=f"{subject.told(kernels, 'kernel')} with narrow loads, led by "
        f"{subject.main_name(kernels)}. The estimate takes them to be twice as fast.",
        fix=_PAD,
        evidence=subject.longest(kernels),
        size_ns=subject.time_ns(kernels),
        change=subject.faster(kernels, 0.5),
    )


def _multiple(cost: Cost) -> int:
    """Tensor cores load 16 bytes at a time. 0 for wider types, which gain little."""
    return {1: 16, 2: 8}.get(element_bytes(cost.dtype) or 0, 0)


def _odd_width(subject: RuleContext, op: int, cost: Cost | None) -> int:
    """The inner or output width, if it is out of line; else 0."""
    if not (cost and (multiple := _multiple(cost))):
        return 0
    shapes = json.loads(subject.argument("shapes", np.array([op]))[0] or "[]")
    right = shapes[2 if subject.events.has_tag(np.array([op]), Tag.MATMUL_WITH_BIAS)[0] else 1]
    return next((width for width in right[-2:] if width % multiple), 0)


@diagnosis
def unfused_attention(subject: RuleContext) -> Candidate | None:
    excerpt, events = subject.excerpt, subject.events
    softmaxes = subject.find(Tag.SOFTMAX, Kind.OP)
    lengths = set(subject.argument("shapes", softmaxes).map(_square_side, int, 0).tolist()) - {0}
    math = subject.find(Tag.MATH_ATTENTION, Kind.OP)
    math = math[subject.argument("shapes", math).codes < 0]
    ops = subject.timeline.host.working_ops
    matrix = events.with_tag(ops, Tag.MATRIX_OP)
    if not (len(math) or (lengths and len(matrix))):
        return None
    on_scores = subject.argument("shapes", ops).map(_square_side, int, 0)
    is_aten = events.has_tag(ops, Tag.ATEN_OP)
    scores = ops[is_aten & (np.isin(on_scores, list(lengths)) | (excerpt.holder(ops, math) >= 0))]
    # A fused kernel still multiplies. It saves every other pass over the scores.
    products = events.with_tag(matrix, Tag.ATTENTION_MATMUL)
    scores = np.setdiff1d(scores[excerpt.holder(scores, products) < 0], matrix)
    passes = _passes(subject, excerpt.topmost(scores))
    if not len(passes):
        return None
    shape = f"{max(lengths):,}×{max(lengths):,} scores" if lengths else "its scores"
    return Candidate(
        title="Attention is not fused",
        detail=f"It writes out {shape}. Softmax, masks and casts on them take "
        f"{format_time(subject.time_ns(passes))} a step.",
        fix=subject.platform.advice(
            "Use a fused attention kernel, such as FlashAttention.",
            pytorch="Use scaled_dot_product_attention; if you do, fix the mask, dtype or head "
            "size that keeps it on the math backend.",
        ),
        evidence=subject.longest(passes),
        size_ns=subject.time_ns(passes),
        change=Change.of_compute(subject.timeline, passes, 0),
    )


def _passes(subject: RuleContext, ops: Ints) -> Ints:
    if subject.excerpt.on_cpu:
        return ops
    is_product = subject.families.where(("matmul", "attention").__contains__)
    return subject.excerpt.under(subject.kernels[~is_product], ops)


@lru_cache(maxsize=4096)
def _square_side(shapes: str) -> int:
    """The side of the first input that is a batch of large squares, or 0."""
    for shape in json.loads(shapes):
        is_batch = isinstance(shape, list) and len(shape) > 2 and isinstance(shape[-1], int)
        if is_batch and shape[-1] == shape[-2] and _SHORTEST_SEQUENCE <= shape[-1] < 2**31:
            return int(shape[-1])
    return 0
