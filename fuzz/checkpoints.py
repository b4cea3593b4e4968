"""Runs every checkpoint command on an input."""

import tarfile
from pathlib import Path

from fuzz import folders
from fuzz.commands import pick_analyses, render_result
from fuzz.refusals import refusable
from steplens import checkpoint
from steplens.api.tensors import convert, diff, list_, verify
from steplens.core.progress import Progress

FIXTURES = Path(__file__).parents[1] / "tests/checkpoint"
# Zarr's fill value and a stride of 0 let a sound checkpoint be far larger than its files.
_MAX_BYTES = 10**7
_USES = ("verify", "read", "diff", "dcp", "safetensors", "orbax")


def stored_seed(name: str) -> bytes:
    """A checkpoint that `make_seeds.py` had a framework write."""
    return (Path(__file__).with_name("seeds") / name).read_bytes()


def archived(name: str, folder: str) -> dict[str, bytes]:
    """The files in a folder of one of the tests' archives."""
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        inside = (each for each in archive if each.isfile() and each.name.startswith(f"{folder}/"))
        return {each.name[len(folder) + 1 :]: archive.extractfile(each).read() for each in inside}


def run(data: bytes, scratch: Path) -> bool:
    path = str(folders.write(data, scratch))
    with refusable():
        render_result(listed := list_(Progress(), path))
        for use in pick_analyses(_USES, data) if listed.scalars["bytes"] <= _MAX_BYTES else ():
            with refusable():
                _use(use, path, scratch)
        return True
    return False


def _use(use: str, path: str, scratch: Path) -> None:
    if use == "verify":
        render_result(verify(Progress(), path))
    elif use == "diff":
        render_result(diff(Progress(), path, path))
    elif use == "read":
        for name in (opened := checkpoint.open(path)):
            with refusable():
                opened.read(name)
    else:
        options = {"ranks": 2, "rank_state": "keep", "no_sync": True}
        render_result(convert(Progress(), path, str(scratch / use), use, **options))
