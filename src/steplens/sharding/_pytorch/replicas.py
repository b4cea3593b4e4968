"""PyTorch tensors as the copies of a replicated variable."""

from typing import Any

import numpy as np
import torch

from steplens.sharding._variable import ReplicaOps, cast_numbers, hash_arrays

_COLUMNS = 1024
# Summing widens a block to 64 bits, and this keeps that in the CPU's cache.
_MAX_BLOCK_ROWS = {"cpu": 128}
_MAX_ACCELERATOR_BLOCK_ROWS = 16384


class TorchReplicaOps(ReplicaOps):
    def is_trainable(self, copy: Any) -> bool:
        return bool(copy.requires_grad)

    def has_value(self, copy: Any) -> bool:
        return not (copy.is_meta or torch.nn.parameter.is_lazy(copy))

    def to_numpy(self, copy: Any) -> Any:
        if not (copy.is_floating_point() and copy.itemsize < 4) or copy.dtype == torch.half:
            return copy.numpy(force=True).copy()
        import ml_dtypes

        raw = copy.detach().reshape(-1).contiguous().view(torch.uint8).numpy(force=True).copy()
        dtype = getattr(ml_dtypes, str(copy.dtype).removeprefix("torch."))
        return raw.view(dtype).reshape(copy.shape)

    def convert(self, value: Any, like: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach()
        if hasattr(value, "dtype"):
            return torch.tensor(np.asarray(value))
        wide = float if like.is_floating_point() else str(like.dtype).removeprefix("torch.")
        return torch.tensor(cast_numbers(value, wide), dtype=like.dtype)

    def place(self, value: Any, device: Any) -> Any:
        return value.to(device)

    def snapshot(self, copy: Any) -> Any:
        return copy.clone()

    def write(self, copy: Any, value: Any) -> Any:
        with torch.no_grad():
            return copy.copy_(value)

    def from_pickled(self, value: Any, device: Any) -> Any:
        copy = value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        is_parameter = isinstance(value, torch.nn.Parameter)
        return torch.nn.Parameter(copy, value.requires_grad) if is_parameter else copy

    def checksums(self, copies: list[Any]) -> list[str]:
        # All are queued on their devices before the first is read.
        sums = [_row_and_column_sums(copy) for copy in copies]
        return [hash_arrays(vector.cpu().numpy()) for vector in sums]


def _row_and_column_sums(tensor: Any) -> Any:
    """Exact sums of the tensor's 32-bit words, laid out as a matrix."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = flat.as_strided([flat.numel()], [1]).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 4 else data
    whole = len(data) - len(data) % (4 * _COLUMNS)
    last = torch.nn.functional.pad(data[whole:], (0, 4 * _COLUMNS - (len(data) - whole)))
    columns = last.view(torch.int32).long()
    rows = []
    at_once = _MAX_BLOCK_ROWS.get(tensor.device.type, _MAX_ACCELERATOR_BLOCK_ROWS) * 4 * _COLUMNS
    for first in range(0, whole, at_once):
        block = data[first : min(first + at_once, whole)]
        words = block.view(torch.int32).view(-1, _COLUMNS).long()
        columns += words.sum(0)
        rows.append(words.sum(1))
    return torch.cat([columns, *rows])
