from steplens.checkpoint.conversion.draft import Journal as Journal  # FORWARD  # fmt: skip  # isort: skip

from steplens.checkpoint.conversion.draft import Publishing as Publishing  # FORWARD  # fmt: skip  # isort: skip
