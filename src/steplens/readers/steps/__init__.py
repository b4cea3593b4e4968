"""Decides what a capture's steps are: `markers` and `repetition` find them for `tiling`."""
