"""All that a ZeRO checkpoint holds besides its partitions: buffers, ties, counters and settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from steplens.checkpoint._boxes import Shape
from steplens.checkpoint._errors import UnreadableError
from steplens.checkpoint._extras import encoded
from steplens.checkpoint._model import Catalogue, Entry, KeyPath, Tensor, as_array, constant, dotted
from steplens.checkpoint._rank_state import for_each_rank
from steplens.checkpoint._readers.torch_file import TorchFile
from steplens.checkpoint._readers.torch_objects import view_of
from steplens.core.unpickling import Foreign

Groups = Sequence[Mapping[str, Shape]]

# These say how the state was cut up, and mean nothing once it is whole.
_BOOKKEEPING = {"module", "buffer_names", "param_shapes", "shared_params", "optimizer"}
_BOOKKEEPING |= {"frozen_param_shapes", "frozen_param_fragments", "universal_checkpoint_info"}
_OPTIONAL = ("lr_scheduler", "data_sampler", "random_ltd")
_SETTINGS = ("dynamic_loss_scale", "overflow", "clip_grad", "base_optimizer_state_step")


def _base_optimizer(root: Any) -> Any:
    """The wrapped optimizer's state dict, or in an elastic checkpoint a list of its states."""
    zero = root["optimizer_state_dict"]
    return zero.get("base_optimizer_state", zero.get("optimizer_state_dict")) or []


def moments(root: Any, index: int) -> dict[str, Any]:
    """The optimizer's state for one flat group. There is none before the first step."""
    base = _base_optimizer(root)
    states = base["state"] if isinstance(base, dict) else dict(enumerate(base))
    return dict(states.get(index, {}))


def uses_muon(root: Any, index: int) -> bool:
    base = _base_optimizer(root)
    groups = base["param_groups"] if isinstance(base, dict) else ()
    return any(group.get("use_muon") and index in group["params"] for group in groups)


def add_other_state(
    catalogue: Catalogue, models: Sequence[TorchFile | None], optimizer: TorchFile, groups: Groups
) -> None:
    _add_optimizer(catalogue, optimizer, groups)
    _add_module(catalogue, [file for file in models if file])
    _add_client_state(catalogue, models)
    catalogue.notes.inform(
        "master_weights",
        "trained weights are the fp32 masters, without their padding and lower-precision copies",
    )


def _add_optimizer(catalogue: Catalogue, file: TorchFile, groups: Groups) -> None:
    for index, group in enumerate(groups):
        for key, thing in moments(file.root, index).items():
            if not ((view := view_of(thing)) and view.shape):
                for name in group:
                    catalogue.add(file.entry(("optimizer", "state", name, key), thing))
    base, zero = _base_optimizer(file.root), file.root["optimizer_state_dict"]
    for index, settings in enumerate(base["param_groups"] if isinstance(base, dict) else ()):
        path: KeyPath = ("optimizer", "param_groups", index)
        names = [name for flat_group in settings["params"] for name in groups[flat_group]]
        catalogue.add(constant(dotted((*path, "params")), (*path, "params"), names))
        for own, thing in file.leaves({k: v for k, v in settings.items() if k != "params"}):
            catalogue.add(file.entry((*path, *own), thing))
    others = {key: zero[key] for key in _SETTINGS if key in zero}
    if isinstance(scaler := zero.get("loss_scaler"), Foreign):
        # Its dtype is the configuration's, and the one member that is no plain data.
        others["loss_scaler"] = {k: v for k, v in scaler.state.items() if k != "dtype"}
    for own, thing in file.leaves({"zero": others}):
        catalogue.add(file.entry(own, thing))


def _add_module(catalogue: Catalogue, files: Sequence[TorchFile]) -> None:
    """Buffers, and frozen or tied weights. Like DeepSpeed's own tools, this takes rank 0's."""
    first, *others = files
    ties = first.root.get("shared_params") or {}
    for key, thing in (first.root.get("module") or {}).items():
        name, twin = f"model.{key}", catalogue.entries.get(f"model.{ties.get(key)}")
        if name in catalogue.entries:
            continue
        if twin:
            catalogue.add(replace(twin, name=name, path=("model", key)))
            continue
        view = view_of(thing)
        if others and view and view.shape == (0,) and key not in first.root["buffer_names"]:
            # Stage 3 leaves an empty placeholder for each parameter.
            if not catalogue.broken:
                catalogue.notes.warn("unsaved", "{n} {parameter was|parameters were} not saved")
            else:
                catalogue.lost[name] = min(catalogue.broken)
            continue
        for path, leaf in first.leaves({"model": {key: thing}}):
            catalogue.add(first.entry(path, leaf))
        if view and len({_content(f.entry((), f.root["module"][key])) for f in files}) > 1:
            catalogue.notes.warn(
                "buffers_differ",
                "{n} {buffer differs|buffers differ} between ranks; took the first",
            )


def _add_client_state(catalogue: Catalogue, files: Sequence[TorchFile | None]) -> None:
    """What differs between ranks is kept for each."""
    versions: dict[KeyPath, dict[int, Entry]] = defaultdict(dict)
    for rank, file in enumerate(files):
        if file:
            unused = _BOOKKEEPING | {key for key in _OPTIONAL if file.root.get(key) is None}
            own = {key: thing for key, thing in file.root.items() if key not in unused}
            for path, thing in file.leaves(own):
                versions[path][rank] = file.entry(path, thing)
    for by_rank in versions.values():
        is_shared = len(set(map(_content, by_rank.values()))) == 1
        for entry in [by_rank[min(by_rank)]] if is_shared else for_each_rank(by_rank):
            catalogue.add(entry)


def _content(entry: Entry) -> str:
    """Equal for equal entries. Tensors go by their stored checksums, so none is read."""
    if isinstance(entry, Tensor):
        return repr([piece.checksum and piece.checksum.value for piece in entry.pieces])
    try:
        return repr(encoded(entry.load(as_array)))
    except UnreadableError as error:
        return str(error)
