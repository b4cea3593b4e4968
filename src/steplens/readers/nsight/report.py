from steplens.readers.nsight.database import REPORT_SUFFIXES as SUFFIXES  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

__all__ = ["SUFFIXES"]  # FORWARD  # noqa: RUF100, RUF022, E501  # fmt: skip
