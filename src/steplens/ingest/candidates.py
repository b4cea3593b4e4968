from steplens.ingest.captures import CaptureMeta as Candidate  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['Candidate']  # FORWARD  # fmt: skip
