"""Reduces a run to a small account of its mean step: all that a comparison needs."""
