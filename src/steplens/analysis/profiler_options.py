"""How to record what a trace lacks."""

from typing import Literal

from steplens.store.dataset import Dataset

_OPTIONS = {
    "shapes": "--shapes (record_shapes=True)",
    "stacks": "--stacks (with_stack=True)",
    "memory": "--memory (profile_memory=True)",
    "ops": "ProfilerActivity.CPU too",
    "kernels": "the device's activity, such as ProfilerActivity.CUDA, to see a GPU's",
}
Lack = Literal["shapes", "stacks", "memory", "ops", "kernels"]


def way_to(lack: Lack, dataset: Dataset) -> str:
    """The end of a note. Only PyTorch's profiler has these options."""
    is_pytorch = any(part.info.format == "pytorch" for part in dataset.parts)
    return f"; record with {_OPTIONS[lack]}" if is_pytorch else ""
