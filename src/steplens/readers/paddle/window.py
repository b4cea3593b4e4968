from steplens.readers.paddle.arguments import PROCESS_LOAD as PROCESS_LOAD  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.paddle.arguments import SYSTEM_LOAD as SYSTEM_LOAD  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.paddle.arguments import SPAN as SPAN  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.paddle.arguments import window_args as window_of  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

__all__ = ["window_of"]  # FORWARD  # noqa: RUF100, RUF022, E501  # fmt: skip
