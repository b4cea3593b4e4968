"""Fits the constants of current stacks to published jobs, and reports errors on rows left out.

    python -m scripts.fit_jobs FOLDER [--write] [--only TABLE]

Kernels, collectives and the older stacks keep the constants of `scripts/fit.py`, which has seen
none of these rows. Each family of models, each device and each source is left out in turn.
"""

import argparse
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import predict_rows as published
from benchmarks.predict_rows import Devices, Row, read
from scripts.fit import mean_error
from scripts.fit_groups import column, group_by
from scripts.fit_ranges import Range, Score, within
from scripts.fit_solver import PRIORS, RowGroup, solve
from steplens.cluster._planner import step as planner
from steplens.cluster._planner.deployment import Deployment
from steplens.cluster._planner.fine_tuning import fine_tuning_moments
from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.serving import running_batch
from steplens.cluster._planner.work import step_work
from steplens.core.versions import loads_toml
from steplens.costs.constants import JOB_CONSTANTS_FILE, Constants, fitted_constants
from steplens.costs.serving import ServingWork, serving_time
from steplens.costs.steps import StepCostModel, step_time
from steplens.devices.hardware import CONTEXT_GIB, GIB, Hardware

FOLDS: dict[str, Callable[[Row], str]] = {
    "family": lambda row: re.split(r"[^a-z]", row["model"].removeprefix("tiny"))[0],
    "device": lambda row: row["device"],
    "source": lambda row: row["dataset"].removesuffix("-long"),
}
# The factors that a stack may have of its own.
OWN_FACTORS = (
    *("step.matmul", "step.attention", "step.streaming"),
    *("step.routing", "step.reduction", "step.launch_us"),
)
HELD_SHARE = 0.9
# Serving's folds differ so much that a range must hold more to hold 90% of a new one.
HELD_SHARES = {"serving": 0.93}
STORED = loads_toml(JOB_CONSTANTS_FILE.read_text())
Predictor = Callable[[Constants], np.ndarray]


class Table(NamedTuple):
    file: str
    measured: str
    priors: str
    """The section of `fit_priors.toml` that it fits, beside its stacks' own factors."""
    software: Callable[[Row], str]
    predictor: Callable[[list[Row], Devices], Predictor]
    """Predicts rows of one software, in the unit of `measured`."""
    is_fitted: Callable[[Row], bool] = lambda _: True


_costs = cache(lambda hardware: StepCostModel(fitted_constants(), hardware))
_work = cache(lambda job, hardware: step_work(job, _costs(hardware)))


_training_jobs = cache(lambda row, folder: published.training_jobs(dict(row), Devices(folder)))


def step_ms(jobs: list[TrainingJob], rows: list[Row], devices: Devices) -> Predictor:
    hardware = (published.training_hardware(row, devices) for row in rows)
    work = planner.stack_columns(list(map(_work, jobs, hardware)))
    return lambda c: sum(step_time(work, c, jobs[0].training.profile)) / 1e3


def training_ms(rows: list[Row], devices: Devices) -> Predictor:
    by_row = [_training_jobs(tuple(row.items()), devices.folder) for row in rows]
    first, last = (step_ms([jobs[end] for jobs in by_row], rows, devices) for end in (0, -1))
    return first if all(len(jobs) == 1 for jobs in by_row) else lambda c: (first(c) + last(c)) / 2


def fine_tuning_jobs(rows: list[Row], devices: Devices) -> list[TrainingJob]:
    return [TrainingJob(*published.fine_tuning_job(row, devices)) for row in rows]


def fine_tuning_ms(rows: list[Row], devices: Devices) -> Predictor:
    return step_ms(fine_tuning_jobs(rows, devices), rows, devices)


def fine_tuning_gib(rows: list[Row], devices: Devices) -> Predictor:
    by_job = map(fine_tuning_moments, fine_tuning_jobs(rows, devices))
    moments = [planner.stack_columns(moment) for moment in zip(*by_job, strict=True)]
    kinds = np.array(list(map(published.memory_kind, rows)))

    def predict(c: Constants) -> np.ndarray:
        peaks = [sum(m) + (kinds != "allocated") * planner.allocator_reserve(m, c) for m in moments]
        return np.max(peaks, axis=0) / GIB + (kinds == "driver") * CONTEXT_GIB

    return predict


@cache
def _serving_work(deployment: Deployment, hardware: Hardware) -> tuple[ServingWork, int]:
    """Return the work, and the output tokens that all schedulers make in its time."""
    _, batch = running_batch(deployment, hardware)
    requests = batch * hardware.count // deployment.tp
    serving = deployment.serving
    tokens = min(requests, serving.concurrency or requests) * serving.output_len
    return deployment.work(batch, _costs(hardware)), tokens


def serving_rate(rows: list[Row], devices: Devices) -> Predictor:
    def counted(row: Row) -> tuple[ServingWork, int]:
        split = (published.whole(row, axis) for axis in ("tp", "ep"))
        model = published.named_model(row, devices)
        deployment = Deployment(model, published.serving_of(row), *split)
        return _serving_work(deployment, published.serving_hardware(row, devices))

    works, tokens = zip(*map(counted, rows), strict=True)
    work = planner.stack_columns(works)
    engine = published.engine_of(rows[0])
    return lambda c: np.array(tokens) / serving_time(work, c, engine).total * 1e6


_FINE_TUNING = published.fine_tuning_software
TABLES = {
    "step/current": Table(
        "training.csv",
        "step_ms",
        "current",
        published.training_software,
        training_ms,
    ),
    "memory/fine-tuning": Table(
        "finetuning.csv", "peak_mem_gib", "reserve", _FINE_TUNING, fine_tuning_gib
    ),
    "serving": Table(
        "serving.csv", "output_tokens_per_s", "serve", published.engine_of, serving_rate
    ),
    # GPTQ's kernels of 2023 say nothing of the time of the NF4 ones that are modelled.
    "step/fine-tuning": Table(
        "finetuning.csv",
        "step_ms",
        "",
        _FINE_TUNING,
        fine_tuning_ms,
        lambda row: "GPTQ" not in row["note"],
    ),
}


class JobFitter:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.table = TABLES[name]
        self.devices = Devices(folder)
        self.rows = [row for row in read(folder / self.table.file) if row[self.table.measured]]
        self.fixed = {
            k: v for k, v in fitted_constants().values.items() if k not in STORED["values"]
        }

    def groups(self, rows: list[Row]) -> list[RowGroup]:
        table = self.table
        by = group_by(rows, lambda row: (table.software(row), row["dataset"], row["device"]))
        return [
            RowGroup(
                own, column(own, table.measured), table.predictor(own, self.devices), self.name
            )
            for own in by.values()
        ]

    def fit(self, rows: list[Row]) -> dict[str, float]:
        groups = self.groups(list(filter(self.table.is_fitted, rows)))
        priors = PRIORS.get(self.table.priors, {})
        return solve(groups, priors, self.fixed, free=self.is_free)

    def is_free(self, key: str) -> bool:
        tier, _, name = key.partition("/")
        name = name.rpartition("/")[2] or tier
        is_own = name in PRIORS.get(self.table.priors, {})
        return is_own or (tier == "software" and name in OWN_FACTORS)

    def score(self, values: dict[str, float], rows: list[Row], fold: str | None) -> list[Score]:
        constants = Constants(values)
        return [
            Score(self.name, self.range_name(row), fold, row, ratio)
            for group in self.groups(rows)
            for row, ratio in zip(
                group.rows, group.measured / group.predict(constants), strict=True
            )
        ]

    def range_name(self, row: Row) -> str:
        has_own = self.name == "step/current" and published.named_model(row, self.devices).experts
        return f"{self.name}-experts" if has_own else self.name

    def left_out(self, fold_of: Callable[[Row], str]) -> list[Score]:
        scores = []
        for fold, rows in group_by(self.rows, fold_of).items():
            values = self.fit([row for row in self.rows if fold_of(row) != fold])
            scores += self.score(values, rows, str(fold))
        return scores


def symmetric_range(scores: list[Score]) -> Range:
    """Return the least factor, either way, that holds `HELD_SHARE` of the ratios."""
    sizes = np.abs(np.log([score.ratio for score in scores]))
    share = HELD_SHARES.get(scores[0].table, HELD_SHARE)
    factor = np.ceil(100 * np.exp(np.quantile(sizes, share, method="higher"))) / 100
    return 1 / factor, factor


def coverage(scores: list[Score]) -> float:
    """Return the share of rows that lie in the range which the other folds give."""
    inside = []
    for fold, members in group_by(scores, lambda s: s.fold).items():
        inside += within(members, symmetric_range([s for s in scores if s.fold != fold] or members))
    return float(np.mean(inside))


def report(name: str, results: dict[str, list[Score]]) -> None:
    parts: dict[str, Callable[[Row], bool]] = {"all": lambda _: True}
    if not all(TABLES[name].is_fitted(s.row) for s in results["fitted"]):
        parts["those fitted"] = TABLES[name].is_fitted
    for dataset in sorted({s.row["dataset"] for s in results["fitted"]}):
        parts[dataset] = lambda row, dataset=dataset: row["dataset"] == dataset
    for part, has in parts.items():
        own = [[s for s in scores if has(s.row)] for scores in results.values()]
        cells = name, part, str(len(own[0])), *map(mean_error, own)
        print(f"| {' | '.join(cells)} |")


def report_range(name: str, results: dict[str, list[Score]], bounds: Range) -> None:
    held = (
        f"{by} {np.mean(within(results[by], bounds)):.0%} ({coverage(results[by]):.0%})"
        for by in FOLDS
    )
    low, high = bounds
    print(f"{name}: ×{low:.2f} to ×{high:.2f} holds (if set by other folds): {', '.join(held)}")


def write(values: dict[str, float], ranges: dict[str, Range]) -> None:
    lines = ["# Written by scripts/fit_jobs.py.", "version = 1", "", "[ranges]"]
    lines += [f'"{name}" = [{low:.3f}, {high:.3f}]' for name, (low, high) in sorted(ranges.items())]
    lines += ["", "[values]", *(f'"{key}" = {value:.4g}' for key, value in sorted(values.items()))]
    JOB_CONSTANTS_FILE.write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="store the constants and ranges")
    parser.add_argument("--only", choices=TABLES, action="append")
    options = parser.parse_args()
    values = dict(STORED["values"]) if options.only else {}
    ranges = dict(STORED["ranges"]) if options.only else {}
    print(f"| Table | Dataset | Rows | Fitted | {' | '.join(f'New {by}' for by in FOLDS)} |")
    for name in options.only or TABLES:
        fitter = JobFitter(options.folder, name)
        fitted = fitter.fit(fitter.rows)
        results = {"fitted": fitter.score(fitted, fitter.rows, None)}
        results |= {by: fitter.left_out(fold_of) for by, fold_of in FOLDS.items()}
        report(name, results)
        for key in {score.range_name for score in results["fitted"]}:
            by_fold = {by: [s for s in results[by] if s.range_name == key] for by in FOLDS}
            ranges[key] = min(map(symmetric_range, by_fold.values()))
            report_range(key, by_fold, ranges[key])
        reach = np.mean([ranges[score.range_name] for score in results["fitted"]], axis=0) - 1
        print(f"On average a range reaches {reach[0]:+.1%} and {reach[1]:+.1%}")
        own = {key: value for key, value in fitted.items() if key not in fitter.fixed}
        print(", ".join(f"{key} {value:.3g}" for key, value in own.items()))
        values |= own
    if options.write:
        write(values, ranges)


if __name__ == "__main__":
    main()
