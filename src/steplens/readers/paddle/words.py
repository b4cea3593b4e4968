from steplens.readers.paddle.arguments import RESERVED_MEMORY_NAME as RESERVING  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

__all__ = ["RESERVING"]  # FORWARD  # noqa: RUF100, RUF022, E501  # fmt: skip
