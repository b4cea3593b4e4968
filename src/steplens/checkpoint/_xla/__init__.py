"""Live JAX arrays."""

from steplens.core.versions import require_supported

require_supported("jax")
