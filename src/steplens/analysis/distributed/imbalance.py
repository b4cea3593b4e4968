from steplens.analysis.distributed.stragglers import find_imbalance as imbalance_of  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
