from steplens.api.commands import compare as compare  # FORWARD  # fmt: skip  # isort: skip
