from steplens.analysis.step_profile.build import build_profile as survey  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
