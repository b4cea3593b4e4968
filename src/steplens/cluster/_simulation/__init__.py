"""Plays a graph's ops on hosts, streams and links, and writes the result as a run."""
