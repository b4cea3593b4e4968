"""How often `compare` cries wolf on real runs, whether it names planted changes, and its speed.

`alarms` and `changes` record a small transformer, on the GPU if there is one, and need torch.
`speed` takes two traces of your own, or grows some from `../shared`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from ingest import HERE, SOURCES, Bench, Target
from measure import measure

import steplens

PAIRS, RUNS = 20, 5
# What is planted in each variant, as a word of the top row's name.
PLANTED = {
    "many_fills": "fill_",
    "slow_loader": "DataLoader",
    "unfused_optimizer": "Optimizer",
    "math_attention": "attention",
}


def record(variant: str, folder: Path) -> Path:
    command = [sys.executable, HERE / "transformer.py", variant, folder]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def alarms(scratch: Path) -> list[Target]:
    """Every run is a fresh process of the same code."""
    runs = [record("base", scratch / f"run{number}") for number in range(2 * PAIRS)]
    found = [steplens.compare(*runs[at : at + 2], fail_above="2%") for at in range(0, len(runs), 2)]
    steps = [steplens.open(run).summary().ranks["mean_step_ns"][0] for run in runs]
    apart = [abs(new / old - 1) for old, new in zip(steps[::2], steps[1::2], strict=True)]
    print(
        f"pairs differ by {statistics.median(apart):.1%} in the median, and up to {max(apart):.1%}"
    )
    print(f"{sum(each > 0.02 for each in apart)} of {PAIRS} differ by over 2%")
    print(dict(Counter(f"{each.verdict} ({each.reason})" for each in found)))
    false = sum(each.verdict in ("slower", "faster") for each in found)
    return [Target(f"false alarms in {PAIRS} identical pairs", false, at_most=0.05 * PAIRS)]


def changes(scratch: Path) -> list[Target]:
    """The variants take turns, so that a noisy spell on the machine hits all alike."""
    runs: dict[str, list[Path]] = {variant: [] for variant in ("base", *PLANTED)}
    for number in range(RUNS):
        for variant, own in runs.items():
            own.append(record(variant, scratch / f"{variant}{number}"))
    named = 0
    for variant, word in PLANTED.items():
        found = steplens.compare(runs["base"], runs[variant])
        name, change, delta = found.rows.select("name", "change", "delta_ns").row(0)
        named += word in name
        print(f"{variant:20}{found.verdict:8}{delta / 1e6:+7.1f} ms  {name} ({change})")
    return [Target("planted changes that are the top row", named, at_least=len(PLANTED))]


def speed(old: Path, new: Path, repeats: int) -> Target:
    commands = {"old": [old], "new": [new], "compare": ["compare", old, new]}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(1 + repeats):
            for name, words in commands.items():
                cost = measure(
                    [sys.executable, "-m", "steplens", *words], {"STEPLENS_CACHE": cache}
                )
                seconds[name].append(cost.seconds)
    # The first round fills the cache.
    typical = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    print(old.name, ", ".join(f"{name} {each:.2f} s" for name, each in typical.items()))
    ratio = typical["compare"] / (typical["old"] + typical["new"])
    return Target(f"{old.name}, compare over the two summaries", ratio, at_most=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("alarms", "changes", "speed"))
    parser.add_argument("traces", nargs="*", type=Path, help="for speed: an old and a new one")
    parser.add_argument("--shared", type=Path, default=HERE.parents[1] / "shared")
    parser.add_argument("--work", type=Path, default=HERE / ".work", help="needs 6 GB free")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.what != "speed":
        with tempfile.TemporaryDirectory() as scratch:
            results = {"alarms": alarms, "changes": changes}[options.what](Path(scratch))
    elif options.traces:
        results = [speed(*options.traces, options.repeats)]
    else:
        options.work.mkdir(parents=True, exist_ok=True)
        bench = Bench(options.work, options.repeats)
        results = [
            speed(*(bench.tiled(options.shared, name, mb) for mb in (1000, 1050)), options.repeats)
            for name in SOURCES
        ]
    print("", *results, sep="\n")
    sys.exit(not all(target.met for target in results))


if __name__ == "__main__":
    main()
