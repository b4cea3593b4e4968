from steplens.readers.nsight_systems import REPORT_SUFFIXES as REPORT_SUFFIXES  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
