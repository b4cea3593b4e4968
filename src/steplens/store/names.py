"""Applies `taxonomy` to the distinct names of a capture, and keeps the results as two tables.

A capture is classified once, when it is written to the cache. One that does not come from there,
such as a saved run or a simulation, is classified when an analysis first asks.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from steplens.core.arrays import MISSING, NONE, Ints, blocks, follow, group_ids
from steplens.store.columns import Text
from steplens.store.schema import (
    DEVICE_WORK,
    FRAMES,
    KERNELS,
    RUNTIME_CALLS,
    Args,
    CompiledKernels,
    Events,
    Kind,
    Names,
    among,
)
from steplens.taxonomy import kernels
from steplens.taxonomy.tags import Scope, Tag

_SCOPE_KINDS = {
    Scope.OP: (Kind.OP,),
    Scope.RANGE: (
        *(Kind.STEP, Kind.LOADER, Kind.ANNOTATION),
        *(Kind.SPAN, Kind.HOST_COLLECTIVE, Kind.PROFILER),
    ),
    Scope.CALL: RUNTIME_CALLS,
    Scope.FRAME: FRAMES,
    Scope.KERNEL: KERNELS,
    Scope.COPY: (Kind.COPY, Kind.MEMSET),
}
# The ranks of a job have the same names, so the results for so many are kept between captures.
_MAX_CACHED_NAMES = 16_384
_NO_KERNEL = dict.fromkeys(("takes_fp32", "rounds_to_tf32", "stays_in_fp32"), False)


def classify(events: Events, args: Args) -> tuple[Names, CompiledKernels]:
    """What the names of these events mean. `Names` has a row for each of `events.name.values`."""
    values = events.name.values
    occurs_as = _kinds_by_name(events)
    tags: dict[str, str] = {}
    for scope, kinds in _SCOPE_KINDS.items():
        names = [values[code] for code in np.flatnonzero(occurs_as[list(kinds)].any(0)).tolist()]
        for name, found in _find_tags(names, scope).items():
            tags[name] = " ".join(sorted({*tags.get(name, "").split(), *found}))

    # On a CPU, XLA states the costs of ops as it does those of kernels elsewhere.
    is_kernel = among(events.kind, *DEVICE_WORK)
    if (args.flops >= 0).any():
        is_kernel |= follow(args.flops, events.args, MISSING) >= 0
    rows = np.flatnonzero(is_kernel)
    codes = events.name.take(rows).used()
    described = Names.of([*(_describe_kernel(values[code]) for code in codes.tolist()), _NO_KERNEL])
    position = np.full(len(values), len(codes))
    position[codes] = np.arange(len(codes))
    columns = described.take(position).columns()
    columns["name"] = Text(np.arange(len(values), dtype=np.int32), values)
    columns["tags"] = _sparse_text(values, tags)
    return Names(**columns), _compiled_kernels(events, args, rows)


def _kinds_by_name(events: Events) -> Any:
    """A matrix of flags: whether any event of each kind has each name."""
    width = len(events.name.values)
    occurs = np.zeros(len(Kind) * width, bool)
    for block in blocks(len(events)):
        occurs[events.kind[block].astype(np.intp) * width + events.name.codes[block]] = True
    return occurs.reshape(len(Kind), width)


def _find_tags(names: Sequence[str], scope: Scope) -> dict[str, Sequence[str]]:
    """The labels of the tags of each name that has any."""
    if scope != Scope.FRAME:
        return {name: labels for name in names if (labels := _tag_labels(name, scope))}
    # Frames are many and have few tags, so each pattern goes over all of them in one call.
    found = defaultdict(list)
    for tag in _tags_in(scope) if names else ():
        for name in filter(tag.regex.search, names):
            found[name].append(tag.name.lower())
    return dict(found)


@lru_cache
def _tags_in(scope: Scope) -> list[Tag]:
    return [tag for tag in Tag if scope in tag.scope]


@lru_cache(_MAX_CACHED_NAMES)
def _tag_labels(name: str, scope: Scope) -> list[str]:
    return [tag.name.lower() for tag in _tags_in(scope) if tag.regex.search(name)]


def _sparse_text(names: Sequence[str], text_by_name: dict[str, str]) -> Text:
    texts = Text.of(text_by_name.values())
    code = dict(zip(text_by_name, texts.codes.tolist(), strict=True))
    return Text(np.array([code.get(name, NONE) for name in names], np.int32), texts.values)


@lru_cache(_MAX_CACHED_NAMES)
def _describe_kernel(name: str) -> dict[str, Any]:
    return {
        "short_name": kernels.short_kernel_name(name),
        "family": kernels.kernel_family(name),
        "tensor_cores": kernels.uses_tensor_cores(name),
        "takes_fp32": kernels.takes_fp32(name),
        "rounds_to_tf32": kernels.rounds_to_tf32(name),
        "stays_in_fp32": kernels.stays_in_fp32(name),
    }


def _compiled_kernels(events: Events, args: Args, rows: Ints) -> CompiledKernels:
    rows = rows[args.op.take(events.args[rows]).codes >= 0]
    rows = rows[group_ids(events.name.codes[rows], events.args[rows])[1]]
    keys = zip(
        events.name.take(rows).tolist(),
        args.op.take(events.args[rows]).tolist(),
        args.hlo_categories(events.args[rows]).tolist(),
        strict=True,
    )
    return CompiledKernels.of(
        [
            {"name": name, "op": op, "category": category}
            | {"family": kernels.compiled_kernel_family(name or "", op or "", category)}
            for name, op, category in dict.fromkeys(keys)
            if category is not None
        ]
    )
