"""The time to find one step's critical path, beside Holistic Trace Analysis.

Each tool runs in a fresh process and reports two times, imports aside: for the analysis once the
trace is loaded, and with the loading from a cold start.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from ingest import HERE, Target, peer_python
from measure import FailedError, measure

SOURCES = (
    "nccl-heavy-memory-v100/df_index_resolver.json.gz",
    "diff-a100-vs-v100/control.json.gz",
    "ddp-ns-resolution-v100/rank-0.Apr_03_18_51_38.1102.pt.trace.json.gz",
    "ddp-nccl-metadata-a100/nccl_data.json.gz",
)
# Both take the second step.
OURS = """
import sys, time, warnings
import steplens.api.run
warnings.simplefilter("ignore")
started = time.perf_counter()
run = steplens.open(sys.argv[1])
number = run.table("steps")["step"][1]
loaded = time.perf_counter()
assert len(run.path(steps=number))
print(time.perf_counter() - loaded, time.perf_counter() - started)
"""
THEIRS = """
import os, sys, time
from hta.trace_analysis import TraceAnalysis
started = time.perf_counter()
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir=os.path.dirname(sys.argv[1]))
loaded = time.perf_counter()
graph, succeeded = analysis.critical_path_analysis(0, "ProfilerStep", 1)
assert succeeded and len(graph.get_critical_path_breakdown())
print(time.perf_counter() - loaded, time.perf_counter() - started)
"""


def seconds(python: Path | str, script: str, trace: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        output = measure([python, "-c", script, trace], {"STEPLENS_CACHE": cache}).output
    return [float(word) for word in output.split()[-2:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="your own, with three or more steps")
    parser.add_argument("--shared", type=Path, default=HERE.parents[1] / "shared")
    parser.add_argument("--work", type=Path, default=HERE / ".work")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    tools, targets = ((sys.executable, OURS), (peer_python(options.work), THEIRS)), []
    for trace in options.traces or [options.shared / "corpus" / name for name in SOURCES]:
        try:
            rounds = [
                [
                    time
                    for python, script in tools
                    for time in seconds(python, script, trace.resolve())
                ]
                for _ in range(options.repeats)
            ]
        except FailedError as error:
            sys.exit(f"{trace}: {error}")
        ours, ours_whole, theirs, theirs_whole = map(statistics.median, zip(*rounds, strict=True))
        name = f"{trace.parent.name}/{trace.name}"[:40]
        print(f"{name:40} steplens {ours:.3f} s, {ours_whole:.2f} s with loading; ", end="")
        print(f"HTA {theirs:.2f} s, {theirs_whole:.2f} s", flush=True)
        targets.append(Target(f"{name}, speed-up", theirs / ours, at_least=20))
    print("", *targets, sep="\n")
    sys.exit(not all(target.met for target in targets))


if __name__ == "__main__":
    main()
