"""The pages, and which of them a run has."""

from collections.abc import Callable, Collection

import numpy as np

from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT, MONITOR_LOG, Tables
from steplens.store.dataset import Dataset
from steplens.store.schema import SERVING_KINDS
from steplens.taxonomy.tags import Tag
from steplens.web.pages import checkpoints, cluster, compare, live, memory, overview, ranks, work
from steplens.web.pages.blocks import PageBlock
from steplens.web.pages.breakdown import breakdown
from steplens.web.pages.serving import serving

Page = Callable[..., list[PageBlock]]

REPORT_PAGES: tuple[Page, ...] = (
    *(overview.overview, overview.findings, breakdown, serving, work.operators, work.kernels),
    *(ranks.distributed, ranks.experts, memory.memory),
)
# These fill the placeholders of other pages.
SECTIONS: tuple[Page, ...] = (
    *(overview.each_step, overview.all_findings, overview.critical_path, overview.idle_time),
    *(work.flame, work.regions, work.modules, work.roofline, cluster.scaling),
)
PAGES_OF_A_RUN: tuple[Page, ...] = (*REPORT_PAGES, work.sql, cluster.predict, *SECTIONS)
PAGES_OF_THE_LIBRARY: tuple[Page, ...] = (
    *(compare.compare, live.live, cluster.plan),
    *(checkpoints.checkpoints, checkpoints.checkpoint_list),
)
_PREDICT_FIELDS = [field.name for field in cluster.predict_fields()]
FORM_FIELDS: dict[Page, Collection[str]] = {
    overview.findings: [field.name for field in overview.WHAT_IF_FIELDS],
    work.kernels: ["device"],
    work.roofline: ["device"],
    cluster.predict: _PREDICT_FIELDS,
    cluster.scaling: _PREDICT_FIELDS,
    cluster.plan: sorted(cluster.PLAN_FIELDS),
}
"""The parameters that a page takes as they were typed."""
# A recommender has a few all-to-alls in a step, and experts have two for each layer and pass.
_MIN_EXCHANGES_PER_STEP = 8
_TABS_OF_FORMAT = {
    MEMORY_SNAPSHOT: ["memory", "overview", "findings", "sql"],
    FLIGHT_RECORD: ["overview", "timeline", "findings", "distributed", "sql"],
    MONITOR_LOG: ["overview", "timeline", "sql"],
}


def tabs_of(dataset: Dataset) -> list[str]:
    """The names of the pages that have something to say of a run, in the order of the menu."""
    if tabs := _TABS_OF_FORMAT.get(dataset.parts[0].info.format):
        return tabs
    ends = [dataset.parts[at].stored.load() for at in {0, len(dataset.parts) - 1}]
    is_absent = {
        "serving": not any(tables.steps.kind.is_in(*SERVING_KINDS).any() for tables in ends),
        "experts": not any(map(_may_have_experts, ends)),
    }
    names = [page.__name__ for page in REPORT_PAGES]
    names = [names[0], "timeline", *names[1:], "compare", "sql", "predict"]
    return [name for name in names if not is_absent.get(name)]


def _may_have_experts(tables: Tables) -> bool:
    names, compiled = tables.events.name_index.tables
    families = (names.family, names.role, names.op_family, compiled.family)
    exchanges = np.count_nonzero(tables.collectives.operation.is_in("all_to_all"))
    return bool(
        any(each.is_in("expert_matmul", "moe").any() for each in families)
        or tables.events.name_index.tagged((Tag.GROUPED_MATMUL,)).any()
        or exchanges >= _MIN_EXCHANGES_PER_STEP * max(len(tables.steps), 1)
    )
