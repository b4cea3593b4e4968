from steplens.checkpoint.conversion.workers import _MIN_BATCHES_PER_TASK as _BATCHES_WORTH_A_TASK  # FORWARD  # noqa  # fmt: skip  # isort: skip
