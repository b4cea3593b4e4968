from steplens.core.notes import valid_utf8 as encodable  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['encodable']  # FORWARD  # fmt: skip
