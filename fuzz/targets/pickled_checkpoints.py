"""`torch.save`, DCP and DeepSpeed, and the unpickler that gives stand-ins."""

from pathlib import Path

from fuzz import folders
from fuzz.checkpoints import FIXTURES, run, stored_seed

__all__ = ["run", "seeds"]


def seeds(scratch: Path) -> list[bytes]:
    stages = [folders.read(FIXTURES / "deepspeed" / stage) for stage in ("stage1", "stage3")]
    for files in stages:
        del files["expected.json"]
    return [*map(stored_seed, ("torch", "torch-legacy", "dcp")), *map(folders.pack, stages)]
