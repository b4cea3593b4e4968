from steplens.costs.ops import CurveModel as Efficiency  # FORWARD  # noqa  # fmt: skip  # isort: skip
