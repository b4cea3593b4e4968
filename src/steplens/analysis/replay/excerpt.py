from steplens.analysis.replay.window import StepWindow as Excerpt  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
