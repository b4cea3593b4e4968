"""What sort each compute kernel is: by its name, unless the compiler states a category."""

import re

import numpy as np

from steplens.analysis.kernel_names import family
from steplens.core.arrays import NONE, Ints, group_ids
from steplens.store.args import decode_args
from steplens.store.capture import Tables
from steplens.store.columns import Text

_CATEGORY = "hlo_category"
# A TPU runs every matrix product as a convolution, so only the framework's op tells them apart.
_PRODUCT = re.compile(r"convolution|output fusion|dot\b")
_CONVOLUTION = re.compile(r"conv(?!ert)", re.IGNORECASE)
_LAYOUT = re.compile(
    r"data formatting|(dynamic-(update-)?)?slice|pad|copy|concatenate|transpose|reshape|broadcast"
)
_ELEMENTWISE = re.compile(r"loop fusion|non-fusion elementwise")


def kernel_families(tables: Tables, kernels: Ints) -> Text:
    """The family of each of these compute kernels, as `kernel_names.family` names them."""
    events = tables.events
    names = events.name.take(kernels)
    args = events.args[kernels]
    ops = tables.args.op.take(args)
    # Only compiled work states its op.
    if not (ops.codes >= 0).any():
        return names.relabelled(family)
    categories = tables.args.json.take(np.where(ops.codes >= 0, args, NONE)).relabelled(_category)
    case, examples = group_ids(names.codes, ops.codes, categories.codes)
    found = Text.of(
        _family(names[row] or "", ops[row] or "", categories[row]) for row in examples.tolist()
    )
    return found.take(case)


def _category(args: str) -> str | None:
    return str(decode_args(args).get(_CATEGORY)) if _CATEGORY in args else None


def _family(name: str, op: str, category: str | None) -> str:
    """The family of a compiled op. `op` is a path of scopes that ends in a primitive.

    XLA may name an instruction after any scope, so the name counts only for a custom kernel.
    """
    if category is None:
        return family(name)
    *scopes, primitive = op.split("/")
    if _PRODUCT.match(category):
        is_convolution = op != name and _CONVOLUTION.search(primitive)
        return "convolution" if is_convolution else "matmul"
    if category == "custom-call":
        kinds = map(family, (name, *reversed(scopes[-2:])))
        return next((kind for kind in kinds if kind != "other"), "other")
    if _LAYOUT.fullmatch(category):
        return "layout"
    if category.startswith("reduce") or (category.endswith("fusion") and "reduce" in primitive):
        return "reduction"
    return "elementwise" if _ELEMENTWISE.fullmatch(category) else "other"
