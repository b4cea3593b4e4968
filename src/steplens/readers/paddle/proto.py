from steplens.readers.paddlepaddle import PROTO_FORMAT as FORMAT  # FORWARD  # noqa  # fmt: skip  # isort: skip
