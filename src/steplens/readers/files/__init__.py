"""Finds trace files, unwraps them, and decides which ranks and run they belong to."""
