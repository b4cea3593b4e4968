from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import steplens
from tests.fleet import Fleet


@dataclass(frozen=True)
class Pair:
    fleet: Fleet
    folder: Path
    lost_ns: float
    healthy: steplens.Run
    slow: steplens.Run


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """More ranks than any replay takes, without and with a slow GPU."""
    folder = tmp_path_factory.mktemp("fleet")
    fleet = Fleet(3, 4, 4, steps=3, slow_rank=29)
    lost_ns = fleet.write(folder / "runs/slow")
    lost_ns -= replace(fleet, slow_rank=None, seed=1).write(folder / "runs/healthy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPLENS_CACHE", str(folder / "cache"))
        runs = [steplens.open(folder / "runs" / name) for name in ("healthy", "slow")]
    return Pair(fleet, folder, lost_ns, *runs)
