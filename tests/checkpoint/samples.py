"""Small checkpoints for tests, and ways to damage them."""

import json
import re
import shlex
import struct
import tarfile
from pathlib import Path

import ml_dtypes
import numpy as np

from steplens import checkpoint

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CODES = {"float32": "F32", "int64": "I64", "uint8": "U8", "bfloat16": "BF16", "float16": "F16"}
CODES |= {"int8": "I8", "int32": "I32", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}


def numbered(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def weights():
    """Uneven on any number of ranks, with a scalar and an empty tensor."""
    return {
        "embed.weight": numbered(10, 6),
        "block.0.weight": numbered(5, 7, dtype=ml_dtypes.bfloat16),
        "block.0.bias": numbered(3, dtype=np.float16) - 1,
        "conv.weight": numbered(4, 3, 2, 2, dtype=np.int64),
        "step": np.array(1001, np.float32),
        "nothing": numbered(0, 3),
    }


def write_safetensors(path, arrays, metadata=None, edit=None):
    """From the format's description, with none of our code."""
    table, data = {"__metadata__": metadata or {}}, b""
    for name, array in arrays.items():
        offsets = [len(data), len(data := data + array.tobytes())]
        table[name] = {"dtype": CODES[array.dtype.name], "shape": array.shape}
        table[name]["data_offsets"] = offsets
    if edit:
        edit(table)
    header = json.dumps(table).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


def write_parts(folder, name, parts):
    """A file for each `(corner, array)`, as PyTorch's sharded Hugging Face writer makes them."""
    for number, (corner, array) in enumerate(parts, 1):
        metadata = {"DCP_SHARDING_INFO": json.dumps({name: {"saved_offsets": corner}})}
        file = folder / f"shard-{number:05}-model-00001-of-00001.safetensors"
        write_safetensors(file, {name: array}, metadata)
    return folder


def write_dcp(folder, state, **options):
    checkpoint.save(whole := folder.with_name(f"{folder.name}-whole"), state)
    checkpoint.convert(whole, folder, "dcp", sync=False, rank_state="keep", **options)
    return folder


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        for member in filter(tarfile.TarInfo.isfile, opened):
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(opened.extractfile(member).read())
    return folder


def run_commands_of(page, cli):
    """Runs the commands in a page of the docs, and returns how many there were."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    for line in lines:
        outcome = cli(*shlex.split(line, comments=True)[1:])
        assert outcome.code == 0 and outcome.out, (line, outcome)
    return len(lines)


def assert_same(found, expected):
    """Bit for bit."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def assert_holds(path, arrays):
    opened = path if isinstance(path, checkpoint.Checkpoint) else checkpoint.open(path)
    assert set(opened) == set(arrays)
    for name, array in arrays.items():
        assert_same(opened.read(name), array)


def flip(path, near):
    """One bit of the file, where it holds the bytes of this array."""
    data = bytearray(path.read_bytes())
    data[data.index(near.tobytes())] ^= 1
    path.write_bytes(data)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
