from steplens.readers.paddlepaddle import SYSTEM_LOAD as SYSTEM_LOAD  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.paddlepaddle import window_args as window_args  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.paddlepaddle import RESERVED_MEMORY_NAME as RESERVED_MEMORY_NAME  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.paddlepaddle import SPAN as SPAN  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.paddlepaddle import PROCESS_LOAD as PROCESS_LOAD  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
