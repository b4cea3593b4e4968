"""The file that `steplens record` writes beside each trace."""

SUFFIX = ".recording.json"
VERSION = 1
