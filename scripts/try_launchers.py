"""Runs `record`, `monitor`, `record --now` and `doctor` under real launchers, and counts signals.

    python scripts/try_launchers.py slurm mpirun ray

It needs PyTorch, and uses the `srun`, `mpirun` or Ray that it finds. All ranks run on one machine,
on the CPU, in a new folder under the current one. Ray starts a local cluster of its own.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import steplens
from steplens.monitor.job import read_job

PYTHON = sys.executable
STEPLENS = [PYTHON, "-m", "steplens"]
LAUNCHERS = {
    "slurm": ["srun", "--nodes=1", "--ntasks=2", "--job-name=steplens-try"],
    "mpirun": ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", "2"],
}
TIMEOUT_SECONDS = 300
LOOP = """
import os, time, torch
def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step in range(10**6):
        model(torch.ones(8, 64)).sum().backward()
        optimizer.step()
        time.sleep(0.02)
        is_held = torch.tensor(int(os.path.exists(os.environ["HOLD"])))
        torch.distributed.broadcast(is_held, 0)
        if step > 15 and not is_held:
            break
    torch.distributed.barrier()
"""
JOB = f"""{LOOP}
from steplens.sharding import initialize_system, shutdown_system
initialize_system("torch", device_type="cpu")
train()
shutdown_system()
"""
RAY_JOB = f"""{LOOP}
import ray, ray.train, ray.train.torch
ray.init("local", num_cpus=4, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("ray")),
).fit()
"""
COUNTER = """
import os, signal
wanted = [signal.SIGUSR1, signal.SIGTERM]
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
os.write(1, f"ready {os.environ.get('SLURM_JOB_ID')}\\n".encode())
seconds = 60
while got := signal.sigtimedwait(wanted, seconds):
    os.write(1, f"got {signal.Signals(got.si_signo).name}\\n".encode())
    seconds = 3
"""


@contextmanager
def started(command: list[str]) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
            process.wait(TIMEOUT_SECONDS)
        finally:
            process.terminate()


def run(command: list[str]) -> str:
    with started(command) as process:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == 0, f"status {process.returncode}: {output}"
    return output


def recorded_ranks(folder: str | Path) -> dict[int, int]:
    """The number of complete steps of each rank."""
    steps = steplens.open(folder).steps().filter("complete").drop_nulls("step")
    return dict(steps["rank"].value_counts().rows())


def try_record(wrap: Callable[[list[str]], list[str]]) -> None:
    output = run(wrap(["record", "-o", "traces", "--"]))
    assert output.count("Typical step") == 1, output
    assert recorded_ranks("traces") == {0: 5, 1: 5}


def try_monitor(wrap: Callable[[list[str]], list[str]]) -> None:
    folder = Path("monitoring")
    (hold := Path(os.environ["HOLD"])).touch()
    with started(
        wrap(["monitor", "--interval-seconds=0.2", "--patience-seconds=999", "--"])
    ) as job:
        while len(list(folder.glob(".live/*.status"))) < 2:
            assert job.poll() is None, "the job ended early"
            time.sleep(0.2)
        run([*STEPLENS, "record", "--now", "--steps=3"])
        hold.unlink()
        job.communicate(timeout=TIMEOUT_SECONDS)
    assert recorded_ranks(folder / "captures" / "1-request") == {0: 3, 1: 3}
    state = read_job(folder)
    assert (job.returncode, state.state, len(state.rows)) == (0, "finished", 2), state.trouble


def try_doctor(launcher: list[str]) -> None:
    report = json.loads(run([*launcher, *STEPLENS, "doctor", "--json", "--timeout=200"]))
    assert {row["check"] for row in report["rows"] if row["status"] != "ok"} <= {"graphs"}, report


def count_signals(command: list[str], number: int, is_slurm: bool) -> int:
    with started(command) as process:
        assert process.stdout
        process.stdout.readline()
        job = process.stdout.readline().split()[1]
        time.sleep(1)
        if not is_slurm:
            process.send_signal(number)
        else:
            # With no signal named, Slurm ends the job as at its time limit.
            flags = ["--signal=USR1"] if number == signal.SIGUSR1 else []
            subprocess.run(["scancel", *flags, job], check=True)
        return len(re.findall("got SIG", process.stdout.read()))


def try_signals(name: str) -> None:
    """Two ranks get as many signals as they do without steplens, wherever that stands."""
    launcher = LAUNCHERS[name]
    job = [PYTHON, "-c", COUNTER]
    record = [*STEPLENS, "record", "--"]
    for number in (signal.SIGUSR1, signal.SIGTERM):
        commands = [*launcher, *job], [*launcher, *record, *job], [*record, *launcher, *job]
        counts = [count_signals(command, number, name == "slurm") for command in commands]
        assert counts == [2] * 3, f"{number.name}: {counts} without, inside and outside"


def trials(name: str) -> dict[str, Callable[[], None]]:
    launcher = LAUNCHERS.get(name, [])
    job = [PYTHON, "-c", RAY_JOB if name == "ray" else JOB]
    places = {"outside": lambda words: [*STEPLENS, *words, *launcher, *job]}
    if launcher:
        places["inside"] = lambda words: [*launcher, *STEPLENS, *words, *job]
    found: dict[str, Callable[[], None]] = {}
    for place, wrap in places.items():
        found[f"record {place}"] = partial(try_record, wrap)
        found[f"monitor {place}"] = partial(try_monitor, wrap)
    if launcher:
        found |= {"doctor": partial(try_doctor, launcher), "signals": partial(try_signals, name)}
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("launchers", nargs="+", choices=[*LAUNCHERS, "ray"])
    parser.add_argument("-k", default="", metavar="TEXT", help="Only the trials with this text.")
    options = parser.parse_args()
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "CUDA_VISIBLE_DEVICES": ""}
    home = Path.cwd()
    passed = failed = 0
    for name in options.launchers:
        for title, trial in trials(name).items():
            if options.k not in title:
                continue
            with tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True) as folder:
                os.chdir(folder)
                os.environ["HOLD"] = f"{folder}/hold"
                try:
                    trial()
                    passed += 1
                    print(f"passed: {name}, {title}", flush=True)
                except (AssertionError, steplens.SteplensError, subprocess.TimeoutExpired) as error:
                    failed += 1
                    print(f"FAILED: {name}, {title}: {error}", flush=True)
                os.chdir(home)
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
