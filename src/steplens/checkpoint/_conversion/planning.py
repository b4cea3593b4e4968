from steplens.checkpoint.conversion.planning import ConvertOptions as Wishes  # FORWARD  # noqa  # fmt: skip  # isort: skip
__all__ = ["Wishes"]  # FORWARD  # noqa
