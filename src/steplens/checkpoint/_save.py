"""`save`: a sharded state as DCP. Each piece is written once, by one of the ranks that hold it."""

import os
import pickle
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from steplens.checkpoint import _storage
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._destination import real_path, require_writable, write_errors
from steplens.checkpoint._dtypes import TORCH_DTYPES, as_bytes, itemsize_of
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._extras import encode_value
from steplens.checkpoint._leaves import JobGroup, Leaf
from steplens.checkpoint._model import KeyPath, dotted_name, rank_path
from steplens.checkpoint._pieces import Box, Shape
from steplens.checkpoint._readers.dcp import shard_name
from steplens.checkpoint._readers.torch_file import to_plain_data, unpickle_inert
from steplens.checkpoint._state import current_group, flatten_state, leaf_of, require_state
from steplens.checkpoint._storage import BaseFolder, PathOrUrl, RemoteFolder, folder_at
from steplens.checkpoint._writers.base import Balancer, OutputTensor
from steplens.checkpoint._writers.dcp import STAGED_INDEX, DcpLayout, tensor_frame, value_archive
from steplens.core.errors import SteplensError, SteplensWarning
from steplens.core.launchers import find_launch
from steplens.core.notes import format_list
from steplens.fs import disk, stores
from steplens.fs.staging import WORKDIR, StagedOutput, copy_staged
from steplens.fs.url import StorageOptions

_WriteFile = Callable[[IO[bytes]], object]
"""Writes one file from its start. It may be called again."""
_Result = TypeVar("_Result")

_ADVICE = "put that right and save again"


def _write_checkpoint(
    at: BaseFolder, layout: DcpLayout, overwrite: bool, job: JobGroup, fill: _WriteFile
) -> None:
    """Writes each rank's file with its `fill`, and publishes the folder. Rank 0 owns the draft."""
    check = partial(require_writable, at, [*layout.shard_sizes, layout.index], overwrite)
    writer = _StoreWriter(at, layout) if isinstance(at, RemoteFolder) else _DiskWriter(at, layout)
    on_all_ranks = partial(run_on_all_ranks, job)
    file_name = shard_name(job.rank)

    def on_rank_0(step: Callable[[], Any]) -> Any:
        return on_all_ranks(lambda: step() if job.rank == 0 else None)[0]

    with ExitStack() as cleanup:
        name = on_rank_0(lambda: writer.begin(check, cleanup))
        on_all_ranks(lambda: writer.write(name, file_name, fill))
        with ExitStack() as publishing:
            on_rank_0(lambda: writer.publish(name, check, publishing))
            if isinstance(writer, _StoreWriter):
                on_all_ranks(lambda: writer.put_in_place(name, file_name))
                on_rank_0(_storage.store_errors()(publishing.close))


class _DiskWriter:
    def __init__(self, at: BaseFolder, layout: DcpLayout) -> None:
        self._label = at.label
        self._target = real_path(at)
        self._layout = layout

    def begin(self, check: disk.Check, cleanup: ExitStack) -> str:
        """Returns the name by which the other ranks find the draft."""
        check()
        with write_errors(self._label, _ADVICE):
            return cleanup.enter_context(disk.folder_draft(self._target)).parent.name

    def write(self, name: str, file_name: str, fill: _WriteFile) -> None:
        with write_errors(self._label, _ADVICE):
            # A network file system may not show it yet. If it is not shared, `publish` says so.
            self._draft(name).mkdir(parents=True, exist_ok=True)
            with (self._draft(name) / file_name).open("wb") as file:
                fill(file)
                file.flush()
                os.fsync(file.fileno())

    def publish(self, name: str, check: disk.Check, _: ExitStack) -> None:
        draft = self._draft(name)
        _require_complete(folder_at(draft), self._layout)
        self.write(name, self._layout.index, lambda file: file.write(self._layout.metadata))
        with write_errors(self._label, _ADVICE):
            disk.flush(draft)
            disk.publish(draft, self._target, check)

    def _draft(self, name: str) -> Path:
        return self._target.parent / name / disk.DRAFT


class _StoreWriter:
    def __init__(self, at: RemoteFolder, layout: DcpLayout) -> None:
        self._at = at
        self._workdir = at.url / WORKDIR
        self._layout = layout

    def begin(self, check: disk.Check, cleanup: ExitStack) -> str:
        check()
        self._stage = StagedOutput(self._at.url, is_folder=True)
        cleanup.callback(self._stage.close)
        return self._stage.token

    def write(self, name: str, file_name: str, fill: _WriteFile) -> None:
        with _storage.store_errors():
            stores.write_stream(self._workdir / name / file_name, fill)

    def publish(self, name: str, check: disk.Check, publishing: ExitStack) -> None:
        """Closing `publishing` completes this, once every rank has put its file in place."""
        layout = self._layout
        staged = self._stage.url
        _require_complete(RemoteFolder(staged), layout)
        files = [*layout.shard_sizes, layout.index]
        with _storage.store_errors():
            stores.put(staged / layout.index, layout.metadata)
            stores.put(staged / STAGED_INDEX, layout.index_under(f"{WORKDIR}/{name}/"))
            committing = self._stage.publishing(files, layout.index, check, STAGED_INDEX)
            publishing.enter_context(committing)

    def put_in_place(self, name: str, file_name: str) -> None:
        with _storage.store_errors():
            copy_staged(self._workdir / name, self._at.url, [file_name])


def _require_complete(written: BaseFolder, layout: DcpLayout) -> None:
    for name, size in layout.shard_sizes.items():
        if (found := written.stat(name, fresh=True)) is None or found.size != size:
            raise CheckpointError(
                f"rank 0 cannot see all of {written.where(name)}; save to a folder that all "
                "ranks share"
            )


class _LocalTensor(NamedTuple):
    """What one rank tells the others about one of its arrays."""

    shape: Shape
    dtype: str
    boxes: list[Box]
    is_sharded: bool
    digest: int | None

    @property
    def content(self) -> object:
        return self.shape, self.dtype, self.is_sharded, self.digest


class _LocalValue(NamedTuple):
    """What one rank tells the others about one of its non-tensor values."""

    archive: bytes
    content: object
    """Equal for equal values, which their pickles need not be."""


_LocalState = dict[KeyPath, _LocalTensor | _LocalValue]


def save(
    path: PathOrUrl,
    state: Any,
    *,
    overwrite: bool = False,
    group: Any = None,
    storage_options: StorageOptions = None,
) -> int:
    """Every rank of the job, or of the PyTorch process `group`, calls this with the same path.

    The checkpoint appears whole or not at all, and a failure on one rank is raised on all.
    Returns the bytes that this rank wrote.
    """
    leaves: dict[KeyPath, Leaf] = {}
    job = current_group(group, leaves.values())
    if job.size == 1 and group is None:
        _warn_if_one_of_many()

    def describe() -> tuple[str, _LocalState]:
        return folder_at(path, storage_options).label, describe_state(state, leaves, job.size > 1)

    labels, local_states = zip(*run_on_all_ranks(job, describe), strict=True)
    if len(set(labels)) > 1:
        raise CheckpointError(
            f"the ranks save to {format_list(dict.fromkeys(labels))}; give all one path"
        )
    outputs, origins, archives = plan_outputs(local_states)
    layout = DcpLayout(outputs, archives, job.size)
    file_name = shard_name(job.rank)

    def fill(file: IO[bytes]) -> None:
        for item in layout.items_in(file_name):
            if isinstance(item, bytes):
                file.write(item)
            else:
                _write_piece(file, outputs[item[0]], leaves.get(origins[item[0]]), item[1])

    _write_checkpoint(folder_at(path, storage_options), layout, overwrite, job, fill)
    return layout.shard_sizes[file_name] + len(layout.metadata if job.rank == 0 else b"")


def _warn_if_one_of_many() -> None:
    if (launch := find_launch()) and (launch.world_size or 1) > 1:
        warnings.warn(
            f"{launch.launcher} started {launch.world_size} processes, but this one has not joined "
            "the others and saves alone; call initialize_system first, unless that is intended",
            SteplensWarning,
            stacklevel=3,
        )


def run_on_all_ranks(
    group: JobGroup, step: Callable[[], _Result], verb: str = "save"
) -> list[_Result]:
    """Runs a step on every rank, and returns all results. A failure on one is raised on all."""
    result = None
    failure = None
    try:
        result = step()
    except Exception as error:
        failure = error
    outcomes = group.gather((result, failure and (str(failure) or repr(failure))))
    if failure:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message:
            raise CheckpointError(f"rank {rank} failed to {verb}: {message}")
    return [result for result, _ in outcomes]


def describe_state(
    state: Any, leaves: dict[KeyPath, Leaf], is_compared: bool, verb: str = "save"
) -> _LocalState:
    require_state(state)
    local_state: _LocalState = {}
    for path, value in flatten_state(state):
        try:
            if (leaf := leaf_of(value)) is None:
                local_state[path] = _describe_value(value)
            else:
                leaves[path] = leaf
                local_state[path] = _describe_tensor(leaf, is_compared)
        except SteplensError as error:
            raise CheckpointError(f"cannot {verb} {dotted_name(path)!r}: {error}") from None
    return local_state


def _describe_tensor(leaf: Leaf, is_compared: bool) -> _LocalTensor:
    if leaf.dtype not in TORCH_DTYPES:
        raise CheckpointError(f"DCP has no {leaf.dtype}; cast it")
    # Nothing says that a plain array is the same on all ranks: it may be a slice of a layer, an
    # expert, a batch norm's statistics or an RNG's state.
    digest = None
    if is_compared and not leaf.is_sharded:
        digest = crc("crc32", as_bytes(np.ascontiguousarray(leaf.data(0))))
    return _LocalTensor(leaf.shape, leaf.dtype, leaf.boxes, leaf.is_sharded, digest)


def _describe_value(value: object) -> _LocalValue:
    """Pickles a value. One that could not be loaded safely is refused now, and not at load time."""
    try:
        reloaded = to_plain_data(*unpickle_inert(pickle.dumps(value, 2), "it"), repr)
    except (UnreadableError, pickle.PicklingError, AttributeError, TypeError):
        raise CheckpointError(
            f"a {type(value).__name__} could only be loaded by running code; make it plain data"
        ) from None
    pickled = value_archive(value)
    try:
        return _LocalValue(pickled, crc("crc32", ascii(encode_value(reloaded)).encode()))
    except UnreadableError:
        return _LocalValue(pickled, pickled)


def plan_outputs(
    local_states: Sequence[_LocalState],
) -> tuple[list[OutputTensor], list[KeyPath], dict[KeyPath, bytes]]:
    """The tensors to write, their paths in the state, and the values. All ranks get the same."""
    versions: dict[KeyPath, dict[int, _LocalTensor | _LocalValue]] = defaultdict(dict)
    for rank, local_state in enumerate(local_states):
        for path, item in local_state.items():
            versions[path][rank] = item
    outputs = []
    origins = []
    archives = {}
    balancer = Balancer()
    for path, by_rank in versions.items():
        contents = {version.content for version in by_rank.values()}
        if len(contents) > 1 and any(getattr(v, "is_sharded", False) for v in by_rank.values()):
            raise CheckpointError(
                f"the ranks disagree about the shape or dtype of {dotted_name(path)!r}; "
                "make them agree"
            )
        # Where DCP would keep one rank's version and lose the others, each is kept.
        kept = {rank_path(path, rank): {rank: version} for rank, version in by_rank.items()}
        for stored, holders in ({path: by_rank} if len(contents) == 1 else kept).items():
            if isinstance(first := holders[min(holders)], _LocalValue):
                archives[stored] = first.archive
            else:
                outputs.append(_plan_output(stored, first, holders, balancer))
                origins.append(path)
    names = Counter(map(dotted_name, [*(output.path for output in outputs), *archives]))
    if twice := [name for name, count in names.items() if count > 1]:
        raise CheckpointError(f"two entries of the state are called {twice[0]!r}; rename one")
    return outputs, origins, archives


def _plan_output(
    path: KeyPath, first: _LocalTensor, by_rank: dict[int, Any], balancer: Balancer
) -> OutputTensor:
    holders = defaultdict(list)
    for rank, version in by_rank.items():
        for box in version.boxes:
            holders[box].append(rank)
    owners = balancer.owners(holders, itemsize_of(first.dtype))
    if sum(box.size for box in owners) != Box.whole(first.shape).size:
        raise CheckpointError(
            f"the ranks' parts of {dotted_name(path)!r} do not add up to it; every rank of its "
            "mesh must save it, and pipeline stages need names of their own"
        )
    return OutputTensor(path, first.shape, first.dtype, owners)


def _write_piece(file: IO[bytes], output: OutputTensor, leaf: Leaf | None, box: Box) -> None:
    data = np.empty(0, np.uint8)
    if leaf and box.size:
        data = as_bytes(np.ascontiguousarray(leaf.data(leaf.boxes.index(box))))
    head, tail = tensor_frame(box.shape, output.dtype, crc("crc32", data))
    for part in (head, data.data, tail):
        file.write(part)
