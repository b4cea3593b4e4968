from steplens.ingest.sniff import read_unless_trace as unless_trace  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['unless_trace']  # FORWARD  # fmt: skip
