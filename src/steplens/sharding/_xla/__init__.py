"""The JAX backend. Only this package imports jax."""

from steplens.core.versions import require_supported

require_supported("jax")
