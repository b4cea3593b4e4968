"""DCP as `FileSystemWriter` lays it out: a file of archives for each rank, and `.metadata`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from steplens.checkpoint._boxes import Box
from steplens.checkpoint._model import KeyPath, Piece, Span, Tensor, dotted_name
from steplens.checkpoint._readers.dcp import INDEX, MODULE, shard_name
from steplens.checkpoint._writers.base import Crcs, FileLayout, OutputTensor, Patch
from steplens.checkpoint._writers.torch_file import Instance, Name, dumps, tensor_frame

STAGED_INDEX = ".stand-in"
"""In a store, the index that serves while the shards are still where they were staged."""
_VERSION = "1.0.0"
_SIZE = Name("torch", "Size")
_STORAGE_INFO = Name("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_STRIDED = Name("torch.serialization", "_get_layout")("torch.strided")
_CONTIGUOUS = Name(MODULE, "_MEM_FORMAT_ENCODING")(0)


class DcpLayout(FileLayout):
    index = INDEX

    def __init__(
        self, outputs: Sequence[OutputTensor], archives: Mapping[KeyPath, bytes], ranks: int
    ) -> None:
        """The values come as `torch.save` archives, and go at the start of rank 0's file."""
        self.shard_sizes = dict.fromkeys(map(shard_name, range(ranks)), 0)
        self._archives = archives
        self._values = {path: self._next(0, len(archive)) for path, archive in archives.items()}
        self._frames: list[dict[Box, Span]] = []
        self.tensors = list(map(self._place, outputs))

    def _next(self, rank: int, length: int) -> Span:
        file = shard_name(rank)
        self.shard_sizes[file] += length
        return Span(file, self.shard_sizes[file] - length, self.shard_sizes[file])

    def _place(self, output: OutputTensor) -> Tensor:
        pieces = []
        frames = {}
        for box, rank in output.chunks.items():
            head, tail = map(len, tensor_frame(box.shape, output.dtype))
            frame = frames[box] = self._next(rank, head + box.size * output.itemsize + tail)
            pieces.append(Piece(box, Span(frame.file, frame.start + head, frame.stop - tail)))
        self._frames.append(frames)
        return Tensor(output.name, output.path, output.shape, output.dtype, tuple(pieces))

    def items_in(self, file: str) -> Iterator[bytes | tuple[int, Box]]:
        """A file's contents in order: values' archives, then each piece's tensor index and box."""
        yield from self._archives.values() if file == shard_name(0) else ()
        for index, frames in enumerate(self._frames):
            yield from ((index, box) for box, frame in frames.items() if frame.file == file)

    def patches(self, crcs: Crcs) -> Iterator[Patch]:
        yield from (Patch(file, 0, b"") for file in self.shard_sizes)
        for path, span in self._values.items():
            yield Patch(span.file, span.start, self._archives[path])
        for tensor, frames, checksums in zip(self.tensors, self._frames, crcs, strict=True):
            for (box, frame), checksum in zip(frames.items(), checksums or [0], strict=True):
                head, tail = tensor_frame(box.shape, tensor.dtype, checksum)
                yield Patch(frame.file, frame.start, head)
                yield Patch(frame.file, frame.stop - len(tail), tail)
        yield Patch(INDEX, 0, self.metadata)

    @cached_property
    def metadata(self) -> bytes:
        return self.index_under("")

    def index_under(self, prefix: str) -> bytes:
        """The index, for shards whose paths from its folder start with `prefix`."""
        described: dict[str, Instance] = {}
        stored: dict[Instance, Instance] = {}
        for tensor, frames in zip(self.tensors, self._frames, strict=True):
            properties = (Name("torch", tensor.dtype), _STRIDED, False, _CONTIGUOUS, False)
            chunks = [
                _instance("ChunkStorageMetadata", offsets=_SIZE(box.start), sizes=_SIZE(box.shape))
                for box in frames
            ]
            described[tensor.name] = _instance(
                "TensorStorageMetadata",
                properties=Instance(Name(MODULE, "TensorProperties"), properties),
                size=_SIZE(tensor.shape),
                chunks=chunks,
            )
            for index, (box, frame) in enumerate(frames.items()):
                offset = _SIZE(box.start)
                key = _instance("MetadataIndex", fqn=tensor.name, index=index, offset=offset)
                stored[key] = _storage_info(frame, prefix)
        for path, span in self._values.items():
            described[dotted_name(path)] = _instance("BytesStorageMetadata")
            key = _instance("MetadataIndex", fqn=dotted_name(path), index=None)
            stored[key] = _storage_info(span, prefix)
        paths = [*(tensor.path for tensor in self.tensors), *self._values]
        root = _instance(
            "Metadata",
            state_dict_metadata=described,
            planner_data={dotted_name(path): path for path in paths},
            storage_data=stored,
            storage_meta=None,
            version=_VERSION,
        )
        return dumps(root)


def _instance(kind: str, **state: Any) -> Instance:
    return Instance(Name(MODULE, kind), state)


def _storage_info(span: Span, prefix: str) -> Instance:
    state = {"relative_path": prefix + span.file, "offset": span.start, "length": span.length}
    return Instance(_STORAGE_INFO, state)
