"""Fits the cost model to published measurements, and reports its errors on rows left out.

    python -m scripts.fit FOLDER [--write | --only PART]

Each device, model size and source is left out in turn: of every table at once, so that a step on
a left-out device is built from kernels that were fitted without it too.
"""

import argparse
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from benchmarks.predict_rows import Devices, Row, read
from scripts import fit_groups
from scripts.fit_groups import group_by
from scripts.fit_ranges import Score, with_ranges
from scripts.fit_solver import PRIORS, RowGroup, solve
from steplens.costs.collectives import KNOWN_NETWORK
from steplens.costs.constants import CONSTANTS_FILE, Constants, fitted_constants

PARTS = {
    "kernels": fit_groups.op_groups,
    "collectives": fit_groups.collective_groups,
    "steps": fit_groups.step_groups,
    "memory": fit_groups.memory_groups,
}
FOLDS: dict[str, Callable[[Row], str | None]] = {
    "device": lambda row: row["device"],
    "model size": lambda row: row.get("params"),
    "source": lambda row: row["dataset"].removesuffix("-single").removesuffix("-multi"),
}
# This dataset's times are erratic, so they tune only their own profile and are scored by ranking.
RANKED = "ultrascale"
RANKED_CONSTANTS = ("step.rendezvous_us",)

Tables = dict[str, list[Row]]


def read_tables(folder: Path) -> Tables:
    steps = read(folder / "models.csv") + read(folder / "distributed.csv")
    steps = [row for row in steps if row.get("status", "ok") == "ok"]
    return {
        "kernels": read(folder / "ops.csv") + fit_groups.best_matmuls(Devices(folder)),
        "collectives": read(folder / "collectives.csv"),
        "steps": steps,
        "memory": [row for row in steps if row["peak_mem_gib"]],
    }


class Fitter:
    def __init__(self, folder: Path, parts: Collection[str] = PARTS) -> None:
        """Prepare to fit `parts`. The other parts keep their shipped constants."""
        self.devices = Devices(folder)
        self.tables = {part: rows for part, rows in read_tables(folder).items() if part in parts}
        shipped = fitted_constants().values if len(self.tables) < len(PARTS) else {}
        names = {name for part in (*parts, "assumed") for name in PRIORS[part]}
        self._fixed = {k: v for k, v in shipped.items() if k.rpartition("/")[2] not in names}
        self._network_rates: dict[str, float] = {}
        """For each undescribed network, its factor in the first fit, which is of all rows."""
        self._cache: dict[object, dict[str, float]] = {}

    def fit(self, tables: Tables) -> Constants:
        values: dict[str, float] = self._fixed | PRIORS["assumed"]
        for part, rows in tables.items():
            key = part, tuple(map(id, rows))
            if key not in self._cache or part == "steps":
                self._cache[key] = self._fit_part(part, rows, values)
            values |= self._cache[key]
        rates = {k: v for k, v in values.items() if k.startswith("source/")}
        self._network_rates = rates | self._network_rates
        return Constants({k: v for k, v in values.items() if k not in rates})

    def _fit_part(self, part: str, rows: list[Row], lower: dict[str, float]) -> dict[str, float]:
        def groups(rows: list[Row]) -> list[RowGroup]:
            return PARTS[part](rows, self.devices, Constants(lower))

        if part != "steps":
            return solve(groups(rows), PRIORS[part], PRIORS["assumed"])
        steady, ranked = ([r for r in rows if (r["dataset"] == RANKED) == b] for b in (False, True))
        shared = solve(groups(steady), PRIORS[part], PRIORS["assumed"])
        own = {name: PRIORS[part][name] for name in RANKED_CONSTANTS}
        return solve(groups(ranked), own, {k: v for k, v in shared.items() if k not in own})

    def score(self, constants: Constants, part: str, rows: list[Row], fold: str | None) -> list:
        """Score the rows. Those between nodes count again, as if their network's rate were told."""
        told = Constants({**constants.values, **self._network_rates})
        scores = []
        for group in PARTS[part](rows, self.devices, constants):
            ratios = zip(group.rows, group.measured / group.predict(constants), strict=True)
            scores += [Score(_table(part, r), group.range_name, fold, r, x) for r, x in ratios]
            if group.range_name == "network":
                ratios = zip(group.rows, group.measured / group.predict(told), strict=True)
                scores += [Score("known networks", KNOWN_NETWORK, fold, *pair) for pair in ratios]
        return scores

    def left_out(self, fold_of: Callable[[Row], str | None]) -> Iterator[Score]:
        by_part = {part: group_by(rows, fold_of) for part, rows in self.tables.items()}
        for fold in sorted({fold for members in by_part.values() for fold in members if fold}):
            tested = [part for part in by_part if fold in by_part[part]]
            below = ("kernels", "collectives") if "steps" in tested else ()
            needed = [part for part in by_part if part in (*tested, *below)]
            # The ranked rows bear on no others, and are half of all steps.
            steps = by_part.get("steps", {}).get(fold, ())
            is_ranked = any(row["dataset"] == RANKED for row in steps)
            kept = {p: [row for row in self.tables[p] if fold_of(row) != fold] for p in needed}
            if "steps" in kept and not is_ranked:
                kept["steps"] = [row for row in kept["steps"] if row["dataset"] != RANKED]
            constants = self.fit(kept)
            for part in tested:
                yield from self.score(constants, part, by_part[part][fold], fold)


def _table(part: str, row: Row) -> str:
    if part != "steps":
        return part.replace("kernels", "ops")
    return RANKED if row["dataset"] == RANKED else "distributed" if "gpus" in row else "models"


def mean_error(scores: list[Score]) -> str:
    return f"{np.mean([abs(1 / s.ratio - 1) for s in scores]):.1%}" if scores else "-"


def regrets(scores: list[Score]) -> list[float]:
    """Return, for each model and GPU count, how much slower our pick ran than the best layout."""
    ranked = (s for s in scores if s.table == RANKED)
    losses = []
    for members in group_by(ranked, lambda s: (s.row["model"], s.row["gpus"])).values():
        times = np.array([float(s.row["step_ms"]) for s in members])
        losses.append(times[(times / [s.ratio for s in members]).argmin()] / times.min() - 1)
    return losses


def report(results: dict[str, list[Score]]) -> None:
    print(f"| Table | Dataset | Rows | {' | '.join(results)} |\n|{'---|' * (3 + len(results))}")
    for table, members in group_by(results["fitted"], lambda s: s.table).items():
        datasets = sorted({s.row["dataset"] for s in members})
        for name in [None, *datasets] if len(datasets) > 1 else [None]:
            chosen = [
                [s for s in scores if s.table == table and name in (None, s.row["dataset"])]
                for scores in results.values()
            ]
            cells = [table, name or "all", f"{len(chosen[0]):,}", *map(mean_error, chosen)]
            print(f"| {' | '.join(cells)} |")
    for name, scores in results.items():
        if lost := regrets(scores):
            print(
                f"{RANKED}, {name}: {sum(loss <= 0.1 for loss in lost)} of {len(lost)} picks "
                f"within 10% of the best; mean {np.mean(lost):.1%}, worst {max(lost):.1%}"
            )


def write(constants: Constants) -> None:
    ranges = sorted(constants.ranges.items())
    measured = sorted(constants.measured.items())
    lines = ["# Written by scripts/fit.py.", "version = 1", "", "[ranges]"]
    lines += [f'"{name}" = [{low:.3f}, {high:.3f}]' for name, (low, high) in ranges]
    lines += ["", "[measured]", *(f'"{name}" = {json.dumps(tags)}' for name, tags in measured)]
    lines += ["", "[values]"]
    keys = sorted(constants.values, key=lambda key: ("/" in key, key))
    lines += [f'"{key}" = {constants[key]:.4g}' for key in keys]
    CONSTANTS_FILE.write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help=f"replace {CONSTANTS_FILE.name}")
    mode.add_argument("--only", choices=PARTS, help="try one part, on the shipped rest")
    options = parser.parse_args()
    fitter = Fitter(options.folder, [options.only] if options.only else PARTS)
    constants = fitter.fit(fitter.tables)
    parts = fitter.tables.items()
    results = {"fitted": [s for part in parts for s in fitter.score(constants, *part, None)]}
    results |= {name: list(fitter.left_out(fold_of)) for name, fold_of in FOLDS.items()}
    report(results)
    constants = with_ranges(constants, results, fitter.devices)
    if options.write:
        write(constants)


if __name__ == "__main__":
    main()
