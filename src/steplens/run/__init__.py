"""The object that users hold, and how a path becomes one."""
