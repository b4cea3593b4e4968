from steplens.readers.chrome.records import BACKWARD_FLOWS as BACKWARD_FLOWS  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.chrome.records import LAUNCH_FLOWS as LAUNCH_FLOWS  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.builder.arguments import Arg as Key  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

__all__ = ["Key"]  # FORWARD  # noqa: RUF100, RUF022, E501  # fmt: skip
