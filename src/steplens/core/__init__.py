"""Errors, notes, units, and arithmetic on intervals and trees."""
