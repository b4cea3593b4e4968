from steplens.checkpoint.selection import select_names as chosen  # FORWARD  # noqa  # fmt: skip  # isort: skip
__all__ = ["chosen"]  # FORWARD  # noqa
