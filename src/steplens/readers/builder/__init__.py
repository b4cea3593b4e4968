"""The typed description of a capture that every reader fills.

Stored runs and exports spell categories, arguments and device properties as Kineto does. This
package is the only one that knows those spellings. Readers use `Kind`, `Arg` and
`CaptureMetadata`.
"""
