from steplens.readers.archives import is_ignored as is_ignored  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

from steplens.readers.archives import iter_documents as documents  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

__all__ = ["documents"]  # FORWARD  # noqa: RUF100, RUF022, E501  # fmt: skip
