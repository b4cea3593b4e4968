"""Safetensors: one file, Hugging Face's numbered files with an index, or a file for each rank."""

import json
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from steplens.checkpoint import _extras
from steplens.checkpoint._boxes import Box
from steplens.checkpoint._dtypes import SAFETENSORS_NAMES
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Piece, Span, Tensor
from steplens.checkpoint._readers.safetensors import MAX_HEADER_BYTES, SHARDING_KEY
from steplens.checkpoint._writers.blueprint import Blueprint, Crcs, Output, Patch, Values

_ALIGNMENT = 64

Member = tuple[int, Box]
"""A piece, by its output's position."""


class Safetensors(Blueprint):
    def __init__(
        self,
        outputs: Sequence[Output],
        values: Values,
        metadata: Mapping[str, str],
        ranks: int,
        most_bytes: float,
        stem: str = "model",
    ) -> None:
        """Values come `encoded`. `stem` starts the files' names, unless each rank has its own."""
        self._outputs, self._values, self._is_by_rank = outputs, values, ranks > 1
        self._metadata = {"format": "pt", **metadata}
        if any(output.name == "__metadata__" for output in outputs):
            raise CheckpointError("safetensors reserves the name '__metadata__'; use --rename")
        for output in outputs:
            if not output.shape and SAFETENSORS_NAMES[output.dtype] == "F4":
                raise CheckpointError(
                    f"safetensors cannot hold {output.name!r}, a pair of float4 with no axis to "
                    "count them on; choose another format"
                )
        self._files = _by_rank(outputs, ranks) if ranks > 1 else _by_size(outputs, most_bytes, stem)
        self._has_index = len(self._files) > 1 and ranks == 1
        self.index = index_name(stem) if self._has_index else next(iter(self._files))
        spans = {}
        for file, members in self._files.items():
            # Wider types go first, which keeps every tensor aligned with no holes.
            members.sort(key=lambda member: -outputs[member[0]].itemsize)
            at = len(self._header(file, defaultdict(int)))
            for index, box in members:
                spans[index, box] = Span(file, at, at := at + box.size * outputs[index].itemsize)
        self.tensors = [
            Tensor(o.name, o.path, o.shape, o.dtype, tuple(Piece(b, spans[i, b]) for b in o.owners))
            for i, o in enumerate(outputs)
        ]

    def patches(self, crcs: Crcs) -> Iterator[Patch]:
        known: dict[Member, int] = defaultdict(int)
        for index, (output, checksums) in enumerate(zip(self._outputs, crcs, strict=True)):
            known |= {(index, box): own for box, own in zip(output.owners, checksums, strict=True)}
        for file in self._files:
            yield Patch(file, 0, self._header(file, known))
        if self._has_index:
            homes = {self._outputs[i].name: f for f, own in self._files.items() for i, _ in own}
            total = {"total_size": sum(output.nbytes for output in self._outputs)}
            text = json.dumps({"metadata": total, "weight_map": homes}, indent=2, sort_keys=True)
            yield Patch(self.index, 0, f"{text}\n".encode())

    def _header(self, file: str, crcs: dict[Member, int]) -> bytes:
        table: dict[str, Any] = {}
        extras, corners, at = _extras.Extras(_extras.VERSION), {}, 0
        for index, box in self._files[file]:
            output = self._outputs[index]
            code, shape = SAFETENSORS_NAMES[output.dtype], box.shape
            table[output.name] = {
                "dtype": code,
                "shape": (*shape[:-1], 2 * shape[-1]) if code == "F4" else shape,
                "data_offsets": [at, at := at + box.size * output.itemsize],
            }
            extras.crc32[output.name] = f"{crcs[index, box]:08x}"
            if self._is_by_rank:
                extras.shapes[output.name] = output.shape
                corners[output.name] = {"saved_offsets": box.start}
        if file == next(iter(self._files)):
            extras.values = list(self._values.items())
        metadata = self._metadata | {_extras.KEY: msgspec.json.encode(extras).decode()}
        if self._is_by_rank:
            metadata |= {SHARDING_KEY: json.dumps(corners), "DCP_VERSION": "1.0"}
        text = msgspec.json.encode({"__metadata__": metadata, **table})
        text += b" " * (-(len(text) + 8) % _ALIGNMENT)
        if len(text) > MAX_HEADER_BYTES:
            raise CheckpointError(
                "the names and non-tensor values are too large for a safetensors header; "
                "leave some out with --drop, or use --format dcp"
            )
        return struct.pack("<Q", len(text)) + text


def index_name(stem: str) -> str:
    """Hugging Face puts a variant, such as `.fp16`, before the last suffix."""
    name, dot, variant = stem.partition(".")
    return f"{name}.safetensors.index{dot}{variant}.json"


def _pieces(output: Output) -> dict[Box, int]:
    return dict(output.owners) or {Box.whole(output.shape): 0}


def _by_size(outputs: Sequence[Output], most_bytes: float, stem: str) -> dict[str, list[Member]]:
    files: list[list[Member]] = [[]]
    filled = 0
    for index, output in enumerate(outputs):
        if files[-1] and filled + output.nbytes > most_bytes:
            files.append([])
            filled = 0
        files[-1].append((index, Box.whole(output.shape)))
        filled += output.nbytes
    if len(files) == 1:
        return {f"{stem}.safetensors": files[0]}
    return {f"{stem}-{n:05}-of-{len(files):05}.safetensors": own for n, own in enumerate(files, 1)}


def _by_rank(outputs: Sequence[Output], ranks: int) -> dict[str, list[Member]]:
    """As PyTorch's `HuggingFaceStorageWriter` names them."""
    files: list[list[Member]] = [[] for _ in range(ranks)]
    for index, output in enumerate(outputs):
        for box, rank in _pieces(output).items():
            files[rank].append((index, box))
    name = "shard-{:05}-model-00001-of-00001.safetensors"
    return {name.format(number): own for number, own in enumerate(files, 1)}
