from steplens.readers.paddle.arguments import RESERVING as RESERVING  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
