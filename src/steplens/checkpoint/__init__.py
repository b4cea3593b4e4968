"""Any checkpoint as named global tensors: list, read, restore into any layout, convert, verify."""

from steplens.checkpoint._checkpoint import Checkpoint, Entry, open
from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._load import load, restore
from steplens.checkpoint._save import save
from steplens.checkpoint._sync.receiver import WeightReceiver, WeightUpdate
from steplens.checkpoint._sync.sender import WeightSender
from steplens.checkpoint.comparison import Diff, diff
from steplens.checkpoint.conversion.job import Conversion, convert
from steplens.checkpoint.tensor_map import TensorMap
from steplens.checkpoint.verification import Verification, verify

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Conversion",
    "DamageError",
    "Diff",
    "Entry",
    "TensorMap",
    "Verification",
    "WeightReceiver",
    "WeightSender",
    "WeightUpdate",
    "convert",
    "diff",
    "load",
    "open",
    "restore",
    "save",
    "verify",
]
