"""A simulated run in an S3 server, analysed on a Dask cluster: what travels, and is it the same?

    python benchmarks/remote.py [--ranks 128] [COMMAND ...]

Everything runs on loopback, so it counts bytes and reports no times. It exits with 1 if a result
differs from the local one.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.fleet import Fleet
from tests.fs.remote import s3
from tests.fs.remote.cluster import Cluster, Meter

TP, PP, WORKERS = 8, 4, 2
COMMANDS = ("summary", "ranks", "diagnose", "comm", "steps", "ops")


def steplens(cache: Path, command: str, place: str, *more: str) -> str:
    words = [sys.executable, "-m", "steplens", *command.replace("@", place).split(), place]
    environment = os.environ | {"STEPLENS_CACHE": str(cache)}
    done = subprocess.run(
        [*words, "--json", *more], env=environment, capture_output=True, text=True
    )
    if done.returncode or done.stderr:
        sys.exit(done.stderr)
    return done.stdout.replace(place, "")


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int, default=128)
    parser.add_argument("commands", nargs="*", default=COMMANDS, help="@ stands for the run.")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        buckets, run = folder / "buckets", folder / "buckets/traces/run"
        Fleet(options.ranks // (TP * PP), TP, PP, slow_rank=options.ranks // 3).write(run)
        ports = stack.enter_context(s3.s3_server(buckets))
        proxy = stack.enter_context(s3.serving(s3.Proxy(buckets, *ports)))
        os.environ.update(s3.environment(proxy.endpoint))
        cluster = stack.enter_context(closing(Cluster(folder, proxy.endpoint)))
        cluster.workers(WORKERS)
        meter = stack.enter_context(s3.serving(Meter(cluster.scheduler.address)))
        size = sum(file.stat().st_size for file in run.iterdir())
        print(
            f"{options.ranks} ranks, {size / 1e6:.0f} MB. MB to and from the scheduler; files read"
        )
        differing = 0
        for number, command in enumerate(options.commands):
            meter.sizes.clear()
            on_cluster = ("s3://traces/run", "--scheduler", meter.address)
            found = steplens(folder / f"client{number}", command, *on_cluster)
            here, there = len(proxy.downloads("client")), len(proxy.downloads())
            is_same = found == steplens(folder / "local", command, str(run))
            differing += not is_same
            print(
                f"{command:12} {sum(meter.sizes) / 1e6:7.2f} MB  {here:4} by the client  "
                f"{there:5} by workers  {'same' if is_same else 'DIFFERENT'}",
                flush=True,
            )
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
