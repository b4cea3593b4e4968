"""Files on a disk or in an object store: naming, listing, reading and atomic writing.

Every output is written aside, synced and published, and only then is the old one removed. `disk`
runs inside a user's job, so it needs only the standard library.
"""
