from steplens.readers.paddlepaddle import JSON_FORMAT as FORMAT  # FORWARD  # noqa  # fmt: skip  # isort: skip
