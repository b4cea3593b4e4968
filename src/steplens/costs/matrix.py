from steplens.costs.formulas import MATRIX_FORMULAS as FORMULAS  # FORWARD  # noqa  # fmt: skip  # isort: skip
