from steplens.readers.streams import is_ignored as is_ignored  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.streams import iter_documents as iter_documents  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
