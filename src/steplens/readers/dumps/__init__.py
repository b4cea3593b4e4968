"""The readers for PyTorch's dumps of state: memory snapshots and flight records."""
