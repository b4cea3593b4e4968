"""A step as a graph of ops and tensors, and how to build one from a config or a recorded run."""
