"""The kernel routes."""

import re
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from steplens.compat.visualdl.profile import PaddleType, Profile
from steplens.compat.visualdl.protocol import TIME_COLUMNS, Json, Query, TimeUnit, percent
from steplens.compat.visualdl.totals import RowGroups, TimeStats
from steplens.core.arrays import Flags, Floats, take_or
from steplens.core.trees import nearest_ancestor
from steplens.store.columns import Text
from steplens.store.schema import decode_args
from steplens.taxonomy.kernels import kernel_family, uses_tensor_cores

_TENSOR_CORES = re.compile(
    "16816|[chs]1688|[hs]884|i8816|hmma|conv1x1|conv2d_c1_k1|dgrad_1x1_stride_2x2|direct_group"
    "|first_layer_wgrad_kernel"
    "|xmma_(gemm|implicit_gemm|sparse_conv|sparse_gemm|warp_specialized_implicit_gemm)"
)
_LAUNCH_COLUMNS = ("grid", "block", "register per thread", "shared memory")
_LAUNCH_ARGUMENTS = ("grid", "block", "registers per thread", "shared memory")
_USAGE_COLUMNS = ("mean blocks per sm", "mean est achieved occupancy", "tensor core used")


@dataclass(frozen=True)
class _KernelTotal:
    name: str
    first: int
    stats: TimeStats
    blocks_per_sm: float
    occupancy_percent: float
    uses_tensor_cores: bool

    def row(self, unit: TimeUnit, all_ns: int) -> Json:
        cells = self.blocks_per_sm, self.occupancy_percent, self.uses_tensor_cores
        usage = dict(zip(_USAGE_COLUMNS, cells, strict=True))
        return self.stats.row(self.name, unit, all_ns) | usage


def blocks_per_sm(profile: Profile) -> Floats:
    """Returns each kernel's blocks per multiprocessor, or NaN where the trace does not say."""

    def stated(text: str) -> float:
        value = decode_args(text).get("blocks per SM")
        return value if isinstance(value, int | float) and 0 <= value < 2**63 else np.nan

    return profile.arguments(profile.kernels).map(stated, np.float64, np.nan)


def occupancy(profile: Profile) -> Floats:
    tables = profile.tables
    return take_or(tables.args.occupancy, tables.events.args[profile.kernels], np.nan)


def on_tensor_cores(profile: Profile) -> Flags:
    """Flags kernels that use tensor cores. VisualDL's list is dated, so only Paddle keeps it."""
    names = profile.tree.events.name.take(profile.kernels)
    if profile.is_paddle:
        return names.where(_TENSOR_CORES.search)
    return names.where(lambda name: uses_tensor_cores(name, kernel_family(name)))


def _totals(profile: Profile, *keys: Text) -> list[_KernelTotal]:
    """Totals the kernels by name and `keys`, the longest first. Empty if there are no kernels."""
    if not len(profile.kernels):
        return []
    names = profile.tree.events.name.take(profile.kernels)
    groups = RowGroups.by(names.codes, *(key.codes for key in keys))

    def means(values: Floats) -> list[float]:
        known = np.bincount(groups.group, ~np.isnan(values))
        return list(map(float, np.bincount(groups.group, np.nan_to_num(values)) / known.clip(1)))

    blocks = [round(mean, 2) for mean in means(blocks_per_sm(profile))]
    occupied = [percent(mean, 1) for mean in means(occupancy(profile))]
    usage = blocks, occupied, on_tensor_cores(profile)[groups.first].tolist()
    stats = groups.stats_by_group(profile.tree.events.duration_ns[profile.kernels])
    firsts = groups.first.tolist()
    totals = map(_KernelTotal, [names[first] or "" for first in firsts], firsts, stats, *usage)
    return sorted(totals, key=lambda total: -total.stats.total_ns)


def _columns(*attributes: str) -> list[str]:
    return ["name", "calls", *attributes, *TIME_COLUMNS, *_USAGE_COLUMNS, "ratio"]


def pie(profile: Profile, query: Query) -> Json | None:
    if not (top := _totals(profile)[: query.topk]):
        return None
    all_ns = sum(total.stats.total_ns for total in top)
    return {"column_name": _columns(), "events": [each.row(query.unit, all_ns) for each in top]}


def tensorcore_pie(profile: Profile, query: Query) -> Json | None:
    if not (top := _totals(profile)[: query.topk]):
        return None
    all_calls = sum(total.stats.calls for total in top)
    used = sum(total.stats.calls for total in top if total.uses_tensor_cores)
    rows = [
        {"name": name, "calls": float(calls), "ratio": percent(calls, all_calls)}
        for name, calls in (("Tensor core used", used), ("Tensor core unused", all_calls - used))
    ]
    return {"column_name": ["name", "calls", "ratio"], "events": rows}


def table(profile: Profile, query: Query) -> Json | None:
    if not len(profile.kernels):
        return None
    attributes = {} if query.text("group_by") == "kernel_name" else _attributes(profile)
    totals = _totals(profile, *attributes.values())
    all_ns = sum(total.stats.total_ns for total in totals)
    rows = [
        total.row(query.unit, all_ns)
        | {name: values[total.first] or "" for name, values in attributes.items()}
        for total in totals
        if query.search in total.name
    ]
    if attributes and not rows:
        # VisualDL names no columns for this one empty result.
        return {"events": rows}
    return {"events": rows, "column_name": _columns(*attributes)}


def _attributes(profile: Profile) -> dict[str, Text]:
    """Returns each kernel's operator and launch parameters, by the names of their columns."""
    tree = profile.tree
    if profile.is_paddle:
        parent = tree.events.parent
        is_named = tree.type != PaddleType.OperatorInner
        ops = tree.events.name.take(nearest_ancestor(parent, is_named, parent[profile.kernels]))
    else:
        ops = profile.tables.op_names(profile.kernels)
    arguments = profile.arguments(profile.kernels)
    stated = (arguments.map_text(partial(_as_json, key)) for key in _LAUNCH_ARGUMENTS)
    return {"operator": ops} | dict(zip(_LAUNCH_COLUMNS, stated, strict=True))


def _as_json(key: str, arguments: str) -> str | None:
    value = decode_args(arguments).get(key)
    return None if value is None else msgspec.json.encode(value).decode()
