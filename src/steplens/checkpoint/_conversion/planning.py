from steplens.checkpoint.conversion.planning import ConvertOptions as Wishes  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip

__all__ = ["Wishes"]  # FORWARD  # noqa: RUF100, RUF022
