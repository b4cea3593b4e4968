"""Gives meaning to Chrome trace events: PyTorch's (Kineto) and anyone else's."""
