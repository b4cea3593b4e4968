from steplens.record.environment import log as log  # FORWARD  # fmt: skip  # isort: skip
