from steplens.analysis.totals import SEPARATOR as SEPARATOR  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.totals import modules as modules  # FORWARD  # fmt: skip  # isort: skip
