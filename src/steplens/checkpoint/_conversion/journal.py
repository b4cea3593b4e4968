from steplens.checkpoint.conversion.journal import Journal as Journal  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
from steplens.checkpoint.conversion.journal import Publishing as Publishing  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
