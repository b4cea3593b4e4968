from steplens.checkpoint.selection import select_names as chosen  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip

__all__ = ["chosen"]  # FORWARD  # noqa: RUF100, RUF022
