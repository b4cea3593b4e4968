from steplens.cli.parser import TOOLS as TOOLS  # FORWARD  # fmt: skip  # isort: skip

from steplens.cli.parser import OPERATIONS as OPERATIONS  # FORWARD  # fmt: skip  # isort: skip
