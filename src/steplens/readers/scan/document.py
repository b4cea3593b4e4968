from steplens.readers.scan.trace import decode_members as decode_members  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.scan.trace import open_array as open_array  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
from steplens.readers.scan.trace import _FIRST_READ_BYTES as _FIRST_READ_BYTES  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
