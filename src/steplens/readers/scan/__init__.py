"""Streams trace-event JSON into columns. Knows JSON, and nothing about profilers."""
