from steplens.ingest.library import list_runs as list_runs  # FORWARD  # fmt: skip  # isort: skip

from steplens.core.notes import valid_utf8 as encodable  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['encodable']  # FORWARD  # fmt: skip
