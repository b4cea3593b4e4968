"""Parses arguments and prints results."""
