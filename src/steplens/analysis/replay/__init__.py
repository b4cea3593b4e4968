"""The dependency graph of some steps, and what would happen if parts of it were faster."""
