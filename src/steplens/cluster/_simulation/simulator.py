from steplens.cluster._simulator import simulate as simulate  # FORWARD  # fmt: skip  # isort: skip
