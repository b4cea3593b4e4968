from steplens.analysis.totals import ops as ops  # FORWARD  # fmt: skip  # isort: skip
