"""Time and peak memory from a cold cache to the finished summary, beside the peers.

With no arguments it grows two real traces from `../shared` and checks the project's targets.
Given trace files, it measures those as they are.
"""

import argparse
import gzip
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from measure import Cost, FailedError, measure, typical, warm_page_cache
from run_peer import PEERS

HERE = Path(__file__).resolve().parent
SOURCES = {
    "ddp": "corpus/ddp-nccl-metadata-a100/nccl_data.json.gz",
    "stacks": "corpus/resnet-checkpoint-rccl-mi300x/resnet_act_checkpoint.json.gz",
}
# Prints the seconds that the summary takes once everything is imported.
AFTER_IMPORTS = """
import atexit, time
import steplens.cli.main, steplens.cli.output, steplens.ingest.loading, steplens.views.summary
started = time.perf_counter()
atexit.register(lambda: print(time.perf_counter() - started))
steplens.cli.main.main()
"""


@dataclass(frozen=True)
class Target:
    what: str
    value: float
    at_least: float = 0
    at_most: float = float("inf")

    @property
    def met(self) -> bool:
        return self.at_least <= self.value <= self.at_most

    def __str__(self) -> str:
        bound = f"at least {self.at_least:g}" if self.at_least else f"at most {self.at_most:.3g}"
        return f"{'met   ' if self.met else 'MISSED'}  {self.what}: {self.value:.3g} ({bound})"


@dataclass
class Bench:
    work: Path
    repeats: int

    def steplens(self, *traces: Path) -> list[Cost]:
        """Takes the traces in turn, so that a noisy spell on the machine hits all alike."""
        rounds = [[self._cold(trace) for trace in traces] for _ in range(self.repeats)]
        costs = [typical(each) for each in zip(*rounds, strict=True)]
        for trace, cost in zip(traces, costs, strict=True):
            report(trace, "steplens", cost)
        return costs

    def _cold(self, trace: Path) -> Cost:
        warm_page_cache(trace)
        with tempfile.TemporaryDirectory(dir=self.work) as cache:
            return measure([sys.executable, "-m", "steplens", trace], {"STEPLENS_CACHE": cache})

    def cached_share(self, trace: Path) -> float:
        command = [sys.executable, "-c", AFTER_IMPORTS, trace]
        with tempfile.TemporaryDirectory(dir=self.work) as cache:
            runs = [measure(command, {"STEPLENS_CACHE": cache}) for _ in range(2)]
        first, second = (float(run.output.split()[-1]) for run in runs)
        report(trace, "steplens, cached", runs[1])
        return second / first

    def faster_peer(self, trace: Path) -> Cost | None:
        costs = []
        for peer in PEERS:
            warm_page_cache(trace)
            try:
                costs.append(measure([peer_python(self.work), HERE / "run_peer.py", peer, trace]))
                report(trace, peer, costs[-1])
            except FailedError as error:
                report(trace, peer, f"failed: {error}")
        return min(costs, key=lambda cost: cost.seconds, default=None)

    def tiled(self, shared: Path, name: str, megabytes: int) -> Path:
        path = self.work / f"{name}-{megabytes}MB.json"
        if not path.exists():
            draft = path.with_suffix(".draft")
            tile = [sys.executable, shared / "tools/tile_trace.py", shared / SOURCES[name], draft]
            subprocess.run([*tile, "--mb", str(megabytes)], check=True)
            draft.rename(path)
        return path


def peer_python(work: Path, name: str = "peers") -> Path:
    home, wanted = work / name, (HERE / f"{name}.txt").read_text()
    python, installed = home / "bin" / "python", home / "installed.txt"
    if not installed.exists() or installed.read_text() != wanted:
        venv.create(home, with_pip=True, clear=True)
        install = [python, "-m", "pip", "install", "-q", "-r", HERE / f"{name}.txt"]
        subprocess.run(install, check=True, stdout=sys.stderr)
        installed.write_text(wanted)
    return python


def gzipped(trace: Path) -> Path:
    path = trace.with_suffix(".json.gz")
    if not path.exists():
        draft = path.with_suffix(".draft")
        with trace.open("rb") as plain, gzip.open(draft, "wb", compresslevel=6) as packed:
            shutil.copyfileobj(plain, packed)
        draft.rename(path)
    return path


def report(trace: Path, tool: str, result: object) -> None:
    print(f"{trace.name:28} {tool:20} {result}", flush=True)


def targets(bench: Bench, shared: Path, name: str) -> Iterator[Target]:
    small, large, huge = (bench.tiled(shared, name, size) for size in (200, 1000, 4000))
    at_200, at_1000, at_4000, packed = bench.steplens(small, large, huge, gzipped(large))
    share = bench.cached_share(large)
    peer_200, peer_1000 = bench.faster_peer(small), bench.faster_peer(large)
    if not (peer_200 and peer_1000):
        sys.exit("no peer finished, so there is nothing to compare with")
    yield Target(f"{name}, 200 MB, speed-up", peer_200.seconds / at_200.seconds, at_least=10)
    yield Target(f"{name}, 1 GB, speed-up", peer_1000.seconds / at_1000.seconds, at_least=20)
    saving = peer_1000.peak_bytes / at_1000.peak_bytes
    yield Target(f"{name}, 1 GB, peer's memory over ours", saving, at_least=8)
    yield Target(f"{name}, time at 4 GB over 1 GB", at_4000.seconds / at_1000.seconds, at_most=4.5)
    yield Target(f"{name}, GB of memory at 4 GB", at_4000.peak_bytes / 1e9, at_most=3)
    yield Target(f"{name}, gzip over plain", packed.seconds / at_1000.seconds, at_most=1.5)
    yield Target(f"{name}, cached over cold, imports aside", share, at_most=1 / 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="your own .json or .json.gz files")
    parser.add_argument("--shared", type=Path, default=HERE.parents[1] / "shared")
    parser.add_argument("--work", type=Path, default=HERE / ".work", help="needs 12 GB free")
    parser.add_argument("--repeats", type=int, default=5, help="of steplens; peers run once")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.work, options.repeats)
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for trace in options.traces:
        (ours,), peer = bench.steplens(trace), bench.faster_peer(trace)
        if peer:
            faster, leaner = peer.seconds / ours.seconds, peer.peak_bytes / ours.peak_bytes
            report(trace, "faster peer / ours", f"{faster:.1f}× the time, {leaner:.1f}× the memory")
    if not options.traces:
        if not (options.shared / "corpus").is_dir():
            sys.exit(f"{options.shared} has no corpus; pass your own trace files, or --shared")
        results = [target for name in SOURCES for target in targets(bench, options.shared, name)]
        print("", *results, sep="\n")
        sys.exit(not all(target.met for target in results))


if __name__ == "__main__":
    main()
