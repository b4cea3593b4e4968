"""The summary's lines and figure of what the compute in a typical step is."""

from collections.abc import Iterator, Sequence

from steplens.analysis.summary import OUTSIDE_COMPUTE, Category, KindSummary, Overview
from steplens.core.units import format_share
from steplens.taxonomy.kernels import OTHER_FAMILY
from steplens.views import charts
from steplens.views.blocks import Paragraph
from steplens.views.charts import Chart

LABEL_CHARS = 9
_MAX_LINES = 2
_MIN_CATEGORY_SHARE = 0.01
_MIN_KIND_SHARE = 0.1
_COLOURS = (charts.GREEN, charts.GREY)
_LABELS = {
    "kv_cache": "KV cache",
    "fft": "FFT",
    "communication": "exposed communication",
    "copy": "exposed copies",
    OTHER_FAMILY: "unclassified",
}


def category_label(name: str, categories: Sequence[Category]) -> str:
    if name == "matmul" and any(each.name == "expert_matmul" for each in categories):
        return "dense matmul"
    return _LABELS.get(name, name.replace("_", " "))


def _shown_kinds(overview: Overview) -> list[KindSummary]:
    """The main kind of step, and the others that take much time."""
    return [
        each
        for each in overview.kinds
        if each.categories and (each.kind == overview.kind or each.share >= _MIN_KIND_SHARE)
    ]


def category_lines(overview: Overview, width: int) -> Iterator[Paragraph]:
    """The families of compute as shares of the step; of several kinds of step, all categories."""
    kinds = _shown_kinds(overview)
    for each in kinds:
        title = (each.kind or "other").capitalize() if len(kinds) > 1 else "Compute"
        max_lines = _MAX_LINES if each.kind == overview.kind else 1
        shown = [c for c in each.categories if len(kinds) > 1 or c.name not in OUTSIDE_COMPUTE]
        for line in _fit_shares(shown, each.step_ns, width - LABEL_CHARS, max_lines):
            yield Paragraph([(title.ljust(LABEL_CHARS), "bold"), line])
            title = ""


def _fit_shares(families: list[Category], step_ns: int, width: int, max_lines: int) -> list[str]:
    """Names as many categories as fit, and sums the rest."""
    if all(each.name == OTHER_FAMILY for each in families):
        return []
    shares = [each.per_step_ns / step_ns for each in families]
    phrases = [
        f"{category_label(each.name, families)} {format_share(share)}"
        for each, share in zip(families, shares, strict=True)
        if share >= _MIN_CATEGORY_SHARE
    ]
    for count in range(len(phrases), 0, -1):
        rest = [f"the rest {format_share(sum(shares[count:]))}"] if shares[count:] else []
        if len(lines := _wrap([*phrases[:count], *rest], width)) <= max_lines:
            return lines
    return []


def _wrap(phrases: Sequence[str], width: int) -> list[str]:
    """Joins phrases with commas, and breaks lines only between them."""
    lines = [phrases[0]]
    for phrase in phrases[1:]:
        if len(lines[-1]) + len(phrase) + len(", ,") <= width:
            lines[-1] += f", {phrase}"
        else:
            lines[-1] += ","
            lines.append(phrase)
    return lines


def category_bars(categories: Sequence[Category]) -> Chart | None:
    names = [category_label(each.name, categories) for each in categories]
    series = {
        title: [
            each.per_step_ns if (each.name not in OUTSIDE_COMPUTE) == computes else 0
            for each in categories
        ]
        for title, computes in (("Compute", True), ("No compute", False))
    }
    chart = charts.time_bars("The typical step by category", names, series, _COLOURS)
    return chart and chart._replace(points=categories[: charts.MAX_BARS])
