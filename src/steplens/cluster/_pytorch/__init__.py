"""Capturing, running and calibrating with PyTorch."""

from steplens.core.versions import require_supported

require_supported("torch")
