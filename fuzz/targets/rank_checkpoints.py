"""Checkpoints with a file for each rank: verl's and Megatron's."""

from pathlib import Path

from fuzz import folders
from fuzz.checkpoints import archived, run

__all__ = ["run", "seeds"]


def seeds(scratch: Path) -> list[bytes]:
    return [
        folders.pack(archived(archive, folder))
        for archive, folder in (
            ("rank_files/torch-2.13", "fsdp2-tp"),
            ("megatron/deepseek", "torch"),
            ("rank_files/torch-2.4", "fsdp1-no-mesh"),
            ("megatron/grouped", "torch"),
            ("rank_files/torch-2.13", "strided"),
            ("megatron/legacy", "torch"),
            ("rank_files/torch-2.4", "hsdp1"),
            ("megatron/optimizer", "torch_dist"),
        )
    ]
