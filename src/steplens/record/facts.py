from steplens.record.environment import launched_as as launched_as  # FORWARD  # fmt: skip  # isort: skip
