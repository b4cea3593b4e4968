"""The doctor's work on JAX's devices."""
