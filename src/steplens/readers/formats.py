from steplens.readers.registry import is_other_format as is_other_format  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.registry import read_document as read_document  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
