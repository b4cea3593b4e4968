"""The folder that recordings go to. An earlier recording is neither lost nor mixed in."""

import time
from contextlib import suppress
from pathlib import Path

from steplens.core.recording import SUFFIX

TORCH_SUFFIX, JAX_SUFFIX = ".pt.trace.json.gz", ".xplane.pb"


def set_aside(folder: Path, rank: str = "*") -> None:
    """Moves earlier files into a folder named by their time, on which all nodes agree."""
    earlier = [f for s in (SUFFIX, TORCH_SUFFIX, JAX_SUFFIX) for f in folder.glob(f"rank{rank}{s}")]
    with suppress(OSError, ValueError):
        when = time.localtime(min(file.stat().st_mtime for file in earlier))
        target = folder / time.strftime("earlier-%Y%m%d-%H%M%S", when)
        while any((target / file.name).exists() for file in earlier):
            target = target.with_name(f"{target.name}+")
        target.mkdir(exist_ok=True)
        for file in earlier:
            with suppress(FileNotFoundError):
                file.rename(target / file.name)
