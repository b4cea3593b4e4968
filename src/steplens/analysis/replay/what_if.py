from steplens.analysis.replay.changes import what_if_changes as changes_for  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
