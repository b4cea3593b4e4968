from steplens.analysis.step_profile.model import merge_profiles as merged  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
