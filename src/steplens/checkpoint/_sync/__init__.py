"""Weights from one job to another, with no files and no process group between them."""
