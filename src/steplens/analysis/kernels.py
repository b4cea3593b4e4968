from steplens.analysis.totals import kernels as kernels  # FORWARD  # fmt: skip  # isort: skip
