from steplens.core.trees import sink_components as sink_components  # FORWARD  # fmt: skip  # isort: skip
