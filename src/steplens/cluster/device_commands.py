from steplens.cluster.commands import devices as devices  # FORWARD  # fmt: skip  # isort: skip
