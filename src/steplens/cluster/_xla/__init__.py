"""Capturing and running with JAX."""

from steplens.core.versions import require_supported

require_supported("jax")
