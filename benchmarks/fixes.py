"""Plants each fault, asks steplens what the fix would win, applies the fix, and times both.

The times are taken with the profiler off. Needs torch; no GPU.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import faults
import torch.distributed as dist

import steplens

TOLERANCE, MIN_WITHIN = 0.25, 3
STEPS = 12
# A leak costs no time, and the stand-in for compiled graphs compiles nothing.
UNTIMED = (faults.leak, faults.graph_breaks)


def measure(jobs: list[faults.Job], root: Path, rounds: int) -> None:
    """The variants take turns, so that a noisy spell on the machine hits both alike."""
    for job in jobs:
        seconds: dict[str, list[float]] = {faults.FAULTY: [], faults.FIXED: []}
        for number in range(rounds):
            faults.record(job, faults.FAULTY, root / job.__name__ / str(number), STEPS)
            for variant, times in seconds.items():
                times.append(per_step(job(variant)))
        if not dist.is_initialized() or dist.get_rank() == 0:
            (root / f"{job.__name__}.json").write_text(json.dumps(seconds))


def per_step(step: faults.Step) -> float:
    for number in range(faults.WARM_UP):
        step(number)
    started = time.perf_counter()
    for number in range(STEPS):
        step(faults.WARM_UP + number)
    return (time.perf_counter() - started) / STEPS


def predicted_ms(kind: str, folder: Path) -> float:
    return steplens.open(folder).diagnose().findings.filter(kind=kind)["recoverable_ns"].sum() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the median of these counts")
    rounds, within = parser.parse_args().rounds, 0
    alone = [job for job in faults.ALONE if job not in UNTIMED]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        measure(alone, root, rounds)
        faults.on_ranks(2, measure, faults.TOGETHER, root, rounds)
        print(f"{'fault':30}{'step':>10}{'predicted':>12}{'won':>10}{'error':>8}")
        for kind in (job.__name__ for job in (*alone, *faults.TOGETHER)):
            seconds = json.loads((root / f"{kind}.json").read_text())
            before, after = (1000 * statistics.median(each) for each in seconds.values())
            predicted = statistics.median(predicted_ms(kind, f) for f in (root / kind).iterdir())
            error = (before - after) / predicted - 1 if predicted else float("nan")
            within += abs(error) <= TOLERANCE
            print(
                f"{kind:30}{before:7.1f} ms{predicted:9.1f} ms{before - after:7.1f} ms{error:+8.0%}"
            )
    print(f"\n{within} fixes won within {TOLERANCE:.0%} of the prediction (at least {MIN_WITHIN})")
    sys.exit(within < MIN_WITHIN)


if __name__ == "__main__":
    main()
