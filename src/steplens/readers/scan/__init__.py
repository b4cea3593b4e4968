"""Streams trace-event JSON into columns. This package knows nothing about profilers."""
