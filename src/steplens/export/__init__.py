"""The files that steplens writes about a run: Chrome JSON, saved runs and baselines."""
