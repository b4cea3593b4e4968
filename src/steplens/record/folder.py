"""The folder that recordings go to. An earlier recording is neither lost nor mixed in."""

import gzip
import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

from steplens.core.recording import SUFFIX, VERSION
from steplens.fs.disk import new_file

TORCH_SUFFIX, JAX_SUFFIX = ".pt.trace.json.gz", ".xplane.pb"


def set_aside(folder: Path, rank: str = "*") -> None:
    """Moves earlier files into a folder named by their time, on which all nodes agree.

    Raises `OSError` if they cannot be moved, so that nothing is written over them.
    """
    earlier = [f for s in (SUFFIX, TORCH_SUFFIX, JAX_SUFFIX) for f in folder.glob(f"rank{rank}{s}")]
    # With no such file, or one that another rank has just moved, there is nothing to do.
    with suppress(FileNotFoundError, ValueError):
        when = time.localtime(min(file.stat().st_mtime for file in earlier))
        target = folder / time.strftime("earlier-%Y%m%d-%H%M%S", when)
        while any((target / file.name).exists() for file in earlier):
            target = target.with_name(f"{target.name}+")
        target.mkdir(exist_ok=True)
        for file in earlier:
            with suppress(FileNotFoundError):
                file.rename(target / file.name)


def store_trace(trace: Path, path: Path) -> None:
    """From where a profiler left it, compressed if the name says so."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with trace.open("rb") as source, new_file(path) as file:
        if path.suffix == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as packed:
                shutil.copyfileobj(source, packed, 1 << 20)
        else:
            shutil.copyfileobj(source, file, 1 << 20)


def store_facts(folder: Path, facts: dict[str, object]) -> None:
    with new_file(folder / f"rank{facts['rank']}{SUFFIX}") as file:
        file.write(json.dumps({"version": VERSION, **facts}, indent=1).encode() + b"\n")
