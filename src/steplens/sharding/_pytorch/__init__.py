"""The PyTorch backend. Only this package imports torch."""

from steplens.core.versions import require_supported

require_supported("torch")
