"""Pure functions from tables to results."""
