"""What is computed or sent: adapters, quantized weights, and the messages between two jobs."""

import json
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np

from fuzz import folders
from fuzz.checkpoints import archived
from fuzz.commands import render_result
from fuzz.refusals import refusable
from steplens.api.tensors import convert
from steplens.checkpoint._pieces import Box
from steplens.checkpoint._sync import server, wire
from steplens.checkpoint._sync.address import Address
from steplens.checkpoint._sync.fetching import HeldOffer
from steplens.core.progress import Progress
from tests.checkpoint.samples import write_safetensors

_ADAPTERS = {
    "dora": "llama",
    "tied-resized": "tied",
    "tied-tokens": "tied",
    "biases": "biased",
    "conv1d": "gpt2",
    "qwen3-moe": "qwen3-moe",
    "gpt-oss": "gpt-oss",
}


def seeds(scratch: Path) -> list[bytes]:
    found = []
    for case, base in _ADAPTERS.items():
        adapter = archived("adapters", f"{case}/adapter").items()
        files = {f"adapter/{name}": data for name, data in adapter}
        found.append(folders.pack(files | archived("adapters", f"bases/{base}")))
    arrays = {
        "e.down_proj_blocks": np.ones((2, 3, 2, 16), np.uint8),
        "e.down_proj_scales": np.full((2, 3, 2), 127, np.uint8),
        "layers.0.mlp.up_proj.weight": np.ones((128, 128), ml_dtypes.float8_e4m3fn),
        "layers.0.mlp.up_proj.weight_scale_inv": np.ones((2, 1), np.float32),
    }
    weights = write_safetensors(scratch / "model.safetensors", arrays).read_bytes()
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 128]}}
    files = {"model.safetensors": weights, "config.json": json.dumps(config).encode()}
    shards = [wire.Shard(0, (0, 0), (2, 3)), wire.Shard(1, (2, 0), (4, 3))]
    tensor = wire.OfferedTensor(("a", 0), (4, 3), "float32", shards)
    offer = wire.Offer("token", 1, [("a", 1), ("b", 2)], [tensor], [(("step",), {"tuple": [1]})])
    read = wire.Read([wire.Selection(0, 0, (2, 2), (2, 0), (1, 0), (2, 1))])
    return [*found, folders.pack(files), *map(msgspec.json.encode, (offer, read))]


def run(data: bytes, scratch: Path) -> bool:
    if not folders.unpack(data):
        return _take_message(data)
    path = folders.write(data, scratch)
    options = {"merge_adapter": str(path / "adapter")}
    if not (path / "adapter").exists():
        options = {"quantize": "fp8"}
    with refusable():
        output = str(scratch / "out")
        render_result(
            convert(Progress(), str(path), output, cast=["bf16"], no_sync=True, **options)
        )
        return True
    return False


def _take_message(data: bytes) -> bool:
    try:
        message = wire.decode(data, wire.Offer | wire.Read)
        if isinstance(message, wire.Read):
            shard = (Box((2, 0), (4, 3)), np.zeros((2, 3), np.float32))
            for view in server.selected(server.Snapshot("token", {(0, 0): shard}), message):
                assert not view.any()
            return True
    except ConnectionError:
        return False
    with refusable():
        HeldOffer(Address("a", 1, ""), message).source()
        return True
    return False
