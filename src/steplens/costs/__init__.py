"""Formulas for the work that an op does."""
