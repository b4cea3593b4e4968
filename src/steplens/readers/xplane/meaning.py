from steplens.readers.xplane.semantics import LineKind as Line  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

from steplens.readers.xplane.semantics import classify_event as describe  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

__all__ = ["Line", "describe"]  # FORWARD  # noqa: RUF100, RUF022, E501  # fmt: skip
