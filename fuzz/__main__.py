"""python -m fuzz TARGET --seconds N"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz import targets
from fuzz.findings import FEW_THREADS, MEMORY_MB, Trial, cap_memory


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description="Fuzzes one target.")
    add = parser.add_argument
    add("target", choices=targets.CODE)
    add("inputs", nargs="*", type=Path, help="only run these files, through every analysis")
    add("--seconds", type=int, default=600, help="of CPU time, after start-up")
    add("--folder", type=Path, default=Path(tempfile.gettempdir(), "steplens-fuzz"))
    add("--memory", type=int, default=MEMORY_MB, metavar="MB")
    add("--timeout", type=int, default=5, help="seconds of CPU time for one input")
    add("--sanitize", action="store_true", help="build the C code with ASan and UBSan (clang)")
    add("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    folder = options.folder.absolute() / options.target
    return _work(options, folder) if options.scratch else _supervise(options, folder)


def _supervise(options: argparse.Namespace, folder: Path) -> int:
    """Runs the fuzzer in a child process, whose crash counts as a finding."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | FEW_THREADS
    with tempfile.TemporaryDirectory(prefix="steplens-fuzz-") as scratch:
        if options.sanitize:
            from fuzz import sanitizers

            environment |= sanitizers.build(Path(scratch))
        command = [sys.executable, "-m", "fuzz", *sys.argv[1:], "--scratch", scratch]
        if options.inputs:
            return subprocess.run(command, env=environment).returncode
        with (folder / "log").open("wb") as log:
            code = subprocess.run(command, env=environment, stderr=log).returncode
    runs = [json.loads(path.read_text()) for path in sorted(folder.glob("runs/*.json"))]
    total = {key: sum(run[key] for run in runs) for key in ("cpu_s", "executions", "accepted")}
    edges = re.findall(rb" cov: (\d+)", (folder / "log").read_bytes()) or [0]
    print(
        f"{options.target}, all runs: {total['cpu_s']:.0f} s of CPU, {total['executions']:,} "
        f"executions, {total['accepted']:,} accepted, {int(edges[-1]):,} edges covered"
    )
    findings = [f"{folder / 'findings' / kind}" for run in runs[-1:] for kind in run["findings"]]
    for line in findings:
        print(line)
    if code:
        print(f"it crashed; see {folder / 'log'}")
    return int(bool(code or findings))


def _work(options: argparse.Namespace, folder: Path) -> int:
    if options.sanitize:
        from fuzz import sanitizers

        sanitizers.use(options.scratch)
    else:
        cap_memory(options.memory)
    if not options.inputs:
        from fuzz.guided import fuzz

        limits = (options.seconds, options.timeout, options.memory)
        fuzz(options.target, folder, options.scratch, *limits)
    from fuzz.commands import ALL_ANALYSES_VARIABLE

    os.environ[ALL_ANALYSES_VARIABLE] = "1"
    trial = Trial(targets.load(options.target), options.scratch, 4 * options.timeout)
    failed = False
    trial.confine()
    for path in options.inputs:
        if finding := trial(path.read_bytes()):
            print(f"{path}: {finding.kind}\n{finding.report}".encode(errors="replace").decode())
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
