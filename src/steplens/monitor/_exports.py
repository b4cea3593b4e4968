"""The public names of `steplens.monitor`."""

from steplens.monitor._callbacks import lightning_callback, trainer_callback
from steplens.monitor._monitor import Monitor

__all__ = ["Monitor", "lightning_callback", "trainer_callback"]
