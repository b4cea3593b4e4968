from steplens.checkpoint.conversion.workers import _MIN_BATCHES_PER_TASK as _BATCHES_WORTH_A_TASK  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
