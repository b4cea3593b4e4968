"""A short run of every target, with the same inputs each time. It needs no Atheris.

python -m fuzz.seeded [MUTANTS]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from fuzz import targets
from fuzz.findings import FEW_THREADS, MEMORY_MB, Trial, cap_memory

_MUTANTS = 20
_TIMEOUT_S = 20


def run(name: str, scratch: Path, count: int) -> dict[str, object]:
    from fuzz.mutation import Mutator

    target = targets.load(name)
    mutator = Mutator(0, targets.words(name))
    trial = Trial(target, scratch, _TIMEOUT_S)
    trial.confine()
    seeds = target.seeds(scratch / name)
    findings = [*map(trial, seeds)]
    refused_seeds = len(seeds) - trial.accepted
    trial.accepted = 0
    findings += (trial(mutator.mutate(seeds[at % len(seeds)])) for at in range(count))
    return {
        "refused_seeds": refused_seeds,
        "accepted_mutants": trial.accepted,
        "findings": [finding.report for finding in findings if finding],
    }


def main(count: int = _MUTANTS) -> None:
    os.environ.update(FEW_THREADS)
    cap_memory(MEMORY_MB)
    from steplens.core.lazy import use_native

    names = [name for name in targets.CODE if name != "scanners" or use_native()]
    with tempfile.TemporaryDirectory(prefix="steplens-fuzz-") as scratch:
        print(json.dumps({name: run(name, Path(scratch), count) for name in names}, indent=1))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
