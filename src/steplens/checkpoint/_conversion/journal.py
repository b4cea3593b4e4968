from steplens.checkpoint.conversion.journal import Journal as Journal  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.checkpoint.conversion.journal import Publishing as Publishing  # FORWARD  # noqa  # fmt: skip  # isort: skip
