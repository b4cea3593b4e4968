from steplens.checkpoint.source import CheckpointSource as Source  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
from steplens.checkpoint.source import Loss as Loss  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip

__all__ = ["Source", "Loss"]  # FORWARD  # noqa: RUF100, RUF022
