from steplens.analysis.replay.changes import Change as Change  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
