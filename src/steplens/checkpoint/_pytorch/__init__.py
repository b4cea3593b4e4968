"""Live PyTorch tensors and process groups."""

from steplens.core.versions import require_supported

require_supported("torch")
