from steplens.readers.builder.metadata import DISTRIBUTED_KEYS as DISTRIBUTED_KEYS  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.chrome.reader import HEADER_KEYS as HEADER_KEYS  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.chrome.reader import parse_header as Header  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

__all__ = ["Header"]  # FORWARD  # noqa: RUF100, RUF022, E501  # fmt: skip
