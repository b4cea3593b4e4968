"""Files on a disk or in an object store: naming, listing, reading and atomic writing.

Every output is written aside, synced and published, and only then is the old one removed. `disk`
and `drafts` run inside a user's job, so they need only the standard library.
"""
