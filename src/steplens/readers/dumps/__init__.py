"""PyTorch's dumps of state: memory snapshots, and the flight recorder of collectives."""
