"""The one place that decides what a capture's steps are."""
