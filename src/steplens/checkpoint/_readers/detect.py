"""Works out what is at a path."""

import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._model import EntryCatalog
from steplens.checkpoint._readers import (
    dcp,
    deepspeed,
    megatron,
    megatron_ranks,
    orbax,
    safetensors,
    tensorflow,
    torch_file,
    torch_ranks,
)
from steplens.checkpoint._storage import BaseFolder, LocalFolder
from steplens.core.notes import format_list
from steplens.fs import disk
from steplens.fs.staging import COMMIT, WORKDIR, parse_commit

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
STALE_INDEX = "stale_index"
MEGATRON_ARGUMENTS = megatron.COMMON_FILE
_PICKLE_MAGIC = b"\x80"
_FORMATS = "DCP, safetensors, torch.save, TensorFlow, Orbax, DeepSpeed or Megatron"


def read(at: BaseFolder) -> tuple[BaseFolder, EntryCatalog, bool]:
    """Reads any format: the files' folder, their catalog, and whether `at` was that folder."""
    if isinstance(at, LocalFolder):
        disk.recover(Path(at.root))
    parent = at.relative("..")
    name = posixpath.basename(at.root)
    if name not in ("", ".."):
        for file in (name, f"{name}.index"):
            if isinstance(parent, LocalFolder):
                parent.trust(file)
            if parent.stat(file):
                return parent, _read_file(parent, file), False
    names = at.names()
    if WORKDIR in names:
        at = current_version(at)
        names = at.names()
    if list(names) == [WORKDIR]:
        raise DamageError(f"the save to {at.label} is under way or never finished; pass another")
    if not names:
        raise CheckpointError(f"{at.label} is missing or empty; pass a checkpoint's folder or file")
    if names.get("latest") is False:
        tag = at.read("latest", 0, min(at.size("latest"), 255)).decode(errors="replace").strip()
        if names.get(tag):
            at = current_version(at.relative(tag))
    elif names.get(megatron.TRACKER) is False and not _has_weights_file(names):
        at = current_version(megatron.latest_folder(at, names))
    return at, _read_folder(at, at.names()), True


def current_version(at: BaseFolder) -> BaseFolder:
    """`at`, or the staged files that are the checkpoint while a store copies them there."""
    record = f"{WORKDIR}/{COMMIT}"
    commit = parse_commit(at.read(record)) if at.stat(record, fresh=True) else None
    if commit is None:
        return at
    staged = at.relative(f"{WORKDIR}/{commit.token}")
    return staged if staged.stat(commit.index) else at


def _read_file(folder: BaseFolder, name: str) -> EntryCatalog:
    head = folder.read(name, 0, min(folder.size(name), 16))
    if name == dcp.INDEX:
        return megatron.read_dcp(folder, [name])
    if name == orbax.TREE:
        return orbax.read(folder)
    if name.endswith(".index"):
        return tensorflow.read(folder, name)
    if name.endswith(".json"):
        return safetensors.read_index(folder, name)
    if head.startswith(b"version https://"):
        raise DamageError(f"{folder.where(name)} is a Git LFS pointer; run git lfs pull")
    if dcp.RANK_INDEX.fullmatch(name) or re.search(r"\.(distcp|data-\d{5}-of-\d{5})$", name):
        raise CheckpointError(f"{folder.where(name)} is one shard; pass {folder.label}")
    if head.startswith(torch_file.ZIP_MAGIC):
        return _read_torch_file(folder, name)
    if safetensors.looks_like(head) or name.endswith(".safetensors"):
        return safetensors.read_files(folder, [name])
    if head.startswith(_PICKLE_MAGIC):
        return _read_torch_file(folder, name)
    raise CheckpointError(f"{folder.where(name)} is no checkpoint; pass one from {_FORMATS}")


def _read_torch_file(folder: BaseFolder, name: str) -> EntryCatalog:
    if name == MEGATRON_ARGUMENTS:
        return megatron.read_common(folder)
    catalog = torch_ranks.read_file(folder, name)
    if megatron_ranks.RANK_FOLDER.fullmatch(posixpath.basename(folder.root)):
        catalog.notes.warn(
            "one_rank",
            f"{folder.label} is one rank of a Megatron job, and its tensors may be only parts; "
            f"pass {folder.relative('..').label} for the whole model",
        )
    return catalog


def _read_folder(folder: BaseFolder, names: dict[str, bool]) -> EntryCatalog:
    files = [name for name, is_folder in names.items() if not is_folder]
    visible = [name for name in files if not name.startswith(".")]
    folders = [name for name, is_folder in names.items() if is_folder and name[0] != "."]
    if dcp.INDEX in files:
        return megatron.read_dcp(folder, [dcp.INDEX])
    if indexes := [name for name in files if dcp.RANK_INDEX.fullmatch(name)]:
        return dcp.read(folder, indexes)
    if orbax.TREE in files or orbax.STEP in files:
        return orbax.read(folder)
    if any(map(deepspeed.OPTIMIZER_FILE.fullmatch, files)):
        return deepspeed.read(folder, files)
    if any(name.endswith(".distcp") for name in files):
        raise DamageError(
            f"{folder.label} has DCP shards but no {dcp.INDEX}, so its save never finished or the "
            "hidden file was not copied; put it back"
        )
    ranks = [name for name in folders if megatron_ranks.RANK_FOLDER.fullmatch(name)]
    if ranks and not _has_weights_file(files):
        return megatron_ranks.read(folder, ranks)
    if "actor" in folders and visible == ["data.pt"]:
        models = format_list(map(folder.where, folders))
        raise CheckpointError(f"{folder.label} is a step of verl; pass one of its models, {models}")
    tensor_files = _with_suffix(visible, ".safetensors")
    is_bare = not (folders or tensor_files)
    if is_bare and _with_suffix(visible, *_TORCH_SUFFIXES) == [MEGATRON_ARGUMENTS]:
        catalog = _read_file(folder, MEGATRON_ARGUMENTS)
        catalog.broken[dcp.INDEX] = "is missing, with the shards that hold Megatron's weights"
        catalog.notes.warn("missing_index", f"{folder.label} has none of Megatron's weights")
        return catalog
    if not _has_weights_file(files) and (joined := torch_ranks.read_folder(folder, visible)):
        return joined
    for candidates in (
        [name for name in visible if name == "model.safetensors"],
        _with_suffix(visible, ".safetensors.index.json"),
        tensor_files,
        [name for name in visible if name == "pytorch_model.bin"],
        _with_suffix(visible, ".index.json"),
        _with_suffix(visible, ".index"),
        _with_suffix(visible, *_TORCH_SUFFIXES),
    ):
        if len(candidates) == 1 and not safetensors.is_numbered(candidates[0]):
            return _read_file_or_index(folder, candidates[0], visible)
        if candidates and candidates is tensor_files:
            return safetensors.read_folder(folder, candidates)
        if candidates:
            raise CheckpointError(
                f"{folder.label} holds {format_list(candidates)}; pass one of them"
            )
    inside = f"one of the folders in it, such as {folder.where(folders[-1])}" if folders else ""
    raise CheckpointError(
        f"{folder.label} holds no checkpoint; pass {inside or f'one from {_FORMATS}'}"
    )


def _read_file_or_index(folder: BaseFolder, name: str, files: Collection[str]) -> EntryCatalog:
    """Reads one file. As in transformers, it wins over an index that an earlier save has left."""
    if (index := f"{name}.index.json") not in files:
        return _read_file(folder, name)
    named = set[str]()
    with suppress(DamageError):
        named.update(safetensors.read_weight_map(folder, index).values())
    if named == {name}:
        return _read_file(folder, index)
    catalog = _read_file(folder, name)
    catalog.notes.warn(
        STALE_INDEX,
        f"{folder.where(name)} was read and {index} was not, as in transformers; remove the stale "
        "one, or pass the index's path",
    )
    return catalog


def _has_weights_file(names: Collection[str]) -> bool:
    """Whether a folder is a checkpoint itself, whatever a trainer has left beside that."""
    endings = (dcp.INDEX, ".safetensors", "pytorch_model.bin", ".index.json", ".index")
    return bool(_with_suffix(names, *endings))


def _with_suffix(names: Collection[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.endswith(suffixes)]
