from steplens.analysis.platforms import way_to as way_to  # FORWARD  # fmt: skip  # isort: skip
