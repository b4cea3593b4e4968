from steplens.costs.formulas import OpInputs as Call  # FORWARD  # fmt: skip  # isort: skip
from steplens.costs.formulas import OpWork as Cost  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['Call', 'Cost']  # FORWARD  # fmt: skip
