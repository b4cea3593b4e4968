"""Safetensors: one file, Hugging Face's numbered files with an index, or a file for each rank."""

import json
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from steplens.checkpoint import _extras
from steplens.checkpoint._dtypes import SAFETENSORS_NAMES
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import KeyPath, Tensor
from steplens.checkpoint._pieces import Box, Piece, Span
from steplens.checkpoint._readers.safetensors import MAX_HEADER_BYTES, SHARDING_KEY
from steplens.checkpoint._writers.base import Crcs, FileLayout, OutputTensor, Patch

_ALIGNMENT_BYTES = 64

_FilePiece = tuple[int, Box]
"""A piece: the index of its output, and its box."""


class SafetensorsLayout(FileLayout):
    def __init__(
        self,
        outputs: Sequence[OutputTensor],
        values: Mapping[KeyPath, Any],
        metadata: Mapping[str, str],
        ranks: int,
        max_bytes: float,
        stem: str = "model",
    ) -> None:
        """`stem` starts the files' names, unless each rank has a file of its own."""
        self._outputs = outputs
        self._values = values
        self._is_by_rank = ranks > 1
        self._metadata = {"format": "pt", **metadata}
        if any(output.name == "__metadata__" for output in outputs):
            raise CheckpointError("safetensors reserves the name '__metadata__'; use --rename")
        for output in outputs:
            if not output.shape and SAFETENSORS_NAMES[output.dtype] == "F4":
                raise CheckpointError(
                    f"safetensors cannot hold {output.name!r}, a pair of float4 with no axis to "
                    "count them on; choose another format"
                )
        self._files = _by_rank(outputs, ranks) if ranks > 1 else _by_size(outputs, max_bytes, stem)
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
        known: dict[_FilePiece, int] = defaultdict(int)
        for index, (output, checksums) in enumerate(zip(self._outputs, crcs, strict=True)):
            known |= {(index, box): crc for box, crc in zip(output.owners, checksums, strict=True)}
        for file in self._files:
            yield Patch(file, 0, self._header(file, known))
        if self._has_index:
            files = {self._outputs[i].name: f for f, boxes in self._files.items() for i, _ in boxes}
            total = {"total_size": sum(output.nbytes for output in self._outputs)}
            text = json.dumps({"metadata": total, "weight_map": files}, indent=2, sort_keys=True)
            yield Patch(self.index, 0, f"{text}\n".encode())

    def _header(self, file: str, crcs: dict[_FilePiece, int]) -> bytes:
        table: dict[str, Any] = {}
        extras = _extras.Extras(_extras.VERSION)
        corners = {}
        at = 0
        for index, box in self._files[file]:
            output = self._outputs[index]
            code = SAFETENSORS_NAMES[output.dtype]
            shape = box.shape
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
        text += b" " * (-(len(text) + 8) % _ALIGNMENT_BYTES)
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


def _by_size(
    outputs: Sequence[OutputTensor], max_bytes: float, stem: str
) -> dict[str, list[_FilePiece]]:
    files: list[list[_FilePiece]] = [[]]
    filled = 0
    for index, output in enumerate(outputs):
        if files[-1] and filled + output.nbytes > max_bytes:
            files.append([])
            filled = 0
        files[-1].append((index, Box.whole(output.shape)))
        filled += output.nbytes
    if len(files) == 1:
        return {f"{stem}.safetensors": files[0]}
    count = len(files)
    return {f"{stem}-{n:05}-of-{count:05}.safetensors": boxes for n, boxes in enumerate(files, 1)}


def _by_rank(outputs: Sequence[OutputTensor], ranks: int) -> dict[str, list[_FilePiece]]:
    """The pieces in each rank's file, named as by PyTorch's `HuggingFaceStorageWriter`."""
    files: list[list[_FilePiece]] = [[] for _ in range(ranks)]
    for index, output in enumerate(outputs):
        for box, rank in output.chunks.items():
            files[rank].append((index, box))
    name = "shard-{:05}-model-00001-of-00001.safetensors"
    return {name.format(number): boxes for number, boxes in enumerate(files, 1)}
