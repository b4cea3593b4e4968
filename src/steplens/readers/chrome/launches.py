from steplens.readers.resolve.links import lost_launches as lost_launches  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
