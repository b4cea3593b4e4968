"""Records a few steps of a PyTorch or JAX job. It runs inside the job, so it imports little."""

from steplens.record.recorder import Recorder

__all__ = ["Recorder"]
