"""The one way to write: aside, sync, publish, and only then remove what was replaced.

`disk` and `drafts` run inside a user's job, so they need only the standard library.
"""
