"""Fuzzes with Atheris, which keeps each input that reaches new code."""

import hashlib
import json
import os
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import atheris

from fuzz import targets
from fuzz.findings import Trial

_MAX_BYTES = 400_000
_ACCEPTED_SHARE = 0.6
_SAVE_EVERY_S = 2
# libFuzzer's clock is the wall's. It is for loops in C, which no signal handler can leave.
_NATIVE_HANG_S = 600


def fuzz(
    name: str, folder: Path, scratch: Path, seconds: int, timeout: int, megabytes: int
) -> None:
    """Fuzzes one target. It never returns, because libFuzzer ends the process."""
    # Left open, so that what steplens imports late is instrumented too.
    atheris.instrument_imports(
        include=["steplens"], exclude=targets.other_modules(name)
    ).__enter__()
    from fuzz.commands import ALL_ANALYSES_VARIABLE
    from fuzz.mutation import Mutator

    target = targets.load(name)
    corpus = folder / "corpus"
    found = folder / "findings"
    for each in (corpus, found, folder / "runs"):
        each.mkdir(parents=True, exist_ok=True)
    trial = Trial(target, scratch, timeout)
    trial.confine()
    seeds = target.seeds(scratch / "seeds")
    for seed in seeds:
        (corpus / f"seed-{hashlib.sha1(seed).hexdigest()}").write_bytes(seed)
    # Imports are slow under instrumentation, and must not be taken for a hang.
    os.environ[ALL_ANALYSES_VARIABLE] = "1"
    for seed in seeds:
        Trial(target, scratch, 0)(seed)
    del os.environ[ALL_ANALYSES_VARIABLE]
    words = targets.words(name)
    stats = _RunStats(folder / "runs" / f"{time.time_ns()}.json", trial)
    # The seeds, and as many of the latest inputs that were accepted.
    accepted_inputs = seeds * 2

    def mutate(data: bytes, max_bytes: int, seed: int) -> bytes:
        mutator = Mutator(seed, words, lambda each: atheris.Mutate(each, len(each) + 64))
        # A change to an input that is refused anyway seldom gets further.
        parent = (
            mutator.rng.choice(accepted_inputs) if mutator.rng.random() < _ACCEPTED_SHARE else data
        )
        try:
            changed = mutator.mutate(parent)
        except Exception:
            # Atheris would wait for ever for the other threads to end.
            traceback.print_exc()
            os._exit(1)
        return changed if len(changed) <= max_bytes else data

    def attempt(data: bytes) -> None:
        accepted = trial.accepted
        if finding := trial(data):
            stats.findings[finding.kind] += 1
            kept = found / finding.kind
            if not kept.exists() or len(data) < kept.stat().st_size:
                kept.write_bytes(data)
                (found / f"{finding.kind}.txt").write_text(finding.report, errors="replace")
        elif trial.accepted > accepted:
            accepted_inputs[len(seeds) + trial.accepted % len(seeds)] = data
        stats.count(seconds)

    flags = {
        "max_len": _MAX_BYTES,
        "len_control": 0,
        "cross_over": 0,
        # With tens of executions a second, only new code is worth keeping an input for.
        "use_counters": 0,
        "reload": 0,
        "timeout": _NATIVE_HANG_S,
        "report_slow_units": _NATIVE_HANG_S,
        "rss_limit_mb": megabytes,
        "artifact_prefix": f"{found}/",
    }
    arguments = [sys.argv[0], *(f"-{flag}={value}" for flag, value in flags.items()), str(corpus)]
    atheris.Setup(arguments, attempt, custom_mutator=mutate)
    atheris.Fuzz()


class _RunStats:
    """The counts of one run. They are saved periodically, so that a crashed run still counts."""

    def __init__(self, path: Path, trial: Trial) -> None:
        self.findings = Counter[str]()
        self._path = path
        self._trial = trial
        self._executions = 0
        self._started = time.process_time()
        self._saved = 0.0

    def count(self, seconds: int) -> None:
        self._executions += 1
        used = time.process_time() - self._started
        if used - self._saved > _SAVE_EVERY_S or used >= seconds:
            self._saved = used
            figures = {"cpu_s": round(used, 1), "executions": self._executions}
            figures |= {"accepted": self._trial.accepted, "findings": self.findings}
            self._path.write_text(json.dumps(figures))
        if used >= seconds:
            os._exit(0)
