"""The doctor's work on PyTorch's devices."""
