"""Safetensors, TensorFlow's bundles, Orbax with Zarr and OCDBT, and a conversion's journal."""

import json
from contextlib import suppress
from pathlib import Path

from fuzz import checkpoints, folders
from fuzz.checkpoints import FIXTURES, stored_seed
from fuzz.refusals import refusable
from steplens import checkpoint
from steplens.api.tensors import convert
from steplens.core.progress import Progress
from tests.checkpoint import samples

_JOURNAL = "journal.jsonl"


def seeds(scratch: Path) -> list[bytes]:
    weights = samples.weights()
    model = samples.write_safetensors(scratch / "indexed/part.safetensors", weights)
    index = json.dumps({"weight_map": dict.fromkeys(weights, model.name)}).encode()
    sliced = {n: data for n, data in folders.read(FIXTURES / "tensorflow").items() if "sliced" in n}
    checkpoint.convert(FIXTURES / "stored/extras-v1", scratch / "orbax", "orbax", sync=False)
    inputs = [
        {model.name: model.read_bytes(), "model.safetensors.index.json": index},
        folders.read(FIXTURES / "stored/extras-v1"),
        sliced,
        folders.read(scratch / "orbax"),
        {_JOURNAL: _interrupted(scratch).read_bytes().partition(b"\n")[2]},
    ]
    return [*map(folders.pack, inputs), *map(stored_seed, ("zarr2", "zarr3", "ocdbt"))]


def run(data: bytes, scratch: Path) -> bool:
    if (records := folders.unpack(data).get(_JOURNAL)) is None:
        return checkpoints.run(data, scratch)
    folders.write(data, scratch)
    journal = _interrupted(scratch)
    journal.write_bytes(journal.read_bytes().partition(b"\n")[0] + b"\n" + records)
    with refusable():
        _convert(scratch, Progress())
        samples.assert_holds(scratch / "converted", samples.weights())
        return True
    return False


class _Interrupting(Progress):
    def begin(self, activity: str, total: int) -> None:
        if activity == "Checking":
            raise KeyboardInterrupt


def _convert(scratch: Path, progress: Progress) -> None:
    convert(progress, str(scratch / "source"), str(scratch / "converted"), "dcp", no_sync=True)


def _interrupted(scratch: Path) -> Path:
    """The journal of a conversion that has copied everything. Its source has checksums."""
    plain = samples.write_safetensors(scratch / "plain.safetensors", samples.weights())
    checkpoint.convert(plain, scratch / "source", "safetensors", sync=False)
    with suppress(KeyboardInterrupt):
        _convert(scratch, _Interrupting())
    return next(scratch.glob(f".*/{_JOURNAL}"))
